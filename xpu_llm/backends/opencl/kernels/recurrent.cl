// The recurrent mixers' scans. The first axis counts sequences, whose tokens are taken in turn.
#include "elements.h"

#define NO_BLOCK (-1)

#ifdef TAPS
#include "weights.h"

// A work-item has one channel.
kernel void convolve(global const int *query_starts, global const int *sources, global const int *targets,
                     global const int *snapshots, global const x_t *x, int x_stride, int channels,
                     global const uint *words, global const float *bias, int activation, global tails_t *tails,
                     global out_t *out, int out_stride) {
    const int sequence = get_group_id(0), channel = get_group_id(1) * ITEMS + get_local_id(0);
    if (channel >= channels) return;
    const Block taps = load_block(row_of(words, 0, channel, TAPS), 0);
#define TAIL(block, tap) tails[((size_t)(block) * (TAPS - 1) + (tap)) * channels + channel]
    const int source = sources[sequence];
    float inputs[TAPS];
    UNROLLED for (int tap = 1; tap < TAPS; tap++) inputs[tap] = source == NO_BLOCK ? 0 : as_number(TAIL(source, tap - 1));
    for (int token = query_starts[sequence]; token < query_starts[sequence + 1]; token++) {
        float sum = bias ? bias[channel] : 0;
        UNROLLED for (int tap = 0; tap < TAPS; tap++) {
            inputs[tap] = tap + 1 < TAPS ? inputs[(tap + 1) % TAPS] : as_number(x[(size_t)token * x_stride + channel]);
            sum = fma(inputs[tap], as_float(taps.words[tap]), sum);
        }
        out[(size_t)token * out_stride + channel] = TO(out_t, activated_by(activation, sum));
        if (snapshots[token] != NO_BLOCK) {
            UNROLLED for (int tap = 1; tap < TAPS; tap++) TAIL(snapshots[token], tap - 1) = TO(tails_t, inputs[tap]);
        }
    }
    UNROLLED for (int tap = 1; tap < TAPS; tap++) TAIL(targets[sequence], tap - 1) = TO(tails_t, inputs[tap]);
}
#endif

INLINE float softplus(float x) { return x > 20 ? x : log1p(exp(x)); }

#define STATE(block, k) states[(((size_t)(block) * value_heads + head) * KEY_DIM + first_key + (k)) * value_dim + column]
#define HOLDS(k) (KEY_DIM % SLICES == 0 || first_key + (k) < KEY_DIM)
#define COLUMNS 16
#define SLICES (ITEMS / COLUMNS)
#define KEYS ((KEY_DIM + SLICES - 1) / SLICES)

