// x @ weight.T, from prepared tokens. A work-item has one row of the matrix, and TOKENS tokens.
//
// The columns are cut into SEGMENTS, which are summed by themselves and then in order. A work-group is
// HEIGHT levels of ROWS. With SPLIT each level has one segment, so that few tokens fill the GPU. Otherwise
// each has its own tokens and all segments. So a token gets the same bits in any step, and with integer
// weights from any instruction.
#include "prepared.h"
#include "weights.h"
#if DPAS
#include "matrix_unit.h"
#endif

#define SEGMENTS 8
#define STEP (TOKENS < 8 ? 1 : 8)  // tokens that are multiplied at once: the tile of the prepared ones
#define DEPTH (BITS > 16 || TOKENS > 16 ? 1 : TOKENS <= 2 && INTEGERS && BITS != 6 ? 4 : 2)  // blocks that are on their way
#define PAIRED (GATED && !UNPAIRED)
#define ACTIVATED (PAIRED ? BLOCK : ROWS)  // columns that a work-group writes
#define OWNERS (SPLIT ? 1 : HEIGHT)  // levels that have tokens of their own

typedef struct {
    global const uchar *blocks;
    global const float *scales;
    global const float *sums;
    int stride;  // from one STEP of tokens to the next, in blocks
} Tokens;

#if INTEGERS

INLINE int dot_bytes(int8 x, int8 weights) {
    int sum = 0;
    INNERMOST for (int quad = 0; quad < 8; quad++) {
#if DP4A
        sum += dot_4x8packed_ss_int(as_uint(x[quad]), as_uint(weights[quad]));
#else
        INNERMOST for (int up = 0; up < 32; up += 8) sum += (x[quad] << up >> 24) * (weights[quad] << up >> 24);
#endif
    }
    return sum;
}

// `minimum` is that of all the block's columns.
INLINE void add_bytes(int8 weights, float scale, float minimum, Tokens x, size_t block, float *sums) {
    UNROLLED for (int step = 0; step < TOKENS / STEP; step++) {
        const size_t first = (size_t)step * x.stride + block * STEP;
        global const int8 *codes = (global const int8 *)x.blocks + first;
#if DPAS && STEP == 8
        const int8 dots = dpas_bytes(load_shares(codes), weights, (int8)0);
#endif
        UNROLLED for (int t = 0; t < STEP; t++) {
#if DPAS && STEP == 8
            const int dot = dots[t];
#elif DPAS
            const int dot = dpas_bytes(load_share(codes), weights, 0);
#else
            const int dot = dot_bytes(codes[t], weights);
#endif
            float *sum = sums + step * STEP + t;
            *sum = fma((float)dot, scale * x.scales[first + t], *sum);
            if (MINIMUMS && PARTS == 1) *sum = fma(minimum, x.sums[first + t], *sum);
        }
    }
}

INLINE void add_block(Block own, Tokens x, size_t block, local const Entry *table, float *sums) {
    const int8 weights = signed_bytes(own, table);
#if PARTS == 1
    const float scale = scale_of(own, 0), minimum = minimum_of(own, 0);
    add_bytes(weights, scale, IN_TOP_BITS ? fma(scale, 1 << (BITS - 1), minimum) * (1 / UNIT) : minimum, x, block, sums);
#elif MINIMUMS  // Q2_K's codes times their scales fit in bytes, and its minimums are a second row of weights
    const int8 scales = (int8)((int4)multiple_of(own, 0), (int4)multiple_of(own, 1));
    const int8 minimums = (int8)((int4)multiple_of(own, 2), (int4)multiple_of(own, 3)) * 0x01010101;
    add_bytes(weights * scales, as_number(own.scale), 0, x, block, sums);
    add_bytes(minimums, -as_number(own.minimum), 0, x, block, sums);
#else
    add_bytes((int8)(weights.lo, (int4)0), scale_of(own, 0), 0, x, block, sums);
    add_bytes((int8)((int4)0, weights.hi), scale_of(own, 1), 0, x, block, sums);
#endif
}

#else

typedef ALIGNED_RUN(OPERAND) Run;

INLINE void add_block(Block own, Tokens x, size_t block, local const Entry *table, float *sums) {
    // A block of a grouped format is summed by itself, to be scaled.
    float block_sums[FLOATS ? 1 : TOKENS], *dots = FLOATS ? sums : block_sums;
    UNROLLED for (int t = 0; !FLOATS && t < TOKENS; t++) dots[t] = 0;
    UNROLLED for (int run = 0; run < 2; run++) {
#if DPAS && FLOATS  // they have the operands' type
        const int8 weights = as_int8(vload8(run, own.words));
#elif DPAS
        ushort16 levels;
        UNROLLED for (int i = 0; i < 16; i++) levels[i] = TO(OPERAND, level_of(own, 16 * run + i, table)).bits;
        const int8 weights = as_int8(levels);
#else
        float weights[16];
        UNROLLED for (int i = 0; i < 16; i++) weights[i] = level_of(own, 16 * run + i, table);
#endif
        UNROLLED for (int step = 0; step < TOKENS / STEP; step++) {
            global const Run *runs = (global const Run *)x.blocks + 2 * ((size_t)step * x.stride + block * STEP) + run * STEP;
#if DPAS && STEP == 8
            vstore8(dpas_floats(load_shares(runs), weights, vload8(step, dots)), step, dots);
#elif DPAS
            dots[step] = dpas_floats(load_share(runs), weights, dots[step]);
#else
            UNROLLED for (int t = 0; t < STEP; t++) {
                const Run inputs = runs[t];
                float dot = dots[step * STEP + t];
                INNERMOST for (int i = 0; i < 16; i++) dot = fma(as_number(inputs.at[i]), weights[i], dot);
                dots[step * STEP + t] = dot;
            }
#endif
        }
    }
    UNROLLED for (int t = 0; !FLOATS && t < TOKENS; t++) sums[t] = fma(dots[t], as_number(own.scale), sums[t]);
}

