// The rotated formats on Intel's matrix unit. It does only the exact sums within a group, so the results
// have the bits of rotated.h.
#pragma once

#include "amx.h"
#include "rotated.h"

namespace xl {

// Groups take two pairs of sums in turn (tiles 0 to 3), and runs two tiles of activations (4 and 5).
class RotatedTiles {
public:
    explicit RotatedTiles(int tokens) {
        TileConfig config;
        for (int tile = 0; tile < 8; ++tile) {
            config.rows[tile] = tile < 6 ? tokens : kRunSteps;
            config.row_bytes[tile] = sizeof(Bits);
        }
        asm volatile("ldtilecfg %0" ::"m"(config));
    }
    ~RotatedTiles() { asm volatile("tilerelease"); }

    // A tile that has a token fewer than the others reads 64 bytes past its end. The scratch has room for that.
    static void add_strip(int64_t tokens, const RotatedStrip& strip, int64_t groups, int64_t runs, const int8_t* inputs,
                          Prefetch prefetch, Floats (*sums)[2]) {
        const int64_t header_bytes = tokens * sizeof(GroupHeader), run_bytes = tokens * kRunColumns;
        const int64_t stride = header_bytes + runs * run_bytes;
        Ints dots[2][kAmxTileTokens];
        // While a group is multiplied, the one before it is scaled.
        const auto step = [&](auto set, int64_t group) __attribute__((always_inline)) {
            if (group < groups) {
                const int8_t* codes = inputs + group * stride + header_bytes;
                asm volatile("tilezero %%tmm%c0\n tilezero %%tmm%c1" ::"n"(2 * set()), "n"(2 * set() + 1));
                multiply<set(), 4>(codes, strip.steps[group * runs * kRunSteps]);
                if (runs == 2) multiply<set(), 5>(codes + run_bytes, strip.steps[(2 * group + 1) * kRunSteps]);
                for (int64_t run = 0; run < runs; ++run) prefetch.step<0>();
            }
            if (group == 0 || group > groups) return;
            asm volatile("tilestored %%tmm%c3, (%0,%2)\n tilestored %%tmm%c4, (%1,%2)"
                         :
                         : "r"(dots[0]), "r"(dots[1]), "r"(sizeof(Ints)), "n"(2 - 2 * set()), "n"(3 - 2 * set())
                         : "memory");
            const auto* headers = reinterpret_cast<const GroupHeader*>(inputs + (group - 1) * stride);
            const Floats scales[2] = {strip.scales[group - 1][0], strip.scales[group - 1][1]};
            for (int64_t t = 0; t < tokens; ++t) {
                const GroupHeader header = headers[t];
                XL_UNROLL for (int v = 0; v < 2; ++v) {
                    sums[t][v] = add_group(sums[t][v], dots[v][t] + header.offset, scales[v], header.scale);
                }
            }
        };
        for (int64_t group = 0; group <= groups; group += 2) {
            step(std::integral_constant<int, 0>{}, group);
            step(std::integral_constant<int, 1>{}, group + 1);
        }
    }

private:
    template <int Set, int Inputs>
    static XL_INLINE void multiply(const int8_t* codes, const Bits* weights) {
        asm volatile(
            "tileloadd (%0,%1), %%tmm%c4\n tileloadd (%2,%3), %%tmm6\n tdpbssd %%tmm6, %%tmm%c4, %%tmm%c5\n"
            "tileloadd 64(%2,%3), %%tmm7\n tdpbssd %%tmm7, %%tmm%c4, %%tmm%c6"
            :
            : "r"(codes), "r"(int64_t{kRunColumns}), "r"(weights), "r"(2 * sizeof(Bits)), "n"(Inputs), "n"(2 * Set),
              "n"(2 * Set + 1)
            : "memory");
    }
};

template <int CodeBits>
struct AmxRotatedKernel : RotatedKernel<CodeBits> {
    using Base = RotatedKernel<CodeBits>;
    using Base::Base;

    static bool takes(Slab slab) { return slab.end - slab.begin >= kAmxLeastTokens; }

    void quantize(Slab slab, int64_t token, const float* x) const {
        Base::quantize(slab, token, x, takes(slab) ? kAmxTileTokens : Base::kMaxTokens);
    }

    template <typename Finish>
    void multiply(const uint8_t* panel, int64_t row, Slab slab, const Finish& finish) const {
        if (!takes(slab)) return Base::multiply(panel, row, slab, finish);
        const int64_t tokens = slab.end - slab.begin;
        const RotatedTiles tiles(ceil_div(tokens, ceil_div(tokens, kAmxTileTokens)));
        Base::multiply(panel, row, slab, finish, kAmxTileTokens, RotatedTiles::add_strip);
    }
};

}  // namespace xl
