// Cuts a matrix product into register tiles and hands them to the pool.
#include "linear.h"

#include "pool.h"
#include "tile_float.h"
#include "tile_float8.h"
#include "tile_integer.h"

namespace xl {
namespace {

template <typename Kernel, int Tokens, int Vectors>
__attribute__((noinline)) void compute_tile(const LinearArgs& args, const Kernel& kernel, const uint8_t* panel,
                                            int64_t token, int64_t row, Prefetch prefetch) {
    Floats sums[Tokens][Vectors] = {};
    kernel.multiply(panel, row % kPanelRows, token, prefetch, sums);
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

template <typename Kernel>
void compute_panel(const LinearArgs& args, const Kernel& kernel, int64_t panel, Slab slab) {
    const int64_t panels_before = slab.matrix * ceil_div(args.weight.rows, kPanelRows) + panel;
    const uint8_t* weights = args.weight.data + panels_before * kernel.panel_bytes();
    const int64_t token = slab.begin, tokens = slab.end - slab.begin;
    const int64_t first_row = panel * kPanelRows;
    constexpr int kPanelVectors = kPanelRows / kLanes;
    constexpr int kOnePassTokens = 2 * Kernel::kMaxTokens / kPanelVectors;
    if (tokens <= kOnePassTokens) {
        const Prefetch ahead{weights + kPrefetchDistanceBytes, Kernel::kLinesPerStep};
        return with_constant<kOnePassTokens>(tokens, [&](auto count) {
            compute_tile<Kernel, count(), kPanelVectors>(args, kernel, weights, token, first_row, ahead);
        });
    }
    // Several passes read this panel from the cache; between them they fetch the next one, so
    // that the memory works while the multipliers do.
    constexpr int kTileRows = 2 * kLanes;
    const int64_t groups = ceil_div(tokens, Kernel::kMaxTokens);
    const int64_t passes = groups * (kPanelRows / kTileRows);
    int64_t lines_left = Kernel::kLinesPerStep;
    const int64_t lines_per_pass = ceil_div(lines_left, passes);
    const uint8_t* ahead = weights + kernel.panel_bytes();
    for (int64_t group = 0; group < groups; ++group) {
        const int64_t begin = tokens * group / groups, end = tokens * (group + 1) / groups;
        for (int64_t row = first_row; row < first_row + kPanelRows; row += kTileRows) {
            const Prefetch prefetch{ahead, std::min(lines_per_pass, lines_left)};
            with_constant<Kernel::kMaxTokens>(end - begin, [&](auto count) {
                compute_tile<Kernel, count(), 2>(args, kernel, weights, token + begin, row, prefetch);
            });
            lines_left -= prefetch.lines_per_step;
            ahead += prefetch.lines_per_step * kCacheLine * kernel.steps();
        }
    }
}

struct Product {
    template <typename Kernel>
    void compute(const Kernel& kernel) const {
        const int64_t tokens = *args.count, panels = ceil_div(args.weight.rows, kPanelRows);
        const int64_t count = slabs ? slab_count : ceil_div(tokens, kSlabTokens);
        pool.run(count * panels, [&](int64_t task, int) {
            const int64_t slab = task / panels;
            const int32_t begin = tokens * slab / count, end = tokens * (slab + 1) / count;
            compute_panel(args, kernel, task % panels, slabs ? slabs[slab] : Slab{begin, end, 0});
        });
    }

    template <typename Codes>
    void compute_integer() const {
        const IntegerKernel<Codes> kernel(args);
        pool.run(*args.count, [&](int64_t token, int) {
            kernel.quantize(token, args.x + token * args.weight.columns);
        });
        compute(kernel);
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
};

}  // namespace

void multiply(Pool& pool, const LinearArgs& args, const Slab* slabs, int64_t slab_count) {
    const Product product{pool, args, slabs, slab_count};
    const Matrix& weight = args.weight;
    switch (weight.encoding) {
        case Encoding::kInteger:
            if (weight.bits == 4) return product.compute_narrow_integer<4>();
            if (weight.bits == 5) return product.compute_narrow_integer<5>();
            return product.compute_integer<IntegerCodes<8, false>>();
        case Encoding::kTable:
            if (weight.bits == 3) return product.compute_integer<TableCodes<3>>();
            if (weight.bits == 4) return product.compute_integer<TableCodes<4>>();
            return product.compute_integer<TableCodes<6>>();
        case Encoding::kFloat8E4M3:
            return product.compute(Float8Kernel<4>{args.x, weight});
        case Encoding::kFloat8E5M2:
            return product.compute(Float8Kernel<5>{args.x, weight});
        default:
            with_float_type(weight.encoding, [&](auto element) {
                product.compute(FloatKernel<decltype(element)>{args.x, weight.columns});
            });
    }
}

XL_EXPORT int64_t xl_linear_scratch_bytes(int64_t tokens, int64_t columns) {
    return tokens * ceil_div(columns, kBlockColumns) * sizeof(ActivationBlock);
}

XL_EXPORT void xl_linear(Pool* pool, const LinearArgs* args) { multiply(*pool, *args); }

}  // namespace xl
