// The register tile for 8-bit floats. Their range is too wide for integer products, so they become
// float32 by way of float16, whose top byte they nearly are. Sums run in order, block by block.
#pragma once

#include "panel_reader.h"

namespace xl {

template <int ExponentBits>
struct Float8Kernel {
    using Reader = PanelReader<8, false>;
    static constexpr int kMaxTokens = kVectorRegisters == 32 ? 8 : 5;
    static constexpr int kSweptTokens = 2 * kMaxTokens / kPanelVectors;
    static constexpr bool kUnpacksCheaply = false;
    static constexpr int kLinesPerStep = Reader::kLinesPerBlock;

    int64_t steps() const { return ceil_div(weight.columns, kBlockColumns); }
    int64_t panel_bytes() const { return grouped_panel_bytes(weight); }

    Reader reader(const uint8_t* panel) const { return Reader(panel, weight); }

    template <int Tokens, int Vectors>
    XL_INLINE void add(const Reader& reader, int64_t block, int64_t row, int64_t token,
                       Floats (&sums)[Tokens][Vectors]) const {
        const float* inputs = x + token * weight.columns;
        const uint8_t* pairs = reader.codes() + row * 2;
        Floats dots[Tokens][Vectors] = {};
        int64_t column = block * kBlockColumns;
        const int64_t end = std::min(weight.columns, column + kBlockColumns);
        for (; column + 1 < end; column += 2, pairs += 2 * kPanelRows) {
            add_column<0>(pairs, inputs + column, dots);
            add_column<1>(pairs, inputs + column + 1, dots);
        }
        if (column < end) add_column<0>(pairs, inputs + column, dots);
        XL_UNROLL for (int v = 0; v < Vectors; ++v) {
            const Floats scales = reader.scales(row + v * kLanes) * kLevelOfOne;
            XL_UNROLL for (int t = 0; t < Tokens; ++t) sums[t][v] = fma(dots[t][v], scales, sums[t][v]);
        }
    }

    const float* x;
    const Matrix weight;

private:
    static constexpr float kLevelOfOne = ExponentBits == 5 ? 0x1p-15f : 1.0f;

    template <int Byte, int Tokens, int Vectors>
    XL_INLINE void add_column(const uint8_t* pairs, const float* inputs, Floats (&sums)[Tokens][Vectors]) const {
        Floats weights[Vectors];
        XL_UNROLL for (int v = 0; v < Vectors; v += 2) {
            WideShorts halves = read<WideShorts>(pairs + v * kLanes * 2);
            halves = Byte == 0 ? halves << 8 : halves;
            // The sign stays, and the exponent moves down to end where float16's does.
            if constexpr (ExponentBits == 4) {
                halves = (WideShorts)((SignedWideShorts)halves >> 1) & 0xBF80;
            } else if constexpr (Byte == 1) {
                halves &= 0xFF00;
            }
            widen_halves(halves, weights[v], weights[v + 1]);
        }
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            const Floats input = splat(inputs[t * weight.columns]);
            XL_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = fma(weights[v], input, sums[t][v]);
        }
    }
};

}  // namespace xl
