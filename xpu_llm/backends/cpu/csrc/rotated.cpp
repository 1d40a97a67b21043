// The products of the rotated formats, in a file of their own so that the build can share out its work.
#include "product.h"

namespace xl {

void multiply_rotated(const Product& product) {
    with_constant<4>(product.args.weight.bits - 2, [&](auto bits) {
        product.compute_rounded(RotatedKernelFor<bits() + 2>(product.args));
    });
}

}  // namespace xl
