// The register tile for 4- and 8-bit weights, on activations rounded to 8 bits per group.
// Sums within a group are exact, and groups are added in order, whatever the tile's shape, so a
// token's result does not depend on the tokens beside it.
#pragma once

#include "prefetch.h"

namespace xl {

struct ActivationGroup {
    int8_t codes[kGroupSize];
    float scale;
    int32_t offset;  // cancels the constant that made the weights unsigned
};

template <int WeightBits>
struct IntegerKernel {
    static constexpr int kMaxTokens = kVectorRegisters == 32 ? 6 : 4;
    static constexpr int kLinesPerStep = group_bytes(WeightBits) / kCacheLine;

    int64_t steps() const { return ceil_div(columns, kGroupSize); }
    int64_t panel_bytes() const { return steps() * group_bytes(WeightBits); }

    void quantize(int64_t token, const float* x) const {
        constexpr int kVectors = kGroupSize / kLanes;
        ActivationGroup* group = activations + token * steps();
        for (int64_t column = 0; column < columns; column += kGroupSize, ++group) {
            Floats values[kVectors];
            // Compared as integers, so that a NaN wins and reaches the result through the scale.
            Ints magnitudes{};
            XL_UNROLL for (int v = 0; v < kVectors; ++v) {
                const int64_t first = column + v * kLanes;
                values[v] = load(x + first, columns - first);
                magnitudes = larger(magnitudes, (Ints)values[v] & 0x7FFFFFFF);
            }
            const int32_t largest_bits = max_lanes(magnitudes);
            const float largest = read<float>(&largest_bits);
            const float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
            Bits total{};
            XL_UNROLL for (int v = 0; v < kVectors; ++v) {
                const Ints codes = round_to_ints(values[v] * inverse);
                store(group->codes + v * kLanes, codes);
                total += (Bits)codes;
            }
            group->scale = largest * (1.0f / 127);
            group->offset = static_cast<int32_t>(-(sum_lanes(total) << (WeightBits - 1)));
        }
    }

    template <int Tokens, int Vectors>
    XL_INLINE void multiply(const uint8_t* panel, int64_t row, int64_t token, Prefetch prefetch,
                            Floats (&sums)[Tokens][Vectors]) const {
        const int64_t groups = steps();
        const ActivationGroup* inputs = activations + token * groups;
        for (int64_t group = 0; group < groups; ++group, ++inputs, panel += group_bytes(WeightBits)) {
            prefetch.step<kLinesPerStep>();
            const uint8_t* codes = panel + kScaleBytes + row * 4;
            const Half* scales = reinterpret_cast<const Half*>(panel) + row;
            Ints dots[Tokens][Vectors];
            if constexpr (WeightBits == 4 || kDotTakesBytes) {
                dot<WeightBits == 4 ? Part::kBothNibbles : Part::kBytes>(codes, inputs, groups, dots);
            } else {
                Ints high[Tokens][Vectors];
                dot<Part::kHighNibbles>(codes, inputs, groups, high);
                dot<Part::kLowNibbles>(codes, inputs, groups, dots);
                XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                    XL_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] += high[t][v] * 16;
                }
            }
            Floats weight_scales[Vectors];
            XL_UNROLL for (int v = 0; v < Vectors; ++v) weight_scales[v] = load(scales + v * kLanes);
            XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                const Floats scale = splat(inputs[t * groups].scale);
                XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                    sums[t][v] = fma(to_floats(dots[t][v]), weight_scales[v] * scale, sums[t][v]);
                }
            }
        }
    }

    ActivationGroup* activations;
    int64_t columns;

private:
    enum class Part { kBothNibbles, kBytes, kLowNibbles, kHighNibbles };

    template <Part Which, int Tokens, int Vectors>
    static XL_INLINE void dot(const uint8_t* codes, const ActivationGroup* inputs, int64_t stride,
                              Ints (&dots)[Tokens][Vectors]) {
        const auto offset = [&](int t) { return Which == Part::kHighNibbles ? 0 : inputs[t * stride].offset; };
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            XL_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] = dot_begin(offset(t));
        }
        XL_UNROLL for (int step = 0; step < kGroupSize / 4; ++step) {
            // Both nibbles of a chunk are used one after the other, while it is in a register.
            const int chunk = Which == Part::kBothNibbles ? step / 2 : step;
            const bool upper_columns = Which == Part::kBothNibbles && step % 2 == 1;
            const int column = 4 * chunk + (upper_columns ? kGroupSize / 2 : 0);
            Bits weights[Vectors];
            XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                weights[v] = read<Bits>(codes + chunk * kChunkBytes + v * sizeof(Bits));
                if (upper_columns || Which == Part::kHighNibbles) weights[v] >>= 4;
                if (Which != Part::kBytes) weights[v] &= 0x0F0F0F0F;
            }
            XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                const Ints four = splat(read<int32_t>(inputs[t * stride].codes + column));
                XL_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] = dot_add(dots[t][v], weights[v], four);
            }
        }
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            XL_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] = dot_end(dots[t][v], offset(t));
        }
    }
};

}  // namespace xl
