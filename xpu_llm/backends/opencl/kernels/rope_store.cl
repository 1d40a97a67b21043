#include "cache.h"
#include "reductions.h"

// A work-group has one head of one token. With weights for them, it first norms queries and keys.
// It also clears the counters of the attention that follows.
kernel void rope_store(global const int *positions, global const int *slots, global const float *cos_sin,
                       int cos_sin_stride, int rope_start, int rope_width, int is_interleaved,
                       global qkv_t *qkv, int qkv_stride, int query_heads, int kv_heads,
                       global cache_t *cache, int cache_slots, global const float *query_weight,
                       global const float *key_weight, float epsilon, global int *counters, int counter_count) {
    local float shared[SHARED_FLOATS], values[HEAD_DIM];
    const int token = get_group_id(0), head = get_group_id(1), item = get_local_id(0);
    for (int i = item; token == 0 && head == 0 && i < counter_count; i += ITEMS) counters[i] = 0;
    qkv += (size_t)token * qkv_stride + head * HEAD_DIM;
    float squares = 0;
    for (int i = item; i < HEAD_DIM; i += ITEMS) {
        values[i] = as_number(qkv[i]);
        squares = fma(values[i], values[i], squares);
    }

    // All heads pass every barrier: PoCL miscompiles those under a condition.
    const bool is_rotated = head < query_heads + kv_heads;
#if NORMED
    global const float *weight = head < query_heads ? query_weight : key_weight;
    const float factor = rsqrt(group_sum(squares, shared) / HEAD_DIM + epsilon);
    for (int i = item; is_rotated && i < HEAD_DIM; i += ITEMS) values[i] = ROUNDED(qkv_t, values[i] * factor * weight[i]);
#endif
    barrier(CLK_LOCAL_MEM_FENCE);
    const int pairs = is_rotated ? rope_width / 2 : 0;
    cos_sin += (size_t)positions[token] * cos_sin_stride;
    for (int i = item; i < pairs; i += ITEMS) {
        const int first = rope_start + (is_interleaved ? 2 * i : i), second = first + (is_interleaved ? 1 : pairs);
        const float low = values[first], high = values[second], cosine = cos_sin[i], sine = cos_sin[i + pairs];
        values[first] = low * cosine - high * sine;
        values[second] = high * cosine + low * sine;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const int stretch = SCALED && !LATENT ? HEAD_DIM & -HEAD_DIM : 1;  // of the Walsh-Hadamard transform
    for (int distance = 1; distance < stretch; distance *= 2) {
        for (int pair = item; is_rotated && pair < HEAD_DIM / 2; pair += ITEMS) {
            const int i = 2 * pair - (pair & (distance - 1));
            const float low = values[i], high = values[i + distance];
            values[i] = low + high;
            values[i + distance] = low - high;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    const float last_factor = (cos_sin_stride > rope_width && head < query_heads ? cos_sin[rope_width] : 1) * (stretch > 1 ? rsqrt((float)stretch) : 1);
    for (int i = item; is_rotated && i < HEAD_DIM; i += ITEMS) {
        qkv[i] = TO(qkv_t, values[i] * last_factor);
        values[i] = as_number(qkv[i]);
    }
#if SCALED
    float largest = 0;
    for (int i = item; i < HEAD_DIM; i += ITEMS) largest = fmax(largest, isnan(values[i]) ? INFINITY : fabs(values[i]));
    const t_bfloat16 scale = TO(t_bfloat16, group_max(largest, shared) / 127);
#endif
    if (head < query_heads) return;

    cache += (head - query_heads) * HEAD_ELEMENTS(cache_slots);
    const size_t slot = slots[token];
#if SCALED
    if (item == 0) SCALES_OF(cache, cache_slots)[slot] = scale;
    for (int i = item; i < HEAD_DIM; i += ITEMS) values[i] /= fmax(as_number(scale), 1e-30f);
#endif
    for (int i = item; i < HEAD_DIM; i += ITEMS) cache[slot * HEAD_DIM + i] = TO(cache_t, values[i]);
}
