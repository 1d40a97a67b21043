// Integer products for many tokens on Intel's matrix unit. It does only the exact sums within a block. They are
// scaled and added as in integer.h, so both give the same bits and a batch may take either.
#pragma once

#include "../linear.h"
#include "integer.h"

namespace xl {

constexpr int kAmxTileTokens = 16;
constexpr int kAmxLeastTokens = 13;  // for fewer, two passes of the vector unit are faster
// A strip is so many blocks of a panel as signed bytes, which stay in the L1 cache while the tokens pass over them.
constexpr int kStripBlocks = 8;

using TileInputs = ActivationBlock<1>;

// One block of 16 rows.
struct StripBlock {
    Bits codes[kBlockSteps];
    Floats scales;
    Floats minimums;
};

struct alignas(kCacheLine) TileConfig {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
};

// Two sets of three tiles (sums, activations, weights), which blocks take in turn: tiles are not renamed, so with one
// set each block would wait for the last. In assembly, since GCC's intrinsics do not tell it which memory they touch.
class TileSets {
public:
    explicit TileSets(int tokens) {
        TileConfig config;
        for (int first : {0, 3}) {
            config.rows[first] = config.rows[first + 1] = tokens;
            config.rows[first + 2] = kBlockSteps;
            config.row_bytes[first] = config.row_bytes[first + 2] = sizeof(Bits);
            config.row_bytes[first + 1] = kBlockColumns;
        }
        asm volatile("ldtilecfg %0" ::"m"(config));
    }
    ~TileSets() { asm volatile("tilerelease"); }

    template <int Set>
    static XL_INLINE void multiply(const TileInputs* inputs, const StripBlock& weights) {
        asm volatile(
            "tileloadd (%0,%1), %%tmm%c5\n tileloadd (%2,%3), %%tmm%c6\n"
            "tilezero %%tmm%c4\n tdpbssd %%tmm%c6, %%tmm%c5, %%tmm%c4"
            :
            : "r"(inputs), "r"(sizeof *inputs), "r"(weights.codes), "r"(sizeof(Bits)), "n"(3 * Set), "n"(3 * Set + 1),
              "n"(3 * Set + 2)
            : "memory");
    }

    template <int Set>
    static XL_INLINE void store(Ints* dots) {
        asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(dots), "r"(sizeof(Ints)), "n"(3 * Set) : "memory");
    }
};

// 16 rows of a strip against one group of tokens.
struct StripPass {
    template <int Tokens, bool HasMinimum>
    __attribute__((noinline)) void add_to(Floats* totals) const {
        StripPass pass = *this;  // in registers: the tiles' instructions count as writing to any memory
        Ints dots[2][kAmxTileTokens];
        Floats sums[Tokens];
        XL_UNROLL for (int t = 0; t < Tokens; ++t) sums[t] = totals[t];
        // A block is multiplied in one step, stored in the next and added in the third, which covers the latency.
        const auto step = [&](auto set, int64_t block) __attribute__((always_inline)) {
            if (block < pass.blocks) TileSets::multiply<set()>(pass.inputs + block * pass.stride, pass.weights[block]);
            if (block >= 1 && block <= pass.blocks) TileSets::store<1 - set()>(dots[1 - set()]);
            const int64_t ready = block - 2;
            if (ready < 0 || ready >= pass.blocks) return;
            pass.next_panel.step<0>();
            if (pass.next_inputs) {
                const char* next = reinterpret_cast<const char*>(pass.next_inputs + ready * pass.stride);
                constexpr int kBytes = Tokens * sizeof(TileInputs);
                XL_UNROLL for (int at = 0; at < kBytes; at += kCacheLine) __builtin_prefetch(next + at);
            }
            const TileInputs* input = pass.inputs + ready * pass.stride;
            const Floats scales = pass.weights[ready].scales;
            XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                sums[t] = fma(to_floats(dots[set()][t]), scales * input[t].scale, sums[t]);
                if constexpr (HasMinimum) sums[t] = fma(pass.weights[ready].minimums, splat(input[t].sums[0]), sums[t]);
            }
        };
        for (int64_t block = 0; block < pass.blocks + 2; block += 2) {
            step(std::integral_constant<int, 0>{}, block);
            step(std::integral_constant<int, 1>{}, block + 1);
        }
        XL_UNROLL for (int t = 0; t < Tokens; ++t) totals[t] = sums[t];
    }

    const StripBlock* weights;
    int64_t blocks;
    const TileInputs* inputs;
    int64_t stride;                      // from one block of a token to its next
    const TileInputs* next_inputs;  // of the pass after this, if they are others
    Prefetch next_panel;
};

