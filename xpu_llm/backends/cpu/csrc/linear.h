// Products in which each token takes one of several matrices.
#pragma once

#include "abi.h"

namespace xl {

// A run of tokens that meets one matrix.
struct Slab {
    int32_t begin;
    int32_t end;
    int32_t matrix;
};

// So many tokens' activations stay in the L2 cache while all panels pass over them.
constexpr int64_t kSlabTokens = 64;

// The matrices follow each other from `args.weight` on, each in whole panels. Without `slabs` there is one.
void multiply(Pool& pool, const LinearArgs& args, const Slab* slabs = nullptr, int64_t slab_count = 0);

constexpr bool has_super_blocks(Encoding encoding) { return encoding >= Encoding::kQ2_K; }

void unpack_super_block_row(const Matrix& table, int64_t row, float* out);

XL_EXPORT int64_t xl_linear_scratch_bytes(int64_t tokens, int64_t columns);

}  // namespace xl
