// All that only a GPU can run: the matrix unit's instruction, DPAS.
//
// A sub-group of LANES computes sum + a * b. Each lane has one column of b and of the sum. A row of a is
// 32 bytes, dealt to the lanes in order, and there are 1 or 8 rows. With EMULATED, the same functions follow
// cl_intel_subgroup_matrix_multiply_accumulate (revision 1.1.0) in ordinary sub-group operations.
#include "elements.h"

#if LANES == 8
typedef int share;
typedef int8 shares;
INLINE share load_share(global const void *row) { return intel_sub_group_block_read(row); }
INLINE int4 load_four_shares(global const void *rows) { return as_int4(intel_sub_group_block_read4(rows)); }
INLINE shares load_shares(global const void *rows) { return as_int8(intel_sub_group_block_read8(rows)); }
#else
typedef short share;
typedef short8 shares;
INLINE share load_share(global const void *row) { return intel_sub_group_block_read_us(row); }
INLINE short4 load_four_shares(global const void *rows) { return as_short4(intel_sub_group_block_read_us4(rows)); }
INLINE shares load_shares(global const void *rows) { return as_short8(intel_sub_group_block_read_us8(rows)); }
#endif

#if EMULATED

INLINE int8 whole_row(share own) {
    int8 row;
    INNERMOST for (int i = 0; i < 8; i++) {
        if (LANES == 8) row[i] = sub_group_broadcast((int)own, i);
        else row[i] = upsample((short)sub_group_broadcast((int)own, 2 * i + 1), (ushort)sub_group_broadcast((int)own, 2 * i));
    }
    return row;
}

OVERLOAD int dpas_bytes(share a, int8 b, int sum) {
    const int8 row = whole_row(a);
    INNERMOST for (int k = 0; k < 32; k++) sum += (char)(row[k / 4] >> k % 4 * 8) * (char)(b[k / 4] >> k % 4 * 8);
    return sum;
}

OVERLOAD float dpas_floats(share a, int8 b, float sum) {
    const ushort16 row = as_ushort16(whole_row(a)), column = as_ushort16(b);
    ROLLED for (int k = 0; k < 16; k++) sum += as_number((OPERAND){row[k]}) * as_number((OPERAND){column[k]});
    return sum;
}

OVERLOAD int8 dpas_bytes(shares a, int8 b, int8 sums) {
    ROLLED for (int m = 0; m < 8; m++) sums[m] = dpas_bytes(a[m], b, sums[m]);
    return sums;
}

OVERLOAD float8 dpas_floats(shares a, int8 b, float8 sums) {
    ROLLED for (int m = 0; m < 8; m++) sums[m] = dpas_floats(a[m], b, sums[m]);
    return sums;
}

#else

#define dpas_bytes intel_sub_group_i8_i8_matrix_mad_k32
#define dpas_floats JOINED_MAD(OPERAND)
#define JOINED_MAD(type) JOINED(dpas_, type)
#define dpas_t_float16 intel_sub_group_f16_f16_matrix_mad_k16
#define dpas_t_bfloat16 intel_sub_group_bf16_bf16_matrix_mad_k16

#endif
