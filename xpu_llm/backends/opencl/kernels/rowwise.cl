// Ops on single rows. The host launches work-groups for exactly the step's rows, along the first axis.
#include "prepared.h"
#include "reductions.h"

#define ROW ((size_t)get_group_id(0))
#define COLUMN ((int)(get_group_id(1) * ITEMS + get_local_id(0)))

kernel void gather_rows(global const int *indices, global const x_t *x, int x_stride, int columns, global out_t *out,
                        int out_stride) {
    if (COLUMN < columns) out[ROW * out_stride + COLUMN] = x[(size_t)indices[ROW] * x_stride + COLUMN];
}

kernel void gather_columns(global const int *indices, global const x_t *x, int x_stride, int columns,
                           global out_t *out, int out_stride) {
    if (COLUMN < columns) out[ROW * out_stride + COLUMN] = x[ROW * x_stride + indices[COLUMN]];
}

// A `gate_step` of 0 gives all columns one gate.
kernel void gated_activation(global const gate_t *gate, int gate_stride, int gate_step, global const up_t *up,
                             int up_stride, int columns, int activation, global out_t *out, int out_stride) {
    if (COLUMN >= columns) return;
    const float opening = activate(activation, as_number(gate[ROW * gate_stride + COLUMN * gate_step]));
    out[ROW * out_stride + COLUMN] = TO(out_t, opening * as_number(up[ROW * up_stride + COLUMN]));
}

kernel void soft_cap(global float *logits, int logits_stride, int columns, float cap) {
    if (COLUMN < columns) logits[ROW * logits_stride + COLUMN] = cap * tanh(logits[ROW * logits_stride + COLUMN] / cap);
}

// With `places`, row r is the token r / copies, and goes to its place unless that is negative.
kernel void prepare(global const x_t *x, int x_stride, int columns, global const int *places, int copies,
                    global uchar *next_blocks, global float *next_scales, global float *next_sums, int next_tile) {
    const int place = places ? places[ROW] : ROW;
    if (COLUMN * BLOCK >= columns || place < 0) return;
    const Prepared next = {next_blocks, next_scales, next_sums, next_tile};
    prepare_block(x + (size_t)((int)ROW / (places ? copies : 1)) * x_stride, columns, COLUMN, place, next);
}

// A work-group has one stretch. With `second_weight`, the result is normed again, into `second`.
kernel void norm(global const x_t *x, int x_stride, global const float *weight, int columns, float epsilon,
                 global out_t *out, int out_stride, int accumulate, global const float *second_weight,
                 global out_t *second, int second_stride, global uchar *next_blocks, global float *next_scales,
                 global float *next_sums, int next_tile) {
    local float shared[SHARED_FLOATS];
    const int item = get_local_id(0);
    x += ROW * x_stride + get_group_id(1) * columns;
    out += ROW * out_stride + get_group_id(1) * columns;
    float squares = 0;
    for (int i = item; i < columns; i += ITEMS) squares = fma(as_number(x[i]), as_number(x[i]), squares);
    float factor = rsqrt(group_sum(squares, shared) / columns + epsilon);
    squares = 0;
    for (int i = item; i < columns; i += ITEMS) {
        const float normed = as_number(x[i]) * factor * weight[i];
        const out_t result = TO(out_t, accumulate ? as_number(out[i]) + normed : normed);
        squares = fma(as_number(result), as_number(result), squares);
        out[i] = result;
    }
    if (second_weight) {
        factor = rsqrt(group_sum(squares, shared) / columns + epsilon);
        second += ROW * second_stride;
        for (int i = item; i < columns; i += ITEMS) second[i] = TO(out_t, as_number(out[i]) * factor * second_weight[i]);
        out = second;
    }
    if (!next_blocks) return;
    barrier(CLK_GLOBAL_MEM_FENCE);
    const Prepared next = {next_blocks, next_scales, next_sums, next_tile};
    for (int block = item; block * BLOCK < columns; block += ITEMS) prepare_block(out, columns, block, ROW, next);
}
