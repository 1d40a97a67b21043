// x @ weight.T, from prepared tokens. A work-item has one row of the matrix, and TOKENS tokens.
//
// The columns are cut into SEGMENTS, which are summed by themselves and then in order. A work-group is
// HEIGHT levels of ROWS. With SPLIT each level has one segment, so that few tokens fill the GPU. Otherwise
// each has its own tokens and all segments. So a token gets the same bits in any step, and with integer
// weights from any instruction.
#include "block_sums.h"
#include "rotation.h"

#define SEGMENTS 8
#define WANTED_DEPTH (BITS > 16 || TOKENS > 16 ? 1 : TOKENS <= 2 && INTEGERS && BITS != 6 && (DPAS || DP4A || !ROTATED) ? 4 : 2)
#define DEPTH (WANTED_DEPTH < SPAN ? SPAN : WANTED_DEPTH)  // blocks that are on their way
#define PAIRED (GATED && !UNPAIRED)
#define ACTIVATED (ROWS / (1 + PAIRED))  // columns that a work-group writes in a pass
#define PASSES (NEXT_GROUP ? NEXT_GROUP / ACTIVATED : 1)
#define PARKED (ROTATED && !SPLIT && TOKENS > 16 ? 16 : 0)  // totals in local memory, since a group's weights take their registers
#define OWNERS (SPLIT ? 1 : HEIGHT)  // levels that have tokens of their own
// The compiler cannot work out early what depends on this. It would do so with addresses, and then spill them.
#define LATE_ZERO ((ROTATED || PASSES > 1) && TOKENS > 16 ? *(volatile global const int *)count - tokens : 0)

INLINE void sum_segment(Row row, Tokens x, int segment, int blocks, local const Entry *table, float *sums) {
    const int length = ceil_div(blocks, 4 * SEGMENTS) * 4, end = min(blocks, (segment + 1) * length);
    UNROLLED for (int t = 0; t < TOKENS; t++) sums[t] = 0;
    const int first = segment * length, end_turn = SPLIT ? end / DEPTH : 0;
    if (first / DEPTH < end_turn) {
        // Blocks are loaded a turn ahead. Within a turn, the compiler would wait for one load after another.
        // A prompt has no registers to spare for that, and finds its weights in the cache.
        Block ahead[DEPTH];
        INNERMOST for (int i = 0; i < DEPTH; i++) ahead[i] = load_block(row, (size_t)(first / DEPTH) * DEPTH + i);
        ROLLED for (int turn = first / DEPTH; turn < end_turn; turn++) {
            add_blocks(ahead, DEPTH, x, (size_t)turn * DEPTH, table, sums);
            INNERMOST for (int i = 0; i < DEPTH; i++) ahead[i] = load_block(row, (size_t)min(turn + 1, end_turn - 1) * DEPTH + i);
        }
    }
    ROLLED for (int span = max(first, end_turn * DEPTH) / SPAN; span < end / SPAN; span++) {
        Block own[SPAN];
        INNERMOST for (int i = 0; i < SPAN; i++) own[i] = load_block(row, (size_t)span * SPAN + i);
        add_blocks(own, SPAN, x, (size_t)span * SPAN, table, sums);
    }
}

INLINE float gated(int activation, float gate, float up) {
#ifdef LIMIT  // a clamped SwiGLU, which passes a NaN on
    gate = gate > LIMIT ? LIMIT : gate;
    return gate * sigmoid_of(ALPHA * gate) * ((up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up) + 1);
#else
    return activated_by(activation, gate) * up;
#endif
}

