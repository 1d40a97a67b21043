// The register tile for float weights. Each sum runs over the columns in order, whatever the
// tile's shape, so a token's result does not depend on the tokens beside it.
#pragma once

#include "prefetch.h"

namespace xl {

template <typename Element>
struct FloatKernel {
    static constexpr int kMaxTokens = kVectorRegisters == 32 ? 8 : 6;
    static constexpr int kColumnsPerStep = 8;
    static constexpr int kLinesPerStep = kColumnsPerStep * kPanelRows * sizeof(Element) / kCacheLine;

    int64_t steps() const { return ceil_div(columns, kColumnsPerStep); }
    int64_t panel_bytes() const { return columns * kPanelRows * sizeof(Element); }

    template <int Tokens, int Vectors>
    XL_INLINE void multiply(const uint8_t* panel, int64_t row, int64_t token, Prefetch prefetch,
                            Floats (&sums)[Tokens][Vectors]) const {
        const Element* weights = reinterpret_cast<const Element*>(panel) + row;
        const float* inputs = x + token * columns;
        for (int64_t column = 0; column < columns; ++column, weights += kPanelRows) {
            if (column % kColumnsPerStep == 0) prefetch.step<kLinesPerStep>();
            Floats loaded[Vectors];
            XL_UNROLL for (int v = 0; v < Vectors; ++v) loaded[v] = load(weights + v * kLanes);
            XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                const Floats input = splat(inputs[t * columns + column]);
                XL_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = fma(loaded[v], input, sums[t][v]);
            }
        }
    }

    const float* x;
    int64_t columns;
};

}  // namespace xl