#endif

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
            UNROLLED for (int i = 0; i < DEPTH; i++) add_block(ahead[i], x, (size_t)turn * DEPTH + i, table, sums);
            INNERMOST for (int i = 0; i < DEPTH; i++) ahead[i] = load_block(row, (size_t)(turn + 1 < end_turn ? turn + 1 : turn) * DEPTH + i);
        }
    }
    ROLLED for (int block = max(first, end_turn * DEPTH); block < end; block++)
        add_block(load_block(row, block), x, block, table, sums);
}

INLINE float gated(int activation, float gate, float up) {
#ifdef LIMIT  // a clamped SwiGLU, which passes a NaN on
    gate = gate > LIMIT ? LIMIT : gate;
    return gate * sigmoid_of(ALPHA * gate) * ((up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up) + 1);
#else
    return activate(activation, gate) * up;
#endif
}

// With GATED, the matrix is `rows` gates and then as many ups. A work-group has 32 of each, and also writes
// activation(gate) * up, which it prepares for the next product.
// With UNPAIRED too, each row is its own up, and a work-group has 64.
// With `tile_experts`, each work-group's tokens have their own matrix, of `expert_rows`.
kernel void product(global const int *count, global const uchar *x_blocks, global const float *x_scales,
                    global const float *x_sums, global const uint *words, global const Headers *headers,
                    int rows, int columns, global const float *bias, global out_t *out, int out_stride,
                    int accumulate, global const int *tile_experts, int expert_rows,
                    global const float *input_weights, int activation,
                    global activated_t *activated, int activated_stride, global uchar *next_blocks,
                    global float *next_scales, global float *next_sums, int next_tile) {
    local Entry table[TABLE_SIZE];
    local float staged[SPLIT || GATED ? HEIGHT : 1][STEP][ROWS];
    const int tokens = *count, group_first = get_group_id(0) * (OWNERS * TOKENS);
    // Without sub-groups an idle work-group passes every barrier: PoCL miscompiles those after a return.
    if (LANES && group_first >= tokens) return;
    const bool is_idle = !LANES && group_first >= tokens;
    fill_table(table);

    const int item = get_local_id(0), place = item % ROWS;
#if LANES
    const int level = get_sub_group_id() / (ROWS / LANES);  // which the compiler knows to be uniform
#else
    const int level = item / ROWS;
#endif
    const int wanted = PAIRED ? get_group_id(1) * BLOCK + place % BLOCK : get_group_id(1) * ROWS + place;
    // Lanes past the last row work on, since the matrix unit needs them all.
    const int own = min(wanted, rows - 1) + (PAIRED && place >= BLOCK ? rows : 0);
#define FIRST_ROW (tile_experts && !is_idle ? tile_experts[get_group_id(0)] * expert_rows : 0)
    const Row row = row_of(words, headers, own + FIRST_ROW, columns);

    const int blocks = is_idle ? 0 : ceil_div(columns, BLOCK), first = group_first + (SPLIT ? 0 : level * TOKENS);
    const size_t before = (size_t)first * blocks;
    const Tokens x = {
        x_blocks + before * BLOCK * (INTEGERS ? 1 : sizeof(OPERAND)), x_scales + before, x_sums + before, blocks * STEP,
    };
    float totals[TOKENS];
#if SPLIT
    sum_segment(row, x, level, blocks, table, totals);
#else
    UNROLLED for (int t = 0; t < TOKENS; t++) totals[t] = 0;
    ROLLED for (int segment = 0; segment < SEGMENTS && first < tokens; segment++) {
        float sums[TOKENS];
        sum_segment(row, x, segment, blocks, table, sums);
        UNROLLED for (int t = 0; t < TOKENS; t++) totals[t] += sums[t];
    }
#endif

    const float added = bias ? bias[own + FIRST_ROW] : 0;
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
            const int token = first + step * STEP + t;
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
        for (int i = item; i < OWNERS * STEP * ACTIVATED; i += ITEMS) {
            const int owner = i / (STEP * ACTIVATED), t = i / ACTIVATED % STEP;
            const int column = get_group_id(1) * ACTIVATED + i % ACTIVATED;
            const int token = group_first + owner * TOKENS + step * STEP + t;
            local const float *pair = staged[owner][t] + i % ACTIVATED;
            if (token < tokens && column < rows)
                activated[(size_t)token * activated_stride + column] = TO(activated_t, gated(activation, pair[0], pair[PAIRED * BLOCK]));
        }
#endif
        if (GATED || (SPLIT && TOKENS > STEP)) barrier(CLK_LOCAL_MEM_FENCE | (GATED ? CLK_GLOBAL_MEM_FENCE : 0));
    }
#if GATED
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
