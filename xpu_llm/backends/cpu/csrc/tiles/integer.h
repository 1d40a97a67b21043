// The register tile for integer and table formats, on activations rounded to 8 bits per block.
// Sums within a block are exact, and blocks are added in order, whatever the tile's shape, so a
// token's result does not depend on the tokens beside it.
#pragma once

#include "codes.h"
#include "../linear.h"
#include "panel_reader.h"

namespace xl {

struct ActivationBlock {
    int8_t codes[kBlockColumns];
    float scale;
    union {
        int32_t offset;  // cancels the constant that made the weights unsigned
        float sum;       // instead, for weights with a minimum
    };
};

template <typename Codes>
struct IntegerKernel {
    using Reader = PanelReader<Codes::kBits, Codes::kHasMinimum, std::is_same_v<Codes, Mxfp4Codes>>;
    static constexpr int kMaxTokens = kVectorRegisters == 32 ? 6 : 4;
    static constexpr bool kUnpacksCheaply = Codes::kUnit <= 2;  // one look-up at most
    static constexpr int kLinesPerStep = Reader::kLinesPerBlock;

    explicit IntegerKernel(const LinearArgs& args)
        : weight(args.weight),
          codes(args.weight),
          blocks(ceil_div(weight.columns, kBlockColumns)),
          activations(reinterpret_cast<ActivationBlock*>(args.scratch)) {}

    int64_t steps() const { return blocks; }
    int64_t panel_bytes() const { return grouped_panel_bytes(weight); }

    void quantize(Slab, int64_t token, const float* x) const { quantize(x, activations + token * blocks, 1); }

    void quantize(const float* x, ActivationBlock* block, int64_t stride) const {
        constexpr int kVectors = kBlockColumns / kLanes;
        for (int64_t column = 0; column < weight.columns; column += kBlockColumns, block += stride) {
            Floats values[kVectors];
            // Compared as integers, so that a NaN wins and reaches the result through the scale.
            Ints magnitudes{};
            XL_UNROLL for (int v = 0; v < kVectors; ++v) {
                const int64_t first = column + v * kLanes;
                values[v] = load(x + first, weight.columns - first);
                magnitudes = larger(magnitudes, (Ints)values[v] & 0x7FFFFFFF);
            }
            const int32_t largest_bits = max_lanes(magnitudes);
            const float largest = read<float>(&largest_bits);
            const float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
            Bits total{};
            XL_UNROLL for (int v = 0; v < kVectors; ++v) {
                const Ints rounded = round_to_ints(values[v] * inverse);
                store(block->codes + v * kLanes, rounded);
                total += (Bits)rounded;
            }
            block->scale = largest * (1.0f / (127 * Codes::kUnit));
            if constexpr (Codes::kHasMinimum) {
                block->sum = block->scale * static_cast<float>(static_cast<int32_t>(sum_lanes(total)));
            } else {
                block->offset = static_cast<int32_t>(-sum_lanes(total) * Codes::kZero);
            }
        }
    }

    Reader reader(const uint8_t* panel) const { return Reader(panel, weight); }

    template <int Tokens, int Vectors>
    XL_INLINE void add(const Reader& reader, int64_t block, int64_t row, int64_t token,
                       Floats (&sums)[Tokens][Vectors]) const {
        const ActivationBlock* inputs = activations + token * blocks + block;
        const uint8_t* chunks = reader.codes() + row * 4;
        Ints dots[Tokens][Vectors];
        if constexpr (Codes::kDigits == 1) {
            dot<0>(chunks, inputs, blocks, dots);
        } else if constexpr (kSpan == 1) {
            dot_both_digits(chunks, inputs, blocks, dots);
        } else {
            Ints high[Tokens][Vectors];
            dot<1>(chunks, inputs, blocks, high);
            dot<0>(chunks, inputs, blocks, dots);
            XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                XL_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] += high[t][v] * (1 << Codes::kDigitBits);
            }
        }
        Floats weight_scales[Vectors];
        XL_UNROLL for (int v = 0; v < Vectors; ++v) weight_scales[v] = reader.scales(row + v * kLanes);
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            const Floats scale = splat(inputs[t * blocks].scale);
            XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                sums[t][v] = fma(to_floats(dots[t][v]), weight_scales[v] * scale, sums[t][v]);
                if constexpr (Codes::kHasMinimum) {
                    sums[t][v] = fma(reader.minimums(row + v * kLanes), splat(inputs[t * blocks].sum), sums[t][v]);
                }
            }
        }
    }

    const Matrix weight;
    const Codes codes;
    const int64_t blocks;
    ActivationBlock* const activations;

private:
    // So many steps fit in a running sum.
    static constexpr int kSpan = kDotTakesBytes ? kBlockSteps : 128 >> Codes::kDigitBits;

    // Both nibbles of a chunk are used one after the other, while it is in a register.
    static constexpr int quad_at(int step) { return Codes::kBits == 8 ? step : step / 2 + step % 2 * 4; }

    // Where each step is widened anyway, that can weigh its digit too, and one pass does both.
    template <int Tokens, int Vectors>
    XL_INLINE void dot_both_digits(const uint8_t* chunks, const ActivationBlock* inputs, int64_t stride,
                                   Ints (&dots)[Tokens][Vectors]) const {
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            XL_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] = splat(inputs[t * stride].offset);
        }
        XL_UNROLL for (int step = 0; step < kBlockSteps; ++step) {
            XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                const Bits low = codes.template digit<0>(chunks + v * sizeof(Bits), quad_at(step));
                const Bits high = codes.template digit<1>(chunks + v * sizeof(Bits), quad_at(step));
                XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                    const Ints four = splat(read<int32_t>(inputs[t * stride].codes + 4 * quad_at(step)));
                    dots[t][v] = dot_end(dot_add(Ints{}, low, four), dots[t][v]);
                    dots[t][v] = dot_end(dot_add(Ints{}, high, four), dots[t][v], 1 << Codes::kDigitBits);
                }
            }
        }
    }

    template <int Digit, int Tokens, int Vectors>
    XL_INLINE void dot(const uint8_t* chunks, const ActivationBlock* inputs, int64_t stride,
                       Ints (&dots)[Tokens][Vectors]) const {
        const auto so_far = [&](int step, int t, int v) __attribute__((always_inline)) {
            if (step >= kSpan) return dots[t][v];
            return Digit == 0 && !Codes::kHasMinimum ? splat(inputs[t * stride].offset) : Ints{};
        };
        Ints running[Tokens][Vectors];
        XL_UNROLL for (int step = 0; step < kBlockSteps; ++step) {
            const int quad = quad_at(step);
            Bits weights[Vectors];
            XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                weights[v] = codes.template digit<Digit>(chunks + v * sizeof(Bits), quad);
            }
            XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                const Ints four = splat(read<int32_t>(inputs[t * stride].codes + 4 * quad));
                XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                    if (step % kSpan == 0) running[t][v] = dot_begin(so_far(step, t, v));
                    running[t][v] = dot_add(running[t][v], weights[v], four);
                    if ((step + 1) % kSpan == 0) dots[t][v] = dot_end(running[t][v], so_far(step, t, v));
                }
            }
        }
    }
};

}  // namespace xl
