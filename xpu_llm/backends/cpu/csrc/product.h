// Cuts a matrix product into register tiles and hands them to the pool.
#pragma once

#include "linear.h"
#include "pool.h"
#include "tiles/integer.h"
#include "tiles/rotated.h"
#include "tiles/strips.h"
#if defined(XL_ISA_AMX)
#include "tiles/amx.h"
#include "tiles/amx_rotated.h"
#endif

namespace xl {

constexpr int kLeastTasksPerThread = 8;  // so that little time is lost when one thread ends before another
constexpr int kMostStreamedTokens = 4;  // the sums of more would not fit in the registers twice

template <int Tokens, int Vectors>
XL_INLINE void finish(const LinearArgs& args, int64_t token, int64_t row, const Floats (&sums)[Tokens][Vectors]) {
    XL_UNROLL for (int v = 0; v < Vectors; ++v) {
        const int64_t first = row + v * kLanes, count = args.weight.rows - first;
        if (count <= 0) break;
        const Floats bias = args.bias ? load(args.bias + first, count) : Floats{};
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            float* out = args.out + (token + t) * args.out_stride + first;
            const Floats result = sums[t][v] + bias;
            store(out, args.accumulate ? load(out, count) + result : result, count);
        }
    }
}

// For so few tokens that the memory sets the pace: one pass through some panels side by side.
template <typename Kernel, int Tokens, int Streams>
__attribute__((noinline)) void sweep(const LinearArgs& args, const Kernel& kernel, const uint8_t* matrix,
                                     int64_t first_panel, int64_t stride, int64_t token) {
    typename Kernel::Reader readers[Streams];
    Prefetch prefetches[Streams];
    Floats sums[Streams][Tokens][kPanelVectors] = {};
    XL_UNROLL for (int s = 0; s < Streams; ++s) {
        const uint8_t* panel = matrix + (first_panel + s * stride) * kernel.panel_bytes();
        readers[s] = kernel.reader(panel);
        prefetches[s] = {panel + prefetch_distance_bytes(Streams), Kernel::kLinesPerStep};
    }
    for (int64_t step = 0, steps = kernel.steps(); step < steps; ++step) {
        XL_UNROLL for (int s = 0; s < Streams; ++s) {
            readers[s].advance(prefetches[s]);
            kernel.add(readers[s], step, 0, token, sums[s]);
        }
    }
    XL_UNROLL for (int s = 0; s < Streams; ++s) finish(args, token, (first_panel + s * stride) * kPanelRows, sums[s]);
}

template <typename Kernel, int Tokens>
__attribute__((noinline)) void compute_tile(const LinearArgs& args, const Kernel& kernel, const uint8_t* panel,
                                            int64_t token, int64_t row, Prefetch prefetch) {
    Floats sums[Tokens][2] = {};
    auto reader = kernel.reader(panel);
    for (int64_t step = 0, steps = kernel.steps(); step < steps; ++step) {
        reader.advance(prefetch);
        kernel.add(reader, step, row % kPanelRows, token, sums);
    }
    finish(args, token, row, sums);
}

// Several passes read this panel from the cache; between them they fetch the next one, so that the
// memory works while the multipliers do.
template <typename Kernel>
void compute_panel(const LinearArgs& args, const Kernel& kernel, const uint8_t* matrix, int64_t panel, Slab slab) {
    constexpr int kTileRows = 2 * kLanes;
    const uint8_t* weights = matrix + panel * kernel.panel_bytes();
    const int64_t tokens = slab.end - slab.begin, groups = ceil_div(tokens, Kernel::kMaxTokens);
    int64_t lines_left = Kernel::kLinesPerStep;
    const int64_t lines_per_pass = ceil_div(lines_left, groups * (kPanelRows / kTileRows));
    const uint8_t* ahead = weights + kernel.panel_bytes();
    for (int64_t group = 0; group < groups; ++group) {
        const int64_t begin = tokens * group / groups, end = tokens * (group + 1) / groups;
        for (int64_t row = panel * kPanelRows; row < (panel + 1) * kPanelRows; row += kTileRows) {
            const Prefetch prefetch{ahead, std::min(lines_per_pass, lines_left)};
            with_constant<Kernel::kMaxTokens>(end - begin, [&](auto count) {
                compute_tile<Kernel, count()>(args, kernel, weights, slab.begin + begin, row, prefetch);
            });
            lines_left -= prefetch.lines_per_step;
            ahead += prefetch.lines_per_step * kCacheLine * kernel.steps();
        }
    }
}

template <typename Kernel>
void compute_rotated(const LinearArgs& args, const Kernel& kernel, const uint8_t* matrix, int64_t panel, Slab slab) {
    const int64_t first = panel * kPanelRows;
    kernel.multiply(matrix + panel * kernel.panel_bytes(), first, slab, [&](int64_t token, int64_t row, const auto& sums) {
        finish(args, token, first + row, sums);
    });
}

template <typename Codes>
void compute_panel(const LinearArgs& args, const StripKernel<Codes>& kernel, const uint8_t* matrix, int64_t panel,
                   Slab slab) {
    kernel.multiply(matrix + panel * kernel.panel_bytes(), slab, [&](int64_t token, int64_t row, const auto& sums) {
        finish(args, token, panel * kPanelRows + row, sums);
    });
}

