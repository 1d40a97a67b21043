// Products for the rotated formats. Weights and activations have one scale for each group, so a whole
// group is summed exactly, in integers. Groups are added in order, whatever the tile's shape.
#pragma once

#include <cmath>

#include "../hadamard.h"
#include "../linear.h"
#include "codes.h"

namespace xl {

// The activations of some tokens lie group by group: each token's header, and then [run][token][code].
struct GroupHeader {
    float scale;
    int32_t offset;  // cancels the constant that made the weights unsigned
};
constexpr int kRunColumns = 64;
constexpr int kRunSteps = kRunColumns / 4;
constexpr int kStripColumns = 512;
constexpr int kInputLeadBytes = 1024;  // a slab's activations may be too many for the L2 cache

// A strip of a panel as unsigned bytes. It stays in the L1 cache while all of a slab's tokens pass over it.
struct RotatedStrip {
    Bits steps[kStripColumns / 4][2];
    Floats scales[kStripColumns / kRunColumns][2];
};

XL_INLINE Floats add_group(Floats sum, Ints dot, Floats scales, float scale) {
    return fma(to_floats(dot), scales * scale, sum);
}

// Adds so many steps. They fit in a running sum.
template <int Span, int Tokens, int Vectors, typename Weights, typename Codes>
XL_INLINE void add_span(Ints (&dots)[Tokens][Vectors], const Weights& weights, const Codes& codes) {
    Ints running[Tokens][Vectors];
    XL_UNROLL for (int step = 0; step < Span; ++step) {
        Bits loaded[Vectors];
        XL_UNROLL for (int v = 0; v < Vectors; ++v) loaded[v] = weights(step, v);
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            const Ints four = splat(read<int32_t>(codes(step, t)));
            XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                running[t][v] = dot_add(step ? running[t][v] : dot_begin(dots[t][v]), loaded[v], four);
                if (step + 1 == Span) dots[t][v] = dot_end(running[t][v], dots[t][v]);
            }
        }
    }
}

template <int Span, int Tokens>
__attribute__((noinline)) void add_rotated_strip(const RotatedStrip& strip, int64_t groups, int64_t runs,
                                                 const int8_t* inputs, Prefetch prefetch, Floats (*totals)[2]) {
    const Bits (*steps)[2] = strip.steps;
    Floats sums[Tokens][2];
    XL_UNROLL for (int i = 0; i < 2 * Tokens; ++i) sums[i / 2][i % 2] = totals[i / 2][i % 2];
    for (int64_t group = 0; group < groups; ++group) {
        const auto* headers = reinterpret_cast<const GroupHeader*>(inputs);
        inputs += Tokens * sizeof(GroupHeader);
        Ints dots[Tokens][2];
        XL_UNROLL for (int i = 0; i < 2 * Tokens; ++i) dots[i / 2][i % 2] = splat(headers[i / 2].offset);
        uint32_t step = 0;
        do {  // one flat loop, or the compiler moves the sums between registers
            if (step % kRunSteps == 0) prefetch.step<0>();
            const int8_t* codes = inputs + step / kRunSteps * Tokens * kRunColumns + 4 * (step % kRunSteps);
            XL_UNROLL for (int at = 0; kDotTakesBytes && at < Span * Tokens * 4; at += kCacheLine) {
                __builtin_prefetch(inputs + kInputLeadBytes + step * Tokens * 4 + at);
            }
            add_span<Span>(dots, [&](int at, int v) { return steps[at][v]; },
                           [&](int at, int t) { return codes + t * kRunColumns + 4 * at; });
            steps += Span;
        } while ((step += Span) < runs * kRunSteps);
        inputs += runs * Tokens * kRunColumns;
        const Floats scales[2] = {strip.scales[group][0], strip.scales[group][1]};
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            const float scale = headers[t].scale;
            XL_UNROLL for (int v = 0; v < 2; ++v) sums[t][v] = add_group(sums[t][v], dots[t][v], scales[v], scale);
        }
    }
    XL_UNROLL for (int i = 0; i < 2 * Tokens; ++i) totals[i / 2][i % 2] = sums[i / 2][i % 2];
}

