// For formats that take long to decode: a strip of a panel is decoded once, into the L1 cache, and all of a
// slab's tokens pass over it. The arithmetic is that of integer.h, so the results have the same bits.
#pragma once

#include "integer.h"

namespace xl {

// Formats with the same digits share its kernels.
template <int Parts, int Digits, int DigitBits, bool HasMinimum>
struct DecodedBlock {
    static constexpr int kParts = Parts, kDigits = Digits, kDigitBits = DigitBits;
    static constexpr bool kHasMinimum = HasMinimum, kHasNibbles = false;

    template <typename Block>
    XL_INLINE void fill(const Block& block) {
        XL_UNROLL for (int quad = 0; quad < kBlockSteps; ++quad) {
            digits_[0][quad] = block.template digit<0>(quad);
            if constexpr (Digits == 2) digits_[1][quad] = block.template digit<1>(quad);
        }
        XL_UNROLL for (int part = 0; part < Parts; ++part) {
            factors_[part] = block.scales(part);
            if constexpr (HasMinimum) factors_[Parts + part] = block.minimums(part);
        }
    }

    template <int Digit>
    XL_INLINE Bits digit(int quad) const { return digits_[Digit][quad]; }
    XL_INLINE Floats scales(int part) const { return factors_[part]; }
    XL_INLINE Floats minimums(int part) const { return factors_[Parts + part]; }

private:
    Bits digits_[Digits][kBlockSteps];
    Floats factors_[Parts * (1 + HasMinimum)];
};

template <typename Decoded, int Tokens>
__attribute__((noinline)) void add_strip(const Decoded (*strip)[2], int64_t count,
                                         const ActivationBlock<Decoded::kParts>* inputs, int64_t stride,
                                         Prefetch prefetch, Floats (*totals)[2]) {
    Floats sums[Tokens][2];
    XL_UNROLL for (int i = 0; i < 2 * Tokens; ++i) sums[i / 2][i % 2] = totals[i / 2][i % 2];
    for (int64_t block = 0; block < count; ++block) {
        prefetch.step<0>();
        BlockProduct<Decoded, Tokens, 2>{strip[block], inputs + block * stride, 1}.add_to(sums);
    }
    XL_UNROLL for (int i = 0; i < 2 * Tokens; ++i) totals[i / 2][i % 2] = sums[i / 2][i % 2];
}

template <typename Codes>
struct StripKernel : IntegerKernel<Codes> {
    using Base = IntegerKernel<Codes>;
    using Base::activations, Base::Base, Base::blocks, Base::kMaxTokens, Base::quantize;
    using Block = typename Codes::Block;
    static constexpr int kSweptTokens = 2;
    // Each slab decodes the weights anew, which costs more than reading its activations from the L3 cache.
    static constexpr int64_t kMostSlabTokens = 256;

    // A slab's tokens are cut into groups, each of which lies block by block, so that a tile reads one run.
    void quantize(Slab slab, int64_t token, const float* x) const {
        const int64_t tokens = slab.end - slab.begin, own = token - slab.begin;
        if (tokens <= kSweptTokens) return Base::quantize(slab, token, x);
        const int64_t groups = ceil_div(tokens, kMaxTokens), group = ceil_div((own + 1) * groups, tokens) - 1;
        const int64_t begin = tokens * group / groups, end = tokens * (group + 1) / groups;
        Base::quantize(x, activations + (slab.begin + begin) * blocks + own - begin, end - begin);
    }

    // Calls finish(token, row, sums) for each token of the slab, and fetches the next strip meanwhile.
    template <typename Finish>
    void multiply(const uint8_t* panel, Slab slab, const Finish& finish) const {
        using Decoded = DecodedBlock<Block::kParts, Block::kDigits, kDotTakesBytes ? 8 : Block::kDigitBits, Block::kHasMinimum>;
        constexpr int kTiles = kPanelVectors / 2, kBlocks = 16 / Block::kDigits;
        const int64_t tokens = slab.end - slab.begin, groups = ceil_div(tokens, kMaxTokens);
        const int64_t lines_per_pass = ceil_div(Base::kLinesPerStep, groups * kTiles);
        Decoded strip[kTiles][kBlocks][2];
        Floats sums[kTiles][kMostSlabTokens][2];
        for (auto& tile : sums) std::memset(tile, 0, tokens * sizeof *tile);
        auto reader = Base::reader(panel);
        for (int64_t block = 0; block < blocks; block += kBlocks) {
            const int64_t count = std::min<int64_t>(kBlocks, blocks - block);
            for (int64_t at = 0; at < count; ++at) {
                Prefetch none{};
                reader.advance(none);
                for (int v = 0; v < kPanelVectors; ++v) strip[v / 2][at][v % 2].fill(Block(Base::codes, reader, v * kLanes));
            }
            const uint8_t* ahead = reader.codes() + Base::Reader::kBlockBytes;
            int64_t lines_left = Base::kLinesPerStep;
            for (int tile = 0; tile < kTiles; ++tile) {
                for (int64_t group = 0; group < groups; ++group) {
                    const int64_t begin = tokens * group / groups, height = tokens * (group + 1) / groups - begin;
                    const auto* inputs = activations + (slab.begin + begin) * blocks + block * height;
                    const int64_t lines = std::min(lines_per_pass, lines_left);
                    with_constant<kMaxTokens>(height, [&](auto few) {
                        add_strip<Decoded, few()>(strip[tile], count, inputs, few(), {ahead, lines}, sums[tile] + begin);
                    });
                    lines_left -= lines;
                    ahead += lines * kCacheLine * count;
                }
            }
        }
        for (int64_t token = 0; token < tokens; ++token) {
            for (int tile = 0; tile < kTiles; ++tile) {
                const Floats row[1][2] = {{sums[tile][token][0], sums[tile][token][1]}};
                finish(slab.begin + token, 2 * tile * kLanes, row);
            }
        }
    }
};

}  // namespace xl
