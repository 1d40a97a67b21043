// LoRA's two thin products. A work-group has TOKENS tokens, and reads each of their adapters once.
// Every sum has the same order for any TOKENS.
#include "elements.h"

#define EACH_TOKEN UNROLLED for (int t = 0; t < TOKENS; t++)
#define EACH_RANK UNROLLED for (int r = 0; r < RANKS; r++)
#define TOKEN(t) min(first + (t), last)

// The highest adapter below `above` that one of the tokens has, or a negative number.
INLINE int next_adapter(global const int *adapters, int first, int last, int above) {
    int next = -1;
    EACH_TOKEN next = max(next, adapters[TOKEN(t)] < above ? adapters[TOKEN(t)] : -1);
    return next;
}

#define EACH_ADAPTER                                                           \
    for (int adapter = next_adapter(adapters, first, last, INT_MAX); adapter >= 0; \
         adapter = next_adapter(adapters, first, last, adapter))

// A work-group has RANKS rows of `down`, and its work-items share their columns.
kernel void project_down(global const int *count, global const int *adapters, global const x_t *x, int x_stride,
                         global const int *ranks, global const down_t *down, int most_rank, int columns,
                         global float *low) {
    local float shares[TOKENS * RANKS][ITEMS + 4];  // padded, so that rows start in different banks
    const int first = get_group_id(0) * TOKENS, last = *count - 1, first_rank = get_group_id(1) * RANKS;
    const int item = get_local_id(0);
    EACH_ADAPTER {
        const int last_rank = ranks[adapter] - 1;
        float sums[TOKENS][RANKS];
        EACH_TOKEN EACH_RANK sums[t][r] = 0;
        for (int column = item; first_rank <= last_rank && column < columns; column += ITEMS) {
            float weights[RANKS];
            EACH_RANK weights[r] = as_number(down[((size_t)adapter * most_rank + min(first_rank + r, last_rank)) * columns + column]);
            EACH_TOKEN {
                const float input = as_number(x[(size_t)TOKEN(t) * x_stride + column]);
                EACH_RANK sums[t][r] = fma(weights[r], input, sums[t][r]);
            }
        }
        EACH_TOKEN EACH_RANK if (adapters[TOKEN(t)] == adapter) shares[t * RANKS + r][item] = sums[t][r];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const int token = first + item / RANKS, rank = first_rank + item % RANKS;
    if (item >= TOKENS * RANKS || token > last || adapters[token] < 0 || rank >= ranks[adapters[token]]) return;
    float4 total = 0;
    OVERLAPPED for (int i = 0; i < ITEMS / 4; i++) total += vload4(i, shares[item]);
    low[(size_t)token * most_rank + rank] = (total.x + total.y) + (total.z + total.w);
}

// A work-item has one column of the result.
kernel void project_up(global const int *count, global const int *adapters, global const float *low,
                       global const int *ranks, global const up_t *up, int most_rank, int columns, global out_t *out,
                       int out_stride) {
    const int first = get_group_id(0) * TOKENS, last = *count - 1, column = get_group_id(1) * ITEMS + get_local_id(0);
    if (column >= columns) return;
    EACH_ADAPTER {
        const int rank = ranks[adapter];
        float sums[TOKENS];
        EACH_TOKEN sums[t] = 0;
        OVERLAPPED for (int r = 0; r < rank; r++) {
            const float weight = as_number(up[((size_t)adapter * most_rank + r) * columns + column]);
            EACH_TOKEN sums[t] = fma(weight, low[(size_t)TOKEN(t) * most_rank + r], sums[t]);
        }
        EACH_TOKEN if (rank > 0 && first + t <= last && adapters[TOKEN(t)] == adapter) {
            global out_t *own = out + (size_t)(first + t) * out_stride + column;
            *own = TO(out_t, as_number(*own) + sums[t]);
        }
    }
}