template <int CodeBits>
struct RotatedKernel {
    static constexpr int kHighest = rotated_step(CodeBits, (1 << CodeBits) - 1);
    // Where running sums have 16 bits, slightly smaller activations let them take twice as many steps.
    static constexpr int kSpan = kDotTakesBytes ? kBlockSteps : std::min(kBlockSteps, 128 >> CodeBits);
    static constexpr int kLargestCode = kDotTakesBytes ? 127 : std::min(127, INT16_MAX / (2 * kSpan * kHighest));
    static constexpr int kMaxTokens = kDotTakesBytes ? 6 : 4;
    static constexpr int kSweptTokens = kVectorRegisters == 32 ? 16 / kPanelVectors : 2;
    // Each slab decodes the weights anew, which costs more than reading its activations from the L3 cache.
    static constexpr int64_t kMostSlabTokens = 256;
    static constexpr bool kUnpacksCheaply = true;
    static constexpr int kLinesPerStep = PanelReader<CodeBits, false>::kLinesPerBlock;

    static constexpr int kLeadBytes = 2048;  // streams take turns by the group, so each must fetch further ahead

    // A sweep's step is a group. `add` spreads the prefetches over its blocks.
    struct Reader {
        XL_INLINE void advance(Prefetch& prefetch) {
            group = std::exchange(next, next + bytes);
            ahead = std::exchange(prefetch.next, prefetch.next + bytes) + kLeadBytes;
        }

        const uint8_t *next, *group, *ahead;
        int64_t bytes;
    };

    explicit RotatedKernel(const LinearArgs& args)
        : weight(args.weight),
          groups(ceil_div(weight.columns, weight.group_size)),
          group_blocks(weight.group_size / kBlockColumns),
          input_bytes(sizeof(GroupHeader) + weight.group_size),
          inputs(reinterpret_cast<int8_t*>(args.scratch)),
          out(args.out),
          out_stride(args.out_stride) {
        for (size_t at = 0; at < sizeof(Bits); ++at) table[at] = rotated_step(CodeBits, at % 16);
    }

    int64_t steps() const { return groups; }
    int64_t panel_bytes() const { return grouped_panel_bytes(weight); }
    Reader reader(const uint8_t* panel) const { return {panel, panel, panel, group_bytes(weight)}; }

    // A slab's tokens are cut into tiles, whose activations lie together.
    void quantize(Slab slab, int64_t token, const float* x, int64_t most_tokens = kMaxTokens) const {
        const int64_t tokens = slab.end - slab.begin, own = token - slab.begin;
        const int64_t tiles = tokens <= kSweptTokens ? tokens : ceil_div(tokens, most_tokens);
        const int64_t tile = ceil_div((own + 1) * tiles, tokens) - 1;
        const int64_t begin = tokens * tile / tiles, height = tokens * (tile + 1) / tiles - begin;
        const float* scales = weight.column_scales + slab.matrix * weight.column_scales_stride;
        int8_t* target = inputs + (slab.begin + begin) * groups * input_bytes;
        for (int64_t first = 0; first < weight.columns; first += weight.group_size, target += height * input_bytes) {
            with_constant<2>(weight.group_size / kRunColumns, [&](auto runs) {
                if (first + weight.group_size <= weight.columns) {
                    return quantize_group<runs()>(x + first, scales + first, target, own - begin, height);
                }
                float padded[2][2 * kRunColumns] = {};
                std::copy(x + first, x + weight.columns, padded[0]);
                std::copy(scales + first, scales + weight.columns, padded[1]);
                quantize_group<runs()>(padded[0], padded[1], target, own - begin, height);
            });
        }
    }

