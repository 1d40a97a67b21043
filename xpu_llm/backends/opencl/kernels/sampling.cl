// From logits to tokens, reading them once and all over the GPU.
//
// First each chunk of a row gets a work-group, which sorts it and sums its weights. Then one work-group
// DRAWS for the row. It finds each cut by bisection over those sorted chunks, so equal logits are kept or
// dropped together, and reads again only the chunk in which the draw falls.
#include "reductions.h"

#define NO_TOKEN (-1)
#define EACH 4
#define CHUNK (EACH * ITEMS)

typedef struct {
    float sorted[CHUNK];    // the largest first; in token order if the row has no cut
    float through[ITEMS];   // the weight of each EACH of those and all before, relative to the largest
    float largest, best;    // the lowest token that has the largest logit
    float is_broken;
    float allowed, mean, squares;  // for top_n_sigma; the squares are about the mean
    float kept, unused;
} Chunk;

typedef struct {
    global const float *logits, *bias_values;
    global const int *bias_tokens, *history, *mask;
    int vocabulary, bias_count, history_length, prompt_length;
    float repetition, presence, frequency;
} Adjustments;

// A chunk's logits after the bias, the penalties and the mask. Returns whether this work-item met one that
// was not finite.
INLINE bool adjust(Adjustments row, int chunk, local float *values, local int *counts) {
    const int item = get_local_id(0), first = chunk * CHUNK;
    bool is_broken = false;
    for (int i = item; i < CHUNK; i += ITEMS) {
        values[i] = first + i < row.vocabulary ? row.logits[first + i] : 0;
        is_broken |= !isfinite(values[i]);
        counts[i] = 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = item; i < row.bias_count; i += ITEMS)
        if ((uint)(row.bias_tokens[i] - first) < CHUNK) values[row.bias_tokens[i] - first] += row.bias_values[i];
    for (int i = item; i < row.history_length; i += ITEMS) {  // bit 0 for the prompt, and the others count
        const uint at = row.history[i] - first;
        if (at < CHUNK && i < row.prompt_length) atomic_or(&counts[at], 1);
        else if (at < CHUNK) atomic_add(&counts[at], 2);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = item; i < CHUNK; i += ITEMS) {
        const int token = first + i, in_reply = counts[i] / 2;
        float value = values[i];
        if (counts[i]) value = value > 0 ? value / row.repetition : value * row.repetition;
        if (in_reply) value -= row.presence + row.frequency * in_reply;
        const bool is_allowed = token < row.vocabulary && (!row.mask || row.mask[token / 32] >> token % 32 & 1);
        values[i] = is_allowed ? clamp(value, -FLT_MAX, FLT_MAX) : -INFINITY;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return is_broken;
}

INLINE void sort_descending(local float *values) {
    for (int run = 2; run <= CHUNK; run *= 2) {
        for (int distance = run / 2; distance; distance /= 2) {
            for (int pair = get_local_id(0); pair < CHUNK / 2; pair += ITEMS) {
                const int i = 2 * pair - (pair & (distance - 1));
                const float a = values[i], b = values[i + distance];
                values[i] = i & run ? fmin(a, b) : fmax(a, b);
                values[i + distance] = i & run ? fmax(a, b) : fmin(a, b);
            }
            barrier(CLK_LOCAL_MEM_FENCE);
        }
    }
}

// The sum of the values of the work-items before this one.
INLINE float group_before(float value, local float *shared) {
    const int item = get_local_id(0), first = item / 16 * 16;
    shared[item] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    float within = 0, before = 0;
    for (int i = first; i < item; i++) within += shared[i];
    if (item % 16 == 15) shared[ITEMS + item / 16] = within + value;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 0; i < item / 16; i++) before += shared[ITEMS + i];
    return before + within;
}

INLINE float weight_of(float value, float largest, float temperature) {
    return value == -INFINITY ? 0 : exp((value - largest) / temperature);
}

INLINE int count_from(global const Chunk *chunk, float least) {
    if (!(chunk->largest >= least)) return 0;
    int last = 0;
    for (int step = CHUNK / 2; step; step /= 2) last += chunk->sorted[last + step] >= least ? step : 0;
    return last + 1;
}

// Of a chunk's first so many, relative to the row's largest.
INLINE float mass_of(global const Chunk *chunk, int count, float largest, float temperature) {
    if (count == 0) return 0;
    float mass = count >= EACH ? chunk->through[count / EACH - 1] : 0;
    for (int i = count / EACH * EACH; i < count; i++) mass += weight_of(chunk->sorted[i], chunk->largest, temperature);
    return mass * weight_of(chunk->largest, largest, temperature);
}

// Floats in the order of their keys.
INLINE float from_key(uint key) { return as_float(key >> 31 ? key ^ 0x80000000u : ~key); }

