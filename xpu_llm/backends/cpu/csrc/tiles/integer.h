// The register tile for integer and table formats, on activations rounded to 8 bits per block.
// Sums within a block are exact, and blocks are added in order, whatever the tile's shape, so a
// token's result does not depend on the tokens beside it.
#pragma once

#include "codes.h"
#include "../linear.h"

namespace xl {

// The weights have a scale for each of a block's parts.
template <int Parts>
struct ActivationBlock {
    int8_t codes[kBlockColumns];
    float scale;
    union {
        int32_t offsets[Parts];  // cancel the constant that made the weights unsigned
        float sums[Parts];       // instead, for weights with a minimum
    };
};

// A block of some vectors of rows, times that of some tokens. A Block is as in codes.h.
template <typename Block, int Tokens, int Vectors>
struct BlockProduct {
    XL_INLINE void add_to(Floats (&sums)[Tokens][Vectors]) const {
        // Two parts are added before they meet the token's scale, which saves a multiplication.
        Floats first_parts[Tokens][Vectors];
        XL_UNROLL for (int part = 0; part < Block::kParts; ++part) {
            Ints dots[Tokens][Vectors];
            if constexpr (Block::kDigits == 1) {
                dot<0>(part, dots);
            } else if constexpr (kSpan == 1) {
                dot_both_digits(dots);
            } else {
                Ints high[Tokens][Vectors];
                dot<1>(part, high);
                dot<0>(part, dots);
                XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                    XL_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] += high[t][v] * (1 << Block::kDigitBits);
                }
            }
            Floats scales[Vectors], minimums[Vectors];
            XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                scales[v] = weights[v].scales(part);
                if constexpr (Block::kHasMinimum) minimums[v] = weights[v].minimums(part);
            }
            XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                const Floats scale = splat(inputs[t * stride].scale);
                XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                    const Floats product = to_floats(dots[t][v]);
                    if constexpr (Block::kParts == 1) {
                        sums[t][v] = fma(product, scales[v] * scale, sums[t][v]);
                    } else if (part == 0) {
                        first_parts[t][v] = product * scales[v];
                    } else {
                        sums[t][v] = fma(fma(product, scales[v], first_parts[t][v]), scale, sums[t][v]);
                    }
                    if constexpr (Block::kHasMinimum) {
                        sums[t][v] = fma(minimums[v], splat(inputs[t * stride].sums[part]), sums[t][v]);
                    }
                }
            }
        }
    }

    const Block (&weights)[Vectors];
    const ActivationBlock<Block::kParts>* inputs;
    int64_t stride;  // from one token to the next

private:
    static constexpr int kSteps = kBlockSteps / Block::kParts;
    // So many steps fit in a running sum.
    static constexpr int kSpan = kDotTakesBytes ? kSteps : std::min(kSteps, 128 >> Block::kDigitBits);

    // Both nibbles of a chunk are used one after the other, while it is in a register.
    static constexpr int quad_at(int part, int step) {
        return Block::kParts == 1 && Block::kHasNibbles ? step / 2 + step % 2 * 4 : part * kSteps + step;
    }

    // Where each step is widened anyway, that can weigh its digit too, and one pass does both.
    XL_INLINE void dot_both_digits(Ints (&dots)[Tokens][Vectors]) const {
        static_assert(Block::kParts == 1);
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            XL_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] = splat(inputs[t * stride].offsets[0]);
        }
        XL_UNROLL for (int step = 0; step < kSteps; ++step) {
            XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                const Bits low = weights[v].template digit<0>(quad_at(0, step));
                const Bits high = weights[v].template digit<1>(quad_at(0, step));
                XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                    const Ints four = splat(read<int32_t>(inputs[t * stride].codes + 4 * quad_at(0, step)));
                    dots[t][v] = dot_end(dot_add(Ints{}, low, four), dots[t][v]);
                    dots[t][v] = dot_end(dot_add(Ints{}, high, four), dots[t][v], 1 << Block::kDigitBits);
                }
            }
        }
    }

    template <int Digit>
    XL_INLINE void dot(int part, Ints (&dots)[Tokens][Vectors]) const {
        const auto so_far = [&](int step, int t, int v) __attribute__((always_inline)) {
            if (step >= kSpan) return dots[t][v];
            return Digit == 0 && !Block::kHasMinimum ? splat(inputs[t * stride].offsets[part]) : Ints{};
        };
        Ints running[Tokens][Vectors];
        XL_UNROLL for (int step = 0; step < kSteps; ++step) {
            const int quad = quad_at(part, step);
            Bits digits[Vectors];
            XL_UNROLL for (int v = 0; v < Vectors; ++v) digits[v] = weights[v].template digit<Digit>(quad);
            XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                const Ints four = splat(read<int32_t>(inputs[t * stride].codes + 4 * quad));
                XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                    if (step % kSpan == 0) running[t][v] = dot_begin(so_far(step, t, v));
                    running[t][v] = dot_add(running[t][v], digits[v], four);
                    if ((step + 1) % kSpan == 0) dots[t][v] = dot_end(running[t][v], so_far(step, t, v));
                }
            }
        }
    }
};

