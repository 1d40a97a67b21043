// The register tile for float weights. Each sum runs over the columns in order, whatever the
// tile's shape, so a token's result does not depend on the tokens beside it.
#pragma once

#include "prefetch.h"

namespace xl {

template <typename Element>
struct FloatKernel {
    static constexpr int kMaxTokens = kVectorRegisters == 32 ? 8 : 6;
    static constexpr int kSweptTokens = 2 * kMaxTokens / kPanelVectors;
    static constexpr bool kUnpacksCheaply = true;
    static constexpr int kColumnsPerStep = 8;
    static constexpr int kLinesPerStep = kColumnsPerStep * kPanelRows * sizeof(Element) / kCacheLine;

    int64_t steps() const { return ceil_div(columns, kColumnsPerStep); }
    int64_t panel_bytes() const { return columns * kPanelRows * sizeof(Element); }

    struct Reader {
        XL_INLINE void advance(Prefetch& prefetch) { prefetch.step<kLinesPerStep>(); }

        const Element* panel;
    };
    Reader reader(const uint8_t* panel) const { return {reinterpret_cast<const Element*>(panel)}; }

    template <int Tokens, int Vectors>
    XL_INLINE void add(const Reader& reader, int64_t step, int64_t row, int64_t token,
                       Floats (&sums)[Tokens][Vectors]) const {
        const int64_t first = step * kColumnsPerStep, end = std::min(columns, first + kColumnsPerStep);
        const Element* weights = reader.panel + first * kPanelRows + row;
        const float* inputs = x + token * columns;
        Floats held[Tokens][Vectors];  // in registers, where `sums` may be in memory
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            XL_UNROLL for (int v = 0; v < Vectors; ++v) held[t][v] = sums[t][v];
        }
        for (int64_t column = first; column < end; ++column, weights += kPanelRows) {
            Floats loaded[Vectors];
            XL_UNROLL for (int v = 0; v < Vectors; ++v) loaded[v] = load(weights + v * kLanes);
            XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                const Floats input = splat(inputs[t * columns + column]);
                XL_UNROLL for (int v = 0; v < Vectors; ++v) held[t][v] = fma(loaded[v], input, held[t][v]);
            }
        }
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            XL_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = held[t][v];
        }
    }

    const float* x;
    int64_t columns;
};

}  // namespace xl