// With GATED, the matrix is `rows` gates and then as many ups. A work-group has as many of each, and also writes
// activation(gate) * up, which it prepares for the next product.
// With UNPAIRED too, each row is its own up.
// It makes a whole group of a rotated format, in several PASSES if it has too few ROWS.
// With `tile_experts`, each work-group's tokens have their own matrix, of `expert_rows`, and their own column scales.
kernel void product(global const int *count, global const uchar *x_blocks, global const float *x_scales,
                    global const float *x_sums, global const uint *words, global const Headers *headers,
                    int rows, int columns, global const float *bias, global out_t *out, int out_stride,
                    int accumulate, global const int *tile_experts, int expert_rows,
                    global const float *input_weights, int activation,
                    global activated_t *activated, int activated_stride, global uchar *next_blocks,
                    global float *next_scales, global float *next_sums, int next_tile,
                    global const float *next_column_scales, float next_zero) {
    local Entry table[TABLE_SIZE];
    local float staged[PARKED ? 2 * HEIGHT : SPLIT || GATED ? HEIGHT : 1][STEP][ROWS] __attribute__((aligned(64)));
    const int tokens = *count, group_first = get_group_id(0) * (OWNERS * TOKENS);
    // Without sub-groups an idle work-group passes every barrier: PoCL miscompiles those after a return.
    if (LANES && group_first >= tokens) return;
    const bool is_idle = !LANES && group_first >= tokens;
    fill_table(table);

    const int item = get_local_id(0);
#if LANES
    const int level = get_sub_group_id() / (ROWS / LANES);  // which the compiler knows to be uniform
#else
    const int level = item / ROWS;
#endif
#define EXPERT (tile_experts && !is_idle ? tile_experts[get_group_id(0)] : 0)
    const int blocks = is_idle ? 0 : ceil_div(columns, SPAN * BLOCK) * SPAN, first = group_first + (SPLIT ? 0 : level * TOKENS);
    const size_t before = (size_t)first * blocks;
    const Tokens x = {
        x_blocks + before * BLOCK * (INTEGERS ? 1 : sizeof(OPERAND)), x_scales + before / SPAN * (1 + ROTATED), x_sums + before, blocks * STEP,
    };

#if PASSES > 1
    ROLLED for (int pass = 0; pass < PASSES; pass++) {
#else
    {  // even a loop of one turn would make some tiles spill
        const int pass = 0;
#endif
        const int strip = get_group_id(1) * PASSES + pass, place = (item + (PASSES > 1 ? LATE_ZERO : 0)) % ROWS;
        const int wanted = strip * ACTIVATED + place % ACTIVATED;
        // Lanes past the last row work on, since the matrix unit needs them all.
        const int own = min(wanted, rows - 1) + (PAIRED && place >= ACTIVATED ? rows : 0);
        const Row row = row_of(words, headers, own + EXPERT * expert_rows, columns);

        float totals[TOKENS];
#if SPLIT
        sum_segment(row, x, level, blocks, table, totals);
#else
        UNROLLED for (int t = 0; t < TOKENS; t++) totals[t] = 0;
        local float *parked = (local float *)staged + item * PARKED;
        UNROLLED for (int t = 0; t < PARKED; t++) parked[t] = 0;
        ROLLED for (int segment = 0; segment < SEGMENTS && first < tokens; segment++) {
            float sums[TOKENS];
            sum_segment(row, x, segment, blocks, table, sums);
            UNROLLED for (int t = 0; t < PARKED; t++) parked[t] += sums[t];
            UNROLLED for (int t = PARKED; t < TOKENS; t++) totals[t] += sums[t];
        }
        UNROLLED for (int t = 0; t < PARKED; t++) totals[t] = parked[t];
        if (PARKED) barrier(CLK_LOCAL_MEM_FENCE);
#endif

        const int zero = LATE_ZERO;
        const float added = bias ? bias[own + EXPERT * expert_rows] : 0;
        UNROLLED for (int step = 0; step < TOKENS / STEP; step++) {
#if SPLIT
            UNROLLED for (int t = 0; t < STEP; t++) staged[level][t][place] = totals[step * STEP + t];
            barrier(CLK_LOCAL_MEM_FENCE);
            if (level < STEP) {
                const int t = level;
                float total = 0;
                // Intel's CPU runtime would reorder a loop's sum.
                INNERMOST for (int segment = 0; segment < SEGMENTS; segment++) total += staged[segment][t][place];
#else
            UNROLLED for (int t = 0; t < STEP; t++) {
                float total = totals[step * STEP + t];
#endif
                const int token = first + zero + step * STEP + t;
                if (WEIGHS && token < tokens) total *= input_weights[token];
                total = total * UNIT + added;
                if (out && token < tokens && wanted < rows) {
                    global out_t *result = out + (size_t)token * out_stride + own;
                    *result = TO(out_t, accumulate ? as_number(*result) + total : total);
                }
                if (GATED) staged[SPLIT ? 0 : level][t][place] = ROUNDED(out_t, total);
            }
#if GATED
            barrier(CLK_LOCAL_MEM_FENCE);
            ROLLED for (int i = item + zero; i < OWNERS * STEP * ACTIVATED; i += ITEMS) {
                const int owner = i / (STEP * ACTIVATED), t = i / ACTIVATED % STEP;
                const int column = strip * ACTIVATED + i % ACTIVATED;
                const int token = group_first + owner * TOKENS + step * STEP + t;
                local const float *pair = staged[owner][t] + i % ACTIVATED;
                if (token < tokens && column < rows)
                    activated[(size_t)token * activated_stride + column] = TO(activated_t, gated(activation, pair[0], pair[PAIRED * ACTIVATED]));
            }
#endif
            if (GATED || (SPLIT && TOKENS > STEP)) barrier(CLK_LOCAL_MEM_FENCE | (GATED ? CLK_GLOBAL_MEM_FENCE : 0));
        }
    }
#if NEXT_GROUP
    local Exchange exchange;
    const Prepared next = {next_blocks, next_scales, next_sums, next_tile};
    next_column_scales += (size_t)EXPERT * rows;
    ROLLED for (int done = 0; done < OWNERS * TOKENS; done += TEAMS) {
        const int own = done + OWN_TEAM, token = group_first + own;
        const bool is_wanted = own < OWNERS * TOKENS && token < tokens;
        float8 eight = 0;
        if (is_wanted) eight = scaled_eight(activated + (size_t)token * activated_stride, next_column_scales, rows, get_group_id(1));
        prepare_group(is_wanted, eight, rows, get_group_id(1), token, next_zero, next, &exchange);
    }
#elif GATED
    const int token = group_first + item;
    if (next_blocks && item < OWNERS * TOKENS && token < tokens) {
        const Prepared next = {next_blocks, next_scales, next_sums, next_tile};
        UNROLLED for (int i = 0; i < ACTIVATED / BLOCK; i++) {
            const int block = get_group_id(1) * (ACTIVATED / BLOCK) + i;
            if (block * BLOCK < rows) prepare_block(activated + (size_t)token * activated_stride, rows, block, token, next);
        }
    }
#endif
}
