// Cuts a matrix product into register tiles and hands them to the pool.
#include "pool.h"
#include "tile_float.h"
#include "tile_float8.h"
#include "tile_integer.h"

namespace xl {
namespace {

// So many tokens' activations stay in the L2 cache while all panels pass over them.
constexpr int64_t kSlabTokens = 64;

template <typename Kernel, int Tokens, int Vectors>
__attribute__((noinline)) void compute_tile(const LinearArgs& args, const Kernel& kernel, int64_t token,
                                            int64_t row, Prefetch prefetch) {
    Floats sums[Tokens][Vectors] = {};
    const uint8_t* panel = args.weight.data + row / kPanelRows * kernel.panel_bytes();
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
void compute_panel(const LinearArgs& args, const Kernel& kernel, int64_t panel, int64_t token, int64_t tokens) {
    const uint8_t* weights = args.weight.data + panel * kernel.panel_bytes();
    const int64_t first_row = panel * kPanelRows;
    constexpr int kPanelVectors = kPanelRows / kLanes;
    constexpr int kOnePassTokens = 2 * Kernel::kMaxTokens / kPanelVectors;
    if (tokens <= kOnePassTokens) {
        const Prefetch ahead{weights + kPrefetchDistanceBytes, Kernel::kLinesPerStep};
        return with_constant<kOnePassTokens>(tokens, [&](auto count) {
            compute_tile<Kernel, count(), kPanelVectors>(args, kernel, token, first_row, ahead);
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
                compute_tile<Kernel, count(), 2>(args, kernel, token + begin, row, prefetch);
            });
            lines_left -= prefetch.lines_per_step;
            ahead += prefetch.lines_per_step * kCacheLine * kernel.steps();
        }
    }
}

template <typename Kernel>
void compute(Pool& pool, const LinearArgs& args, const Kernel& kernel) {
    const int64_t tokens = *args.count;
    const int64_t panels = ceil_div(args.weight.rows, kPanelRows), slabs = ceil_div(tokens, kSlabTokens);
    pool.run(slabs * panels, [&](int64_t task, int) {
        const int64_t slab = task / panels;
        const int64_t begin = tokens * slab / slabs, end = tokens * (slab + 1) / slabs;
        compute_panel(args, kernel, task % panels, begin, end - begin);
    });
}

template <typename Codes>
void compute_integer(Pool& pool, const LinearArgs& args) {
    const IntegerKernel<Codes> kernel(args);
    pool.run(*args.count, [&](int64_t token, int) {
        kernel.quantize(token, args.x + token * args.weight.columns);
    });
    compute(pool, args, kernel);
}

template <int CodeBits>
void compute_narrow_integer(Pool& pool, const LinearArgs& args) {
    if (args.weight.has_minimum) return compute_integer<IntegerCodes<CodeBits, true>>(pool, args);
    compute_integer<IntegerCodes<CodeBits, false>>(pool, args);
}

}  // namespace

XL_EXPORT int64_t xl_linear_scratch_bytes(int64_t tokens, int64_t columns) {
    return tokens * ceil_div(columns, kBlockColumns) * sizeof(ActivationBlock);
}

XL_EXPORT void xl_linear(Pool* pool, const LinearArgs* args) {
    const Matrix& weight = args->weight;
    switch (weight.encoding) {
        case Encoding::kInteger:
            if (weight.bits == 4) return compute_narrow_integer<4>(*pool, *args);
            if (weight.bits == 5) return compute_narrow_integer<5>(*pool, *args);
            return compute_integer<IntegerCodes<8, false>>(*pool, *args);
        case Encoding::kTable:
            if (weight.bits == 3) return compute_integer<TableCodes<3>>(*pool, *args);
            if (weight.bits == 4) return compute_integer<TableCodes<4>>(*pool, *args);
            return compute_integer<TableCodes<6>>(*pool, *args);
        case Encoding::kFloat8E4M3:
            return compute(*pool, *args, Float8Kernel<4>{args->x, weight});
        case Encoding::kFloat8E5M2:
            return compute(*pool, *args, Float8Kernel<5>{args->x, weight});
        default:
            with_float_type(weight.encoding, [&](auto element) {
                compute(*pool, *args, FloatKernel<decltype(element)>{args->x, weight.columns});
            });
    }
}

}  // namespace xl