#define EVERY_CHUNK for (int c = item; c < chunk_count; c += ITEMS)

kernel void sample(global const float *logits, int logits_stride, int vocabulary, global const float *temperature,
                   global const float *top_n_sigma, global const int *top_k, global const float *top_p,
                   global const float *min_p, global const float *repetition_penalty,
                   global const float *presence_penalty, global const float *frequency_penalty,
                   global const float *uniform, global const int *history, int history_stride,
                   global const int *history_length, global const int *prompt_length, global const int *given_token,
                   global const int *bias_count, global const int *bias_tokens, int bias_tokens_stride,
                   global const float *bias_values, global const int *has_mask, global const int *mask,
                   int mask_stride, global Chunk *chunks, global int *out) {
    local float shared[SHARED_FLOATS], values[CHUNK];
    local int counts[CHUNK];
    const size_t row = get_group_id(0);
    const int item = get_local_id(0), chunk_count = ceil_div(vocabulary, CHUNK);
    const Adjustments adjustments = {
        logits + row * logits_stride, bias_values + row * bias_tokens_stride, bias_tokens + row * bias_tokens_stride,
        history + row * history_stride, has_mask[row] ? mask + row * mask_stride : 0,
        vocabulary, bias_count[row], history_length[row], prompt_length[row],
        repetition_penalty[row], presence_penalty[row], frequency_penalty[row],
    };
    const bool is_drawn = temperature[row] > 0 && given_token[row] < 0, has_top_k = top_k[row] > 0 && top_k[row] < vocabulary;
    const bool has_cut = has_top_k || top_n_sigma[row] > 0 || top_p[row] < 1 || min_p[row] > 0;
    const float heat = fmax(temperature[row], 1e-30f);
    chunks += row * chunk_count;

#if !DRAWS
    global Chunk *chunk = chunks + get_group_id(1);
    const float is_broken = group_max(adjust(adjustments, get_group_id(1), values, counts), shared);
    float largest = -INFINITY, best = INFINITY;
    for (int i = item; i < CHUNK; i += ITEMS) largest = fmax(largest, values[i]);
    largest = group_max(largest, shared);
    for (int i = item; i < CHUNK; i += ITEMS) best = values[i] == largest ? fmin(best, (float)i) : best;
    best = group_min(best, shared) + get_group_id(1) * CHUNK;
    if (item == 0) chunk->largest = largest, chunk->best = best, chunk->is_broken = is_broken;
    if (!is_drawn) return;

    if (top_n_sigma[row] > 0) {
        float allowed = 0, mean = 0, squares = 0;
        for (int i = item; i < CHUNK; i += ITEMS)
            if (values[i] > -INFINITY) allowed += 1, mean += values[i];
        allowed = group_sum(allowed, shared);
        mean = group_sum(mean, shared) / fmax(allowed, 1.0f);
        for (int i = item; i < CHUNK; i += ITEMS)
            if (values[i] > -INFINITY) squares += (values[i] - mean) * (values[i] - mean);
        squares = group_sum(squares, shared);
        if (item == 0) chunk->allowed = allowed, chunk->mean = mean, chunk->squares = squares;
    }
    if (has_cut) sort_descending(values);
    float mass = 0;
    for (int i = EACH * item; i < EACH * (item + 1); i++) {
        chunk->sorted[i] = values[i];
        mass += weight_of(values[i], largest, heat);
    }
    chunk->through[item] = group_before(mass, shared) + mass;

#else
    float is_broken = 0, largest = -INFINITY, best = INFINITY;
    EVERY_CHUNK is_broken += chunks[c].is_broken, largest = fmax(largest, chunks[c].largest);
    is_broken = group_max(is_broken, shared);
    largest = group_max(largest, shared);
    if (is_broken > 0 || !is_drawn) {
        EVERY_CHUNK best = chunks[c].largest == largest ? fmin(best, chunks[c].best) : best;
        best = group_min(best, shared);
        if (item == 0) out[row] = is_broken > 0 ? NO_TOKEN : given_token[row] >= 0 ? given_token[row] : (int)best;
        return;
    }

    float least = -FLT_MAX;  // of the logits that are kept; fmax passes over a cut that is not a number
    if (top_n_sigma[row] > 0) {
        float allowed = 0, mean = 0, squares = 0;
        EVERY_CHUNK allowed += chunks[c].allowed, mean += chunks[c].allowed * chunks[c].mean;
        allowed = group_sum(allowed, shared);
        mean = group_sum(mean, shared) / allowed;
        EVERY_CHUNK squares += chunks[c].squares + chunks[c].allowed * (chunks[c].mean - mean) * (chunks[c].mean - mean);
        least = fmax(least, largest - top_n_sigma[row] * sqrt(group_sum(squares, shared) / allowed));
    }
    if (has_top_k) {
        uint key = 0;
        for (uint bit = 1u << 31; bit; bit /= 2) {
            float count = 0;
            EVERY_CHUNK count += count_from(chunks + c, from_key(key | bit));
            if (group_sum(count, shared) >= top_k[row]) key |= bit;
        }
        least = fmax(least, from_key(key));
    }
    if (top_p[row] < 1) {
        float mass = 0;
        EVERY_CHUNK mass += mass_of(chunks + c, count_from(chunks + c, least), largest, heat);
        const float wanted = top_p[row] * group_sum(mass, shared);
        uint key = 0;
        for (uint bit = 1u << 31; bit; bit /= 2) {
            mass = 0;
            EVERY_CHUNK mass += mass_of(chunks + c, count_from(chunks + c, from_key(key | bit)), largest, heat);
            mass = group_sum(mass, shared);
            if (mass > 0 && mass >= wanted) key |= bit;
        }
        least = fmax(least, from_key(key));
    }
    if (min_p[row] > 0) least = fmax(least, largest + heat * log(min_p[row]));
    least = fmin(least, largest);

    // The draw is the last kept token that begins at or below the target: first by chunks, then within one.
    EVERY_CHUNK chunks[c].kept = mass_of(chunks + c, has_cut ? count_from(chunks + c, least) : CHUNK, largest, heat);
    barrier(CLK_GLOBAL_MEM_FENCE);
    float target = 0, before = 0, rest = 0;
    for (int c = 0; c < chunk_count; c++) target += chunks[c].kept;
    target *= uniform[row];
    int chosen = 0;
    for (int c = 0; c < chunk_count; c++) {
        if (chunks[c].kept > 0 && before <= target) chosen = c, rest = target - before;
        before += chunks[c].kept;
    }
    adjust(adjustments, chosen, values, counts);
    float weights[EACH], mass = 0, drawn = 0;
    UNROLLED for (int i = 0; i < EACH; i++) {
        const float value = values[EACH * item + i];
        mass += weights[i] = value >= least ? weight_of(value, largest, heat) : 0;
    }
    before = group_before(mass, shared);
    UNROLLED for (int i = 0; i < EACH; i++) {
        if (weights[i] > 0 && before <= rest) drawn = EACH * item + i;
        before += weights[i];
    }
    drawn = group_max(drawn, shared);
    if (item == 0) out[row] = chosen * CHUNK + (int)drawn;
#endif
}