    template <int Tokens>
    XL_INLINE void add(const Reader& reader, int64_t group, int64_t, int64_t token,
                       Floats (&sums)[Tokens][kPanelVectors]) const {
        const int64_t stride = groups * input_bytes;
        const int8_t* own = inputs + token * stride + group * input_bytes;
        const auto header = [&](int t) { return read<GroupHeader>(own + t * stride); };
        Ints dots[Tokens][kPanelVectors];
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            XL_UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[t][v] = splat(header(t).offset);
        }
        Prefetch prefetch{reader.ahead, 1};
        prefetch.step<1>();
        prefetch.lines_per_step = kBlockBytes / kCacheLine;
        const int8_t* codes = own + sizeof(GroupHeader);
        const uint8_t* block = reader.group + header_bytes(false);
        do {
            prefetch.step<kBlockBytes / kCacheLine>();
            XL_UNROLL for (int first = 0; first < kBlockSteps; first += kSpan) {
                // Both nibbles of a chunk are used one after the other, while it is in a register.
                const auto quad = [&](int step) { return (first + step) / 2 + step % 2 * 4; };
                add_span<kSpan>(
                    dots, [&](int step, int v) __attribute__((always_inline)) { return decode(block, quad(step), v); },
                    [&](int step, int t) { return codes + t * stride + 4 * quad(step); });
            }
            codes += kBlockColumns;
        } while ((block += kBlockBytes) < reader.next);
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            XL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
                sums[t][v] = add_group(sums[t][v], dots[t][v], scales_of(reader.group, v), header(t).scale);
            }
        }
    }

    // Calls finish(token, row, sums) for each token of the slab, and fetches the next strip meanwhile.
    // `row` is the panel's first.
    template <typename Finish>
    void multiply(const uint8_t* panel, int64_t row, Slab slab, const Finish& finish) const {
        multiply(panel, row, slab, finish, kMaxTokens, [](int64_t height, const auto&... operands) {
            with_constant<kMaxTokens>(height, [&](auto few) { add_rotated_strip<kSpan, few()>(operands...); });
        });
    }

    template <typename Finish, typename AddStrip>
    void multiply(const uint8_t* panel, int64_t row, Slab slab, const Finish& finish, int64_t most_tokens,
                  const AddStrip& add_strip) const {
        constexpr int kPairs = kPanelVectors / 2, kLinesPerRun = 2 * kLinesPerStep - 1;
        const int64_t tokens = slab.end - slab.begin, tiles = ceil_div(tokens, most_tokens);
        const int64_t runs = weight.group_size / kRunColumns, strip_groups = kStripColumns / weight.group_size;
        const int64_t lines_per_pass = ceil_div(kLinesPerRun, tiles * kPairs);
        uint32_t begins[kMostSlabTokens / kMaxTokens + 2];
        for (uint32_t tile = 0; tile <= tiles; ++tile) begins[tile] = uint32_t(tokens) * tile / uint32_t(tiles);
        RotatedStrip strips[kPairs];
        Floats sums[kPairs][kMostSlabTokens][2];
        for (auto& pair : sums) std::memset(pair, 0, tokens * sizeof *pair);
        for (int64_t first = 0; first < groups; first += strip_groups) {
            const int64_t count = std::min(strip_groups, groups - first);
            const bool is_last = first + count == groups;
            fill(strips, panel + first * group_bytes(weight), count);
            const uint8_t* ahead = panel + (first + count) * group_bytes(weight);
            int64_t lines_left = kLinesPerRun;
            for (int pair = 0; pair < kPairs; ++pair) {
                for (int64_t tile = 0; tile < tiles; ++tile) {
                    const int64_t begin = begins[tile], height = begins[tile + 1] - begin;
                    const int8_t* own = inputs + ((slab.begin + begin) * groups + first * height) * input_bytes;
                    const int64_t lines = std::min(lines_per_pass, lines_left);
                    // Each token's results lie in lines of their own, which must arrive while the tile works.
                    for (int64_t token = begin; is_last && token < begin + height; ++token) {
                        XL_UNROLL for (int v = 0; v < 2; ++v) {
                            __builtin_prefetch(out + (slab.begin + token) * out_stride + row + (2 * pair + v) * kLanes, 1, 2);
                        }
                    }
                    add_strip(height, strips[pair], count, runs, own, Prefetch{ahead, lines}, sums[pair] + begin);
                    for (int64_t token = begin; is_last && token < begin + height; ++token) {
                        const Floats both[1][2] = {{sums[pair][token][0], sums[pair][token][1]}};
                        finish(slab.begin + token, 2 * pair * kLanes, both);
                    }
                    lines_left -= lines;
                    ahead += lines * kCacheLine * count * runs;
                }
            }
        }
    }