// A work-group has COLUMNS of one head's state, and a work-item a slice of a column, in registers.
// All sums over the keys are taken from the old state, so that a token needs one barrier.
kernel void delta_rule(global const int *query_starts, global const int *sources, global const int *targets,
                       global const int *snapshots, global const qkv_t *qkv, int qkv_stride, int key_heads,
                       int value_heads, int value_dim, global const float *rates, int rates_stride,
                       global const float *decay, global float *states, global out_t *out, int out_stride) {
    local float partial[2][5][ITEMS];
    const int sequence = get_group_id(0), head = get_group_id(1), item = get_local_id(0);
    const int wanted = get_group_id(2) * COLUMNS + item % COLUMNS, column = min(wanted, value_dim - 1);
    const int first_key = item / COLUMNS * KEYS, source = sources[sequence];
    float state[KEYS];
    UNROLLED for (int k = 0; k < KEYS; k++) state[k] = source != NO_BLOCK && wanted < value_dim && HOLDS(k) ? STATE(source, k) : 0;
    const float rate = -exp(decay[head]), offset = decay[value_heads + head];
    const int key_width = key_heads * KEY_DIM, first_query = head / (value_heads / key_heads) * KEY_DIM + first_key;

    const int end = query_starts[sequence + 1];
    for (int token = query_starts[sequence]; token < end; token++) {
        global const qkv_t *row = qkv + (size_t)token * qkv_stride;
        enum { QUERY_QUERY, KEY_KEY, QUERY_KEY, QUERY_STATE, KEY_STATE };
        float keys[KEYS], sums[5] = {0};
        UNROLLED for (int k = 0; k < KEYS; k++) {
            const float query = HOLDS(k) ? as_number(row[first_query + k]) : 0;
            keys[k] = HOLDS(k) ? as_number(row[key_width + first_query + k]) : 0;
            sums[QUERY_QUERY] = fma(query, query, sums[QUERY_QUERY]);
            sums[KEY_KEY] = fma(keys[k], keys[k], sums[KEY_KEY]);
            sums[QUERY_KEY] = fma(query, keys[k], sums[QUERY_KEY]);
            sums[QUERY_STATE] = fma(query, state[k], sums[QUERY_STATE]);
            sums[KEY_STATE] = fma(keys[k], state[k], sums[KEY_STATE]);
        }
        UNROLLED for (int i = 0; i < 5; i++) partial[token & 1][i][item] = sums[i];
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLLED for (int i = 0; i < 5; i++) {
            sums[i] = 0;
            UNROLLED for (int slice = 0; slice < SLICES; slice++) sums[i] += partial[token & 1][i][slice * COLUMNS + item % COLUMNS];
        }

        const float step = rates[(size_t)token * rates_stride + value_heads + head] + offset;
        const float kept = exp(rate * softplus(step));
        const float write = sigmoid_of(rates[(size_t)token * rates_stride + head]), unit_key = rsqrt(sums[KEY_KEY] + 1e-6f);
        const float value = as_number(row[2 * key_width + head * value_dim + column]);
        const float change = (value - sums[KEY_STATE] * kept * unit_key) * write * unit_key;
        UNROLLED for (int k = 0; k < KEYS; k++) state[k] = fma(keys[k], change, state[k] * kept);
        if (wanted < value_dim) {
            const float read = fma(sums[QUERY_KEY], change, sums[QUERY_STATE] * kept);
            if (item < COLUMNS)
                out[(size_t)token * out_stride + head * value_dim + column] = TO(out_t, read * rsqrt((sums[QUERY_QUERY] + 1e-6f) * KEY_DIM));
            if (snapshots[token] != NO_BLOCK) {
                UNROLLED for (int k = 0; k < KEYS; k++) if (HOLDS(k)) STATE(snapshots[token], k) = state[k];
            }
        }
    }
    if (wanted >= value_dim) return;
    UNROLLED for (int k = 0; k < KEYS; k++) if (HOLDS(k)) STATE(targets[sequence], k) = state[k];
}

// Mamba-2's state is dealt out in the same way.
kernel void selective_scan(global const int *query_starts, global const int *sources, global const int *targets,
                           global const int *snapshots, global const x_t *x, int x_stride, int key_heads,
                           int value_heads, int value_dim, global const steps_t *steps, int steps_stride,
                           global const float *decay, global float *states, global out_t *out, int out_stride) {
    local float partial[2][ITEMS];
    const int sequence = get_group_id(0), head = get_group_id(1), item = get_local_id(0);
    const int wanted = get_group_id(2) * COLUMNS + item % COLUMNS, column = min(wanted, value_dim - 1);
    const int first_key = item / COLUMNS * KEYS, source = sources[sequence];
    float state[KEYS];
    UNROLLED for (int k = 0; k < KEYS; k++) state[k] = source != NO_BLOCK && wanted < value_dim && HOLDS(k) ? STATE(source, k) : 0;
    const float rate = -exp(decay[head]), offset = decay[value_heads + head], skip = decay[2 * value_heads + head];
    const int own_key = value_heads * value_dim + head / (value_heads / key_heads) * KEY_DIM + first_key;

    const int end = query_starts[sequence + 1];
    for (int token = query_starts[sequence]; token < end; token++) {
        global const x_t *row = x + (size_t)token * x_stride;
        const float step = softplus(as_number(steps[(size_t)token * steps_stride + head]) + offset);
        const float value = as_number(row[head * value_dim + column]), kept = exp(rate * step);
        float read = 0;
        UNROLLED for (int k = 0; k < KEYS; k++) {
            const float key = HOLDS(k) ? as_number(row[own_key + k]) : 0;
            state[k] = fma(key, value * step, state[k] * kept);
            read = fma(HOLDS(k) ? as_number(row[own_key + key_heads * KEY_DIM + k]) : 0, state[k], read);
        }
        partial[token & 1][item] = read;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (wanted < value_dim) {
            read = skip * value;
            UNROLLED for (int slice = 0; slice < SLICES; slice++) read += partial[token & 1][slice * COLUMNS + item % COLUMNS];
            if (item < COLUMNS) out[(size_t)token * out_stride + head * value_dim + column] = TO(out_t, read);
            if (snapshots[token] != NO_BLOCK) {
                UNROLLED for (int k = 0; k < KEYS; k++) if (HOLDS(k)) STATE(snapshots[token], k) = state[k];
            }
        }
    }
    if (wanted >= value_dim) return;
    UNROLLED for (int k = 0; k < KEYS; k++) if (HOLDS(k)) STATE(targets[sequence], k) = state[k];
}