typedef struct {
    float logit;
    int token;
} Ranked;

INLINE bool precedes(Ranked a, Ranked b) { return a.logit > b.logit || (a.logit == b.logit && a.token < b.token); }

// The best of every `step`th token from `first` on, among those that `bound` precedes.
INLINE Ranked best_after(global const float *logits, int vocabulary, int first, int step, Ranked bound) {
    Ranked best = {-INFINITY, vocabulary};
    OVERLAPPED for (int token = first; token < vocabulary; token += step) {
        const Ranked own = {logits[token], token};
        if (precedes(bound, own) && precedes(own, best)) best = own;
    }
    return best;
}

INLINE Ranked group_best(Ranked own, local float *shared) {
    const float logit = group_max(own.logit, shared);
    return (Ranked){logit, group_min(own.logit == logit ? own.token : INFINITY, shared)};
}

// A work-group has a row, and each work-item a stripe of it. Only the stripe of a top token is read again.
kernel void log_probabilities(global const float *logits, int logits_stride, int vocabulary, global const int *tokens,
                              global const int *top_logprobs, global float *chosen, global int *top_tokens,
                              int top_tokens_stride, global float *top_values) {
    local float shared[SHARED_FLOATS];
    const size_t row = get_group_id(0);
    if (top_logprobs[row] < 0 || tokens[row] == NO_TOKEN) return;
    const int item = get_local_id(0);
    logits += row * logits_stride;
    Ranked own = best_after(logits, vocabulary, item, ITEMS, (Ranked){INFINITY, -1});
    const float largest = group_max(own.logit, shared);
    float total = 0;
    OVERLAPPED for (int token = item; token < vocabulary; token += ITEMS) total += exp(logits[token] - largest);
    const float log_total = log(group_sum(total, shared));
    if (item == 0) chosen[row] = logits[tokens[row]] - largest - log_total;
    for (int rank = 0; rank < top_logprobs[row]; rank++) {
        const Ranked top = group_best(own, shared);
        const int stripe = top.token % ITEMS;
        const Ranked next = group_best(best_after(logits, vocabulary, stripe + item * ITEMS, ITEMS * ITEMS, top), shared);
        if (item != stripe) continue;
        top_tokens[row * top_tokens_stride + rank] = top.token;
        top_values[row * top_tokens_stride + rank] = top.logit - largest - log_total;
        own = next;
    }
}
