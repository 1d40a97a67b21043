// Sorts the pairs of a token and an expert by expert, for product.cl, and sums their results.
#include "reductions.h"

// Ranks above all others, so that it spoils its token.
INLINE float ranked(float score) { return isnan(score) ? INFINITY : score; }

#ifdef EXPERTS
INLINE int rank_among(local const float *keys, int count, int own) {
    int rank = 0;
    for (int other = 0; other < count; other++) rank += other < own ? keys[other] >= keys[own] : keys[other] > keys[own];
    return rank;
}

// A work-group has one token.
kernel void route(global const float *x, int active, int uses_softmax, float logit_scale, int kept_groups,
                  int renormalizes, float epsilon, float factor, global const float *offsets,
                  global const float *scales, global float *out) {
    local float shared[SHARED_FLOATS], shares[EXPERTS], keys[EXPERTS], group_keys[GROUPS];
    const int item = get_local_id(0), size = EXPERTS / GROUPS;
    x += (size_t)get_group_id(0) * EXPERTS;
    out += (size_t)get_group_id(0) * EXPERTS;
#define EACH_EXPERT for (int expert = item; expert < EXPERTS; expert += ITEMS)
    float largest = -INFINITY, total = 0, kept = 0;
    EACH_EXPERT largest = fmax(largest, x[expert]);
    largest = group_max(largest, shared);
    EACH_EXPERT total += shares[expert] = exp((x[expert] - largest) * logit_scale);
    total = group_sum(total, shared);
    EACH_EXPERT {
        shares[expert] = uses_softmax ? shares[expert] / total : sigmoid_of(x[expert] * logit_scale);
        keys[expert] = ranked(offsets ? shares[expert] + offsets[expert] : x[expert]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#if GROUPS > 1
    for (int group = item; group < GROUPS; group += ITEMS) {
        float first = -INFINITY, second = -INFINITY;
        for (int expert = group * size; expert < (group + 1) * size; expert++) {
            second = fmax(second, fmin(first, keys[expert]));
            first = fmax(first, keys[expert]);
        }
        group_keys[group] = first + second;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_EXPERT if (rank_among(group_keys, GROUPS, expert / size) >= kept_groups) keys[expert] = -INFINITY;
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    EACH_EXPERT {
        if (rank_among(keys, EXPERTS, expert) < active) kept += shares[expert];
        else shares[expert] = -INFINITY;
    }
    kept = group_sum(kept, shared);
    if (renormalizes) factor /= kept + epsilon;
    EACH_EXPERT out[expert] = shares[expert] == -INFINITY ? -INFINITY : shares[expert] * factor * (scales ? scales[expert] : 1);
}
#endif

// A work-group has one token. A pair's expert counts from the first held one, and is -1 if it is not held.
kernel void choose(global const float *scores, int scores_stride, int experts, int active, int renormalizes,
                   int has_weights, int first_held, int held, global int *pair_experts, global float *pair_weights) {
    local float shared[SHARED_FLOATS];
    const int item = get_local_id(0);
    scores += (size_t)get_group_id(0) * scores_stride;
    pair_experts += (size_t)get_group_id(0) * active;
    pair_weights += (size_t)get_group_id(0) * active;
    float largest = -INFINITY, total = 0;
    for (int expert = item; expert < experts; expert += ITEMS) largest = fmax(largest, scores[expert]);
    largest = group_max(largest, shared);
    for (int expert = item; expert < experts; expert += ITEMS) {
        const float own = ranked(scores[expert]), weight = has_weights ? scores[expert] : exp(scores[expert] - largest);
        int rank = 0;
        for (int other = 0; other < experts; other++)
            rank += other < expert ? ranked(scores[other]) >= own : ranked(scores[other]) > own;
        if (rank < active) {
            pair_experts[rank] = expert >= first_held && expert < first_held + held ? expert - first_held : -1;
            pair_weights[rank] = weight;
        }
        if (rank < active || !renormalizes) total += weight;
    }
    total = group_sum(total, shared);
    barrier(CLK_GLOBAL_MEM_FENCE);
    for (int rank = item; rank < active && !has_weights; rank += ITEMS) pair_weights[rank] /= total;
}

// One work-group gives each pair a place, and each expert whole tiles of places. The order within an
// expert varies, and changes no result.
kernel void place_pairs(global const int *count, int active, int tile, global const int *pair_experts,
                        global int *places, global int *tile_experts, global int *place_count,
                        global const float *pair_weights, global float *place_weights) {
    local int sizes[HELD], starts[HELD];
    const int item = get_local_id(0), pairs = *count * active;
    for (int expert = item; expert < HELD; expert += ITEMS) sizes[expert] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int pair = item; pair < pairs; pair += ITEMS)
        places[pair] = pair_experts[pair] < 0 ? -1 : atomic_inc(&sizes[pair_experts[pair]]);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int expert = item; expert < HELD; expert += ITEMS) {
        int first = 0;
        // Over all of them, since PoCL 3 miscompiles a loop up to `expert`.
        for (int other = 0; other < HELD; other++) first += other < expert ? (sizes[other] + tile - 1) & -tile : 0;
        const int tiles = ceil_div(sizes[expert], tile);
        for (int i = 0; i < tiles; i++) tile_experts[first / tile + i] = expert;
        starts[expert] = first;
        if (expert == HELD - 1) *place_count = first + tiles * tile;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int pair = item; pair < pairs; pair += ITEMS) {
        if (pair_experts[pair] < 0) continue;
        places[pair] += starts[pair_experts[pair]];
        if (place_weights) place_weights[places[pair]] = pair_weights[pair];
    }
}

kernel void combine(global const int *places, global const float *pair_weights, int active,
                    global const results_t *results, int columns, global out_t *out, int out_stride) {
    const size_t token = get_group_id(0);
    const int column = get_group_id(1) * ITEMS + get_local_id(0);
    if (column >= columns) return;
    float total = 0;
    for (size_t pair = token * active; pair < (token + 1) * active; pair++)
        if (places[pair] >= 0) total = fma(pair_weights ? pair_weights[pair] : 1, as_number(results[(size_t)places[pair] * columns + column]), total);
    out += token * out_stride + column;
    *out = TO(out_t, as_number(*out) + total);
}