template <typename Codes>
struct IntegerKernel {
    using Reader = typename Codes::Reader;
    using Block = typename Codes::Block;
    using Inputs = ActivationBlock<Block::kParts>;
    static constexpr int kMaxTokens = kVectorRegisters == 32 ? 6 : 4;
    static constexpr int kSweptTokens = 2 * kMaxTokens / kPanelVectors;
    static constexpr int64_t kMostSlabTokens = kSlabTokens;
    static constexpr bool kUnpacksCheaply = Codes::kUnpacksCheaply;
    static constexpr int kLinesPerStep = Reader::kLinesPerBlock;

    explicit IntegerKernel(const LinearArgs& args)
        : weight(args.weight),
          codes(args.weight),
          blocks(ceil_div(weight.columns, kBlockColumns)),
          activations(reinterpret_cast<Inputs*>(args.scratch)) {}

    int64_t steps() const { return blocks; }
    int64_t panel_bytes() const { return ceil_div(weight.columns, weight.group_size) * Reader::group_size_bytes(weight); }

    void quantize(Slab, int64_t token, const float* x) const { quantize(x, activations + token * blocks, 1); }

    void quantize(const float* x, Inputs* block, int64_t stride) const {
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
            Bits totals[Block::kParts] = {};
            XL_UNROLL for (int v = 0; v < kVectors; ++v) {
                const Ints rounded = round_to_ints(values[v] * inverse);
                store(block->codes + v * kLanes, rounded);
                totals[v * Block::kParts / kVectors] += (Bits)rounded;
            }
            block->scale = largest * (1.0f / (127 * Codes::kUnit));
            XL_UNROLL for (int part = 0; part < Block::kParts; ++part) {
                if constexpr (Block::kHasMinimum) {
                    block->sums[part] = block->scale * static_cast<float>(static_cast<int32_t>(sum_lanes(totals[part])));
                } else {
                    block->offsets[part] = static_cast<int32_t>(-sum_lanes(totals[part]) * Codes::kZero);
                }
            }
        }
    }

    Reader reader(const uint8_t* panel) const { return Reader(panel, weight); }

    template <int Tokens, int Vectors>
    XL_INLINE void add(const Reader& reader, int64_t block, int64_t row, int64_t token,
                       Floats (&sums)[Tokens][Vectors]) const {
        Block weights[Vectors];
        XL_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = Block(codes, reader, row + v * kLanes);
        BlockProduct<Block, Tokens, Vectors>{weights, activations + token * blocks + block, blocks}.add_to(sums);
    }

    const Matrix weight;
    const Codes codes;
    const int64_t blocks;
    Inputs* const activations;
};

}  // namespace xl
