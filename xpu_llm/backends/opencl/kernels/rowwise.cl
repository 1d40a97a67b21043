// Ops on single rows. The host launches work-groups for exactly the step's rows, along the first axis.
#include "reductions.h"
#include "rotation.h"

#define ROW ((size_t)get_group_id(0))
#define COLUMN ((int)(get_group_id(1) * ITEMS + get_local_id(0)))

kernel void gather_rows(global const int *indices, global const x_t *x, int x_stride, int columns, int accumulate,
                        global out_t *out, int out_stride) {
    if (COLUMN >= columns || indices[ROW] < 0) return;
    const float value = as_number(x[(size_t)indices[ROW] * x_stride + COLUMN]);
    out += ROW * out_stride + COLUMN;
    *out = TO(out_t, accumulate ? as_number(*out) + value : value);
}

kernel void pool_rows(global const int *starts, global const int *ends, global const x_t *x, int x_stride, int columns,
                      global out_t *out, int out_stride) {
    if (COLUMN >= columns) return;
    const int start = starts[ROW], end = ends[ROW];
    float sum = 0;
    OVERLAPPED for (int token = start; token < end; token++) sum += as_number(x[(size_t)token * x_stride + COLUMN]);
    out[ROW * out_stride + COLUMN] = TO(out_t, sum / max(end - start, 1));
}

kernel void gather_columns(global const int *indices, global const x_t *x, int x_stride, int columns,
                           global out_t *out, int out_stride) {
    if (COLUMN < columns) out[ROW * out_stride + COLUMN] = x[ROW * x_stride + indices[COLUMN]];
}

kernel void activate(global const x_t *x, int x_stride, int columns, int activation, global out_t *out, int out_stride) {
    if (COLUMN < columns) out[ROW * out_stride + COLUMN] = TO(out_t, activated_by(activation, as_number(x[ROW * x_stride + COLUMN])));
}

// OpenCL has a `clamp` of its own, which would hide a NaN.
kernel void clamp_rows(global const x_t *x, int x_stride, global const float *bounds, int columns, global out_t *out,
                       int out_stride) {
    if (COLUMN >= columns) return;
    const float value = as_number(x[ROW * x_stride + COLUMN]);
    out[ROW * out_stride + COLUMN] = TO(out_t, value < bounds[0] ? bounds[0] : value > bounds[1] ? bounds[1] : value);
}

// A `gate_step` of 0 gives all columns one gate.
kernel void gated_activation(global const gate_t *gate, int gate_stride, int gate_step, global const up_t *up,
                             int up_stride, int columns, int activation, global out_t *out, int out_stride) {
    if (COLUMN >= columns) return;
    const float opening = activated_by(activation, as_number(gate[ROW * gate_stride + COLUMN * gate_step]));
    out[ROW * out_stride + COLUMN] = TO(out_t, opening * as_number(up[ROW * up_stride + COLUMN]));
}

kernel void soft_cap(global float *logits, int logits_stride, int columns, float cap) {
    if (COLUMN < columns) logits[ROW * logits_stride + COLUMN] = cap * tanh(logits[ROW * logits_stride + COLUMN] / cap);
}

kernel void add(global const float *x, int x_stride, int columns, global out_t *out, int out_stride) {
    out += ROW * out_stride + COLUMN;
    if (COLUMN < columns) *out = TO(out_t, as_number(*out) + x[ROW * x_stride + COLUMN]);
}

// A `weight_step` of 0 gives all columns one weight.
kernel void scale(global const x_t *x, int x_stride, global const float *weight, int weight_step, int columns,
                  global out_t *out, int out_stride) {
    if (COLUMN < columns) out[ROW * out_stride + COLUMN] = TO(out_t, as_number(x[ROW * x_stride + COLUMN]) * weight[COLUMN * weight_step]);
}

// With `places`, row r is the token r / copies, and goes to its place unless that is negative.
kernel void prepare(global const x_t *x, int x_stride, int columns, global const int *places, int copies,
                    global uchar *next_blocks, global float *next_scales, global float *next_sums, int next_tile,
                    global const float *next_column_scales, float next_zero) {
    const int place = places ? places[ROW] : ROW;
    const Prepared next = {next_blocks, next_scales, next_sums, next_tile};
    x += (size_t)((int)ROW / (places ? copies : 1)) * x_stride;
#if NEXT_GROUP
    local Exchange exchange;
    const int group = COLUMN / TEAM;
    const float8 values = scaled_eight(x, next_column_scales, columns, group);
    prepare_group(group * NEXT_GROUP < columns && place >= 0, values, columns, group, place, next_zero, next, &exchange);
#else
    if (COLUMN * BLOCK < columns && place >= 0) prepare_block(x, columns, COLUMN, place, next);
#endif
}