// Base multiplies the slabs of few tokens.
template <typename Codes, typename Base>
struct AmxKernel : Base {
    using Block = typename Codes::Block;
    using Base::activations, Base::Base, Base::blocks;
    static constexpr int64_t kMostSlabTokens = kSlabTokens;

    static bool takes(Slab slab) { return slab.end - slab.begin >= kAmxLeastTokens; }

    // A slab that it takes lies block by block, so that a tile's tokens follow each other.
    void quantize(Slab slab, int64_t token, const float* x) const {
        if (!takes(slab)) return Base::quantize(slab, token, x);
        Base::quantize(x, activations + slab.begin * blocks + token - slab.begin, slab.end - slab.begin);
    }

    // Calls finish(token, sums) for each token of the slab, and fetches the next panel meanwhile.
    template <typename Finish>
    void multiply(const uint8_t* panel, Slab slab, const Finish& finish) const {
        const int64_t tokens = slab.end - slab.begin;
        // The groups have the one height that the tiles are set up for, so the last may overlap the one before.
        const int64_t groups = ceil_div(tokens, kAmxTileTokens), height = ceil_div(tokens, groups);
        const auto first_of = [&](int64_t group) { return std::min(group * height, tokens - height); };
        const int64_t lines_per_pass = ceil_div(Base::kLinesPerStep, groups * kPanelVectors);
        const uint8_t* ahead = panel + Base::panel_bytes();
        const TileSets tiles(height);
        auto reader = Base::reader(panel);
        StripBlock strip[kPanelVectors][kStripBlocks];
        Floats sums[kSlabTokens / kAmxTileTokens][kPanelVectors][kAmxTileTokens];
        std::memset(sums, 0, groups * sizeof *sums);
        for (int64_t block = 0; block < blocks; block += kStripBlocks) {
            const int64_t count = std::min<int64_t>(kStripBlocks, blocks - block);
            for (int64_t at = 0; at < count; ++at) unpack(reader, strip, at);
            const TileInputs* inputs = activations + slab.begin * blocks + block * tokens;
            int64_t lines_left = Base::kLinesPerStep;
            for (int64_t group = 0; group < groups; ++group) {
                const TileInputs* next = inputs + (group + 1 < groups ? first_of(group + 1) : count * tokens);
                for (int v = 0; v < kPanelVectors; ++v) {
                    const int64_t lines = std::min(lines_per_pass, lines_left);
                    const StripPass pass{strip[v], count, inputs + first_of(group), tokens, v ? next : nullptr, {ahead, lines}};
                    with_constant<kAmxTileTokens>(height, [&](auto rows) {
                        pass.add_to<rows(), Block::kHasMinimum>(sums[group][v]);
                    });
                    lines_left -= lines;
                    ahead += lines * kCacheLine * count;
                }
            }
        }
        for (int64_t token = 0; token < tokens; ++token) {
            const int64_t group = token / height, at = token - first_of(group);
            const Floats row[1][kPanelVectors] = {{sums[group][0][at], sums[group][1][at]}};
            finish(slab.begin + token, row);
        }
    }

private:
    XL_INLINE void unpack(typename Base::Reader& reader, StripBlock (*strip)[kStripBlocks], int64_t at) const {
        using Bytes = VectorOf<uint8_t, sizeof(Bits)>::Type;
        constexpr uint8_t kZero = Block::kHasMinimum ? 0 : Codes::kZero;
        Prefetch none{};
        reader.advance(none);
        XL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            StripBlock& block = strip[v][at];
            const Block weights(Base::codes, reader, v * kLanes);
            XL_UNROLL for (int quad = 0; quad < kBlockSteps; ++quad) {
                block.codes[quad] = (Bits)((Bytes)weights.template digit<0>(quad) - kZero);
            }
            block.scales = weights.scales(0);
            if constexpr (Block::kHasMinimum) block.minimums = weights.minimums(0);
        }
    }
};

}  // namespace xl