template <int CodeBits>
void compute_panel(const LinearArgs& args, const RotatedKernel<CodeBits>& kernel, const uint8_t* matrix, int64_t panel,
                   Slab slab) {
    compute_rotated(args, kernel, matrix, panel, slab);
}

#if defined(XL_ISA_AMX)
template <typename Codes, typename Base>
using KernelFor = std::conditional_t<Codes::Block::kDigits == 1 && Codes::Block::kParts == 1, AmxKernel<Codes, Base>, Base>;

template <typename Codes, typename Base>
void compute_panel(const LinearArgs& args, const AmxKernel<Codes, Base>& kernel, const uint8_t* matrix, int64_t panel,
                   Slab slab) {
    static_assert(kAmxLeastTokens > Base::kSweptTokens, "a sweep cannot read the tiles' layout");
    const Base& on_vectors = kernel;
    if (!kernel.takes(slab)) return compute_panel(args, on_vectors, matrix, panel, slab);
    kernel.multiply(matrix + panel * kernel.panel_bytes(), slab,
                    [&](int64_t token, const auto& sums) { finish(args, token, panel * kPanelRows, sums); });
}

template <int CodeBits>
using RotatedKernelFor = AmxRotatedKernel<CodeBits>;

template <int CodeBits>
void compute_panel(const LinearArgs& args, const AmxRotatedKernel<CodeBits>& kernel, const uint8_t* matrix, int64_t panel,
                   Slab slab) {
    compute_rotated(args, kernel, matrix, panel, slab);
}
#else
template <typename Codes, typename Base>
using KernelFor = Base;
template <int CodeBits>
using RotatedKernelFor = RotatedKernel<CodeBits>;
#endif

struct Product {
    int64_t count_slabs() const { return slabs ? slab_count : ceil_div(*args.count, slab_tokens); }

    Slab slab_at(int64_t index) const {
        if (slabs) return slabs[index];
        const int64_t tokens = *args.count, count = count_slabs();
        return {static_cast<int32_t>(tokens * index / count), static_cast<int32_t>(tokens * (index + 1) / count), 0};
    }

    Slab slab_of(int64_t token) const {
        if (!slabs) return slab_at(ceil_div((token + 1) * count_slabs(), *args.count) - 1);
        return *std::partition_point(slabs, slabs + slab_count, [&](Slab slab) { return slab.end <= token; });
    }

    template <typename Kernel>
    void compute(const Kernel& kernel) const {
        const int64_t tokens = *args.count, panels = ceil_div(args.weight.rows, kPanelRows);
        const int64_t count = count_slabs();
        constexpr int kStreams = Kernel::kUnpacksCheaply ? kMostStreams : 1;
        constexpr int kSweptTokens = Kernel::kSweptTokens;
        const bool has_streams =
            tokens <= count * kSweptTokens && count * panels >= kStreams * kLeastTasksPerThread * pool.size();
        // With the panels of a task far apart, the next task carries on each of its streams.
        const int64_t stride = has_streams ? ceil_div(panels, kStreams) : panels;
        pool.run(count * stride, [&](int64_t task, int) {
            const Slab slab = slab_at(task / stride);
            const int64_t first = task % stride;
            const uint8_t* matrix = args.weight.data + slab.matrix * panels * kernel.panel_bytes();
            if (slab.end - slab.begin > kSweptTokens) {
                for (int64_t panel = first; panel < panels; panel += stride) compute_panel(args, kernel, matrix, panel, slab);
                return;
            }
            with_constant<kSweptTokens>(slab.end - slab.begin, [&](auto few) {
                if constexpr (few() <= kMostStreamedTokens) {
                    if (first + (kStreams - 1) * stride < panels) {
                        return sweep<Kernel, few(), kStreams>(args, kernel, matrix, first, stride, slab.begin);
                    }
                }
                for (int64_t panel = first; panel < panels; panel += stride) {
                    sweep<Kernel, few(), 1>(args, kernel, matrix, panel, 0, slab.begin);
                }
            });
        });
    }

    template <typename Kernel>
    void compute_rounded(const Kernel& kernel) const {
        const Product cut{pool, args, slabs, slab_count, kernel.kMostSlabTokens};
        pool.run(*args.count, [&](int64_t token, int) {
            kernel.quantize(cut.slab_of(token), token, args.x + token * args.weight.columns);
        });
        cut.compute(kernel);
    }

    template <typename Codes, typename Base = IntegerKernel<Codes>>
    void compute_integer() const {
        compute_rounded(KernelFor<Codes, Base>(args));
    }

    template <int CodeBits>
    void compute_narrow_integer() const {
        if (args.weight.has_minimum) return compute_integer<IntegerCodes<CodeBits, true>>();
        compute_integer<IntegerCodes<CodeBits, false>>();
    }

    Pool& pool;
    const LinearArgs& args;
    const Slab* slabs;
    int64_t slab_count;
    int64_t slab_tokens = kSlabTokens;
};

void multiply_rotated(const Product& product);
void multiply_super_blocks(const Product& product);

}  // namespace xl
