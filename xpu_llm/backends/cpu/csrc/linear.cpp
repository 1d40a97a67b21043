// Chooses the kernel of a matrix product.
#include "product.h"
#include "tiles/float.h"
#include "tiles/float8.h"

namespace xl {

void multiply(Pool& pool, const LinearArgs& args, const Slab* slabs, int64_t slab_count) {
    const Product product{pool, args, slabs, slab_count};
    const Matrix& weight = args.weight;
    if (has_super_blocks(weight.encoding)) return multiply_super_blocks(product);
    switch (weight.encoding) {
        case Encoding::kInteger:
            if (weight.bits == 4) return product.compute_narrow_integer<4>();
            if (weight.bits == 5) return product.compute_narrow_integer<5>();
            return product.compute_integer<IntegerCodes<8, false>>();
        case Encoding::kTable:
            if (weight.bits == 3) return product.compute_integer<TableCodes<3>>();
            if (weight.bits == 4) return product.compute_integer<TableCodes<4>>();
            return product.compute_integer<TableCodes<6>>();
        case Encoding::kRotated:
            return multiply_rotated(product);
        case Encoding::kMxfp4:
            return product.compute_integer<Mxfp4Codes>();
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
    return tokens * round_up(columns, kRunColumns) / kBlockColumns * sizeof(ActivationBlock<2>);
}

XL_EXPORT void xl_linear(Pool* pool, const LinearArgs* args) { multiply(*pool, *args); }

}  // namespace xl
