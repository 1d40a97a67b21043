#include "weights.h"

// A work-item has one column of a head's result, for TOKENS tokens. The widths are one head's.
kernel void multiply_heads(global const int *count, global const x_t *x, int x_stride, int x_width,
                           global const uint *words, int rows, int head_rows, int columns, global out_t *out,
                           int out_stride, int out_width) {
    const int first = get_group_id(0) * TOKENS, last = *count - 1, head = get_group_id(1);
    const int own = get_group_id(2) * ITEMS + get_local_id(0);
    if (own >= out_width) return;
#define INPUT(t, column) as_number(x[(size_t)min(first + (t), last) * x_stride + head * x_width + (column)])
    const Row row = row_of(words, 0, head * head_rows + own, columns);
    float sums[TOKENS];
    UNROLLED for (int t = 0; t < TOKENS; t++) sums[t] = own < rows ? 0 : INPUT(t, columns + own - rows);
    ROLLED for (int block = 0; own < rows && block * BLOCK < columns; block++) {
        const Block weights = load_block(row, block);
        UNROLLED for (int t = 0; t < TOKENS; t++) {
            UNROLLED for (int i = 0; i < BLOCK; i++) {
                if (!IN_BLOCKS && block * BLOCK + i >= columns) break;
                sums[t] = fma(INPUT(t, block * BLOCK + i), level_of(weights, i, 0), sums[t]);
            }
        }
    }
    UNROLLED for (int t = 0; t < TOKENS; t++)
        if (first + t <= last) out[(size_t)(first + t) * out_stride + head * out_width + own] = TO(out_t, sums[t]);
}