private:
    static constexpr int kBlockBytes = CodeBits * kChunkBytes;

    static XL_INLINE Floats scales_of(const uint8_t* group, int vector) {
        return load(reinterpret_cast<const Half*>(group) + vector * kLanes);
    }

    XL_INLINE Bits decode(const uint8_t* block, int quad, int vector) const {
        const Bits codes = whole_codes<CodeBits>(block + vector * sizeof(Bits), quad);
        if constexpr (CodeBits <= 4 && kLanes > 4) return look_up(table, codes);
        return codes + ((codes & 0x01010101) << (CodeBits - 2));
    }

    __attribute__((noinline)) void fill(RotatedStrip* __restrict strips, const uint8_t* source,
                                        int64_t count) const {
        for (int64_t group = 0, step = 0; group < count; ++group) {
            for (int v = 0; v < kPanelVectors; ++v) strips[v / 2].scales[group][v % 2] = scales_of(source, v);
            source += header_bytes(false);
            for (int64_t block = 0; block < group_blocks; ++block, step += kBlockSteps, source += kBlockBytes) {
                XL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
                    XL_UNROLL for (int quad = 0; quad < kBlockSteps; ++quad) {
                        strips[v / 2].steps[step + quad][v % 2] = decode(source, quad, v);
                    }
                }
            }
        }
    }

    template <int Runs>
    static void quantize_group(const float* x, const float* scales, int8_t* group, int64_t token, int64_t height) {
        constexpr int kRunVectors = kRunColumns / kLanes, kVectors = Runs * kRunVectors;
        Floats values[kVectors];
        XL_UNROLL for (int v = 0; v < kVectors; ++v) {
            values[v] = hadamard_within(load(x + v * kLanes) * load(scales + v * kLanes));
        }
        hadamard_across(values, kVectors);
        Ints magnitudes{};  // compared as integers, so that a NaN wins and reaches the result through the scale
        XL_UNROLL for (int v = 0; v < kVectors; ++v) magnitudes = larger(magnitudes, (Ints)values[v] & 0x7FFFFFFF);
        const int32_t largest_bits = max_lanes(magnitudes);
        const float largest = read<float>(&largest_bits), inverse = largest > 1e-30f ? kLargestCode / largest : 0.0f;
        int8_t* codes = group + height * sizeof(GroupHeader) + token * kRunColumns;
        Bits total{};
        XL_UNROLL for (int v = 0; v < kVectors; ++v) {
            const Ints rounded = round_to_ints(values[v] * inverse);
            store(codes + v / kRunVectors * height * kRunColumns + v % kRunVectors * kLanes, rounded);
            total += (Bits)rounded;
        }
        // Half a step may be lost here, which is far less than the activations' rounding loses.
        const int32_t offset = static_cast<int32_t>(-sum_lanes(total) * kHighest) / 2;
        const float unit = 1 / (kLargestCode * std::sqrt(float{Runs * kRunColumns}));
        write(group + token * sizeof(GroupHeader), GroupHeader{largest * unit, offset});
    }

    const Matrix weight;
    const int64_t groups, group_blocks, input_bytes;
    int8_t* const inputs;
    const float* const out;
    const int64_t out_stride;
    alignas(kCacheLine) uint8_t table[sizeof(Bits)];
};

}  // namespace xl