// One row is all the work of a decoding step, so each work-item takes AT_ONCE columns in a turn.
#define AT_ONCE 8
#define EACH_TURN for (int first = item; first < columns; first += AT_ONCE * ITEMS)
#define EACH_COLUMN UNROLLED for (int j = 0, i = first; j < AT_ONCE; j++, i += ITEMS)
#define HELD (i < columns ? i : first)  // past the end, one that no other work-item writes

// A work-group has one stretch. With `second_weight`, the result is normed again, into `second`.
kernel void norm(global const x_t *x, int x_stride, global const float *weight, int columns, float epsilon,
                 global out_t *out, int out_stride, int accumulate, global const float *second_weight,
                 global out_t *second, int second_stride, global uchar *next_blocks, global float *next_scales,
                 global float *next_sums, int next_tile, global const float *next_column_scales, float next_zero) {
    local float shared[SHARED_FLOATS];
    const int item = get_local_id(0);
    x += ROW * x_stride + get_group_id(1) * columns;
    out += ROW * out_stride + get_group_id(1) * columns;
    float squares = 0, values[AT_ONCE];
    EACH_TURN {
        EACH_COLUMN values[j] = as_number(x[HELD]);
        EACH_COLUMN squares = i < columns ? fma(values[j], values[j], squares) : squares;
    }
    float factor = rsqrt(group_sum(squares, shared) / columns + epsilon);
    squares = 0;
    EACH_TURN {
        EACH_COLUMN values[j] = as_number(x[HELD]) * factor * weight[HELD];
        if (accumulate) EACH_COLUMN values[j] += as_number(out[HELD]);
        EACH_COLUMN if (i < columns) {
            const out_t result = out[i] = TO(out_t, values[j]);
            squares = fma(as_number(result), as_number(result), squares);
        }
    }
    if (second_weight) {
        factor = rsqrt(group_sum(squares, shared) / columns + epsilon);
        second += ROW * second_stride;
        EACH_TURN {
            EACH_COLUMN values[j] = as_number(out[HELD]) * factor * second_weight[HELD];
            EACH_COLUMN if (i < columns) second[i] = TO(out_t, values[j]);
        }
        out = second;
    }
    if (!NEXT_GROUP && !next_blocks) return;
    barrier(CLK_GLOBAL_MEM_FENCE);
    const Prepared next = {next_blocks, next_scales, next_sums, next_tile};
#if NEXT_GROUP
    local Exchange exchange;
    ROLLED for (int done = 0; done * NEXT_GROUP < columns; done += TEAMS) {
        const int group = done + OWN_TEAM;
        const float8 eight = scaled_eight(out, next_column_scales, columns, group);
        prepare_group(group * NEXT_GROUP < columns, eight, columns, group, ROW, next_zero, next, &exchange);
    }
#else
    for (int block = item; block * BLOCK < columns; block += ITEMS) prepare_block(out, columns, block, ROW, next);
#endif
}

kernel void layer_norm(global const x_t *x, int x_stride, global const float *weight, global const float *bias,
                       int columns, float epsilon, global out_t *out, int out_stride) {
    local float shared[SHARED_FLOATS];
    const int item = get_local_id(0);
    x += ROW * x_stride;
    out += ROW * out_stride;
    float sum = 0, squares = 0;
    OVERLAPPED for (int i = item; i < columns; i += ITEMS) sum += as_number(x[i]);
    const float mean = group_sum(sum, shared) / columns;
    OVERLAPPED for (int i = item; i < columns; i += ITEMS) {
        const float centred = as_number(x[i]) - mean;
        squares = fma(centred, centred, squares);
    }
    const float factor = rsqrt(group_sum(squares, shared) / columns + epsilon);
    for (int i = item; i < columns; i += ITEMS) {
        const float normed = (as_number(x[i]) - mean) * factor * weight[i];
        out[i] = TO(out_t, bias ? normed + bias[i] : normed);
    }
}
