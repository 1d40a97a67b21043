// Flash attention over the paged cache. A work-group has QUERIES rows of one sequence and one KV head, and
// takes ITEMS keys at a time. A work-item first scores one key, and then sums DIMS dimensions of the values.
//
// The context is cut into parts at fixed positions: 16 of one tile of keys, 16 of two, 16 of four and so on.
// Each part is summed by itself, and the parts are folded in order. So a query gets the same bits whether
// one work-group takes all its parts, or each part has its own (SPLIT). In that case a launch ATTENDS, or
// MERGES, or does both: then the work-group that ends last merges.
#include "cache.h"
#include "rotation.h"
#if DPAS
#include "matrix_unit.h"
#endif

#define RUNS ((HEAD_DIM + 15) / 16)
#define DIMS ((HEAD_DIM + ITEMS - 1) / ITEMS)
// The registers take only so many of a long head's dimensions at a time.
#define DIMS_AT_ONCE (DIMS <= 4 ? DIMS : 2 - DIMS % 2)
#define PIECES ((HEAD_DIM + 255) / 256)
#define SLICE ((HEAD_DIM + 8 * PIECES - 1) / (8 * PIECES))
#define FIRST_VISIBLE(position) (CHUNKED ? (position) - (position) % window : max(0, (position) - (window - 1)))
#if SPANS
#define OLDEST(token) min(FIRST_VISIBLE(positions[token]), spans[2 * (token)])
#define NEWEST(token) spans[2 * (token) + 1]
#else
#define OLDEST(token) FIRST_VISIBLE(positions[token])
#define NEWEST(token) positions[token]
#endif
#define EIGHTS (QUERIES / 8)
#define PARTS_PER_SIZE 16
#define PART_FLOATS (HEAD_DIM + 2)  // a query's sums, its largest score and its total weight
#define NO_SCORE (-1e30f)           // finite, so that a part with no visible key changes nothing
// The registers hold only so much of a key, and less if it must be converted.
#if RUNS <= 8 && CACHES_OPERANDS
#define SOME_RUNS UNROLLED
#else
#define SOME_RUNS OVERLAPPED
#endif

INLINE int part_of(int tile) {
    const int doublings = 31 - clz(tile / PARTS_PER_SIZE + 1);
    return PARTS_PER_SIZE * doublings + ((tile - PARTS_PER_SIZE * ((1 << doublings) - 1)) >> doublings);
}

INLINE int first_tile_of(int part) {
    return ((PARTS_PER_SIZE + part % PARTS_PER_SIZE) << part / PARTS_PER_SIZE) - PARTS_PER_SIZE;
}

// What is left of a sum when its largest score rises.
INLINE float shrinking(float largest, float new_largest) {
    return largest == new_largest ? 1 : exp2(largest - new_largest);
}

// The factors of the sums so far, and of a part's.
INLINE float2 fold(float *largest, float *weight, float part_largest, float part_weight) {
    const float both = fmax(*largest, part_largest);
    const float2 factors = (float2)(shrinking(*largest, both), shrinking(part_largest, both));
    *largest = both;
    *weight = fma(*weight, factors.x, part_weight * factors.y);
    return factors;
}

// Eight rows lie side by side in local memory. `multiply` adds their products with a column of 16.
#if DPAS
typedef ushort8 Eight;
typedef ushort16 Column;
#define OPERAND_OF(value) TO(OPERAND, value).bits

INLINE float8 multiply(local const Eight *rows, Column column, float8 sums) {
    rows += get_sub_group_local_id() * (16 / LANES);
#if LANES == 8
    return dpas_floats(as_int8(upsample(rows[1], rows[0])), as_int8(column), sums);
#else
    return dpas_floats(as_short8(rows[0]), as_int8(column), sums);
#endif
}
#else
typedef float8 Eight;
typedef float16 Column;
#define OPERAND_OF(value) (value)

INLINE float8 multiply(local const Eight *rows, Column column, float8 sums) {
    INNERMOST for (int k = 0; k < 16; k++) sums = fma(rows[k], (float8)column[k], sums);
    return sums;
}
#endif

#if DPAS && CACHES_OPERANDS
#define CACHED(element, scale) (element).bits
#else
#define CACHED(element, scale) OPERAND_OF(SCALED ? as_number(element) * (scale) : as_number(element))
#endif

// With `gate`, the result is multiplied by its sigmoid. It may also be prepared for the next product.
kernel void attention(global const int *sequence_count, global const int *query_starts, global const int *positions,
                      global const int *spans, global const int *block_tables, int block_tables_stride, int block_size,
                      global const qkv_t *qkv, int qkv_stride, int kv_heads, int group, int window, float scale,
                      float cap, global const cache_t *cache, int cache_slots, global float *parts, int most_parts,
                      global int *counters, global const float *sinks,
                      global const qkv_t *gate, global out_t *out, int out_stride,
                      global uchar *next_blocks, global float *next_scales, global float *next_sums, int next_tile,
                      global const float *next_column_scales, float next_zero) {
    local Eight queries[EIGHTS][RUNS * 16], weights[EIGHTS][ITEMS];
    local float scores[QUERIES][ITEMS + 4];  // padded, so that rows start in different banks
    local float8 maxima[EIGHTS], kept[EIGHTS], added[EIGHTS];
    local float8 totals[SPLIT ? 1 : EIGHTS * DIMS][SPLIT ? 1 : ITEMS];
    local int newest_keys[QUERIES], first_floats[QUERIES], tile_slots[ITEMS], is_last;
    local float value_scales[ITEMS];
#if SPANS
    local uint reaches[QUERIES];
#endif
    const int item = get_local_id(0), kv_head = get_group_id(1);

    // Sequence s has the work-groups from query_starts[s] * group / QUERIES + s on, which leaves a few idle.
    int sequence = 0;
    for (int end = *sequence_count; end - sequence > 1;) {
        const int middle = (sequence + end) / 2;
        if (query_starts[middle] * group / QUERIES + middle <= (int)get_group_id(0)) sequence = middle;
        else end = middle;
    }
    const int sequence_row = query_starts[sequence] * group;  // rows count the group's heads, token by token
    const int first_row = sequence_row + (get_group_id(0) - sequence_row / QUERIES - sequence) * QUERIES;
    const int last_row = min(first_row + QUERIES, query_starts[sequence + 1] * group) - 1;
    if (last_row < first_row) return;
#define TOKEN(r) (min(first_row + (r), last_row) / group)
#define HEAD(r) (kv_head * group + min(first_row + (r), last_row) % group)
#define FIRST_FLOAT(r) ((TOKEN(r) * kv_heads * group + HEAD(r)) * most_parts * PART_FLOATS)  // of a row's parts
#define FIRST_SCORE(r) (sinks ? sinks[HEAD(r)] * M_LOG2E_F : NO_SCORE)  // a sink is a part of its own

    const int oldest = OLDEST(TOKEN(0)), newest = NEWEST(TOKEN(QUERIES));
    const int first_part = part_of(oldest / ITEMS), last_part = part_of(newest / ITEMS);
    const int own_part = first_part + get_group_id(2);
    if (own_part > last_part) return;

#if ATTENDS
    for (int i = item; i < QUERIES * RUNS * 16; i += ITEMS) {
        const int r = i / (RUNS * 16), dim = i % (RUNS * 16);
        const float query = dim < HEAD_DIM ? as_number(qkv[(size_t)TOKEN(r) * qkv_stride + HEAD(r) * HEAD_DIM + dim]) : 0;
#if DPAS
        ((local ushort *)&queries[r / 8][dim])[r % 8] = OPERAND_OF(query);
#else
        ((local float *)&queries[r / 8][dim])[r % 8] = query;
#endif
    }
    if (item < QUERIES) newest_keys[item] = NEWEST(TOKEN(item)), first_floats[item] = FIRST_FLOAT(item);
#if SPANS
    if (item < QUERIES) reaches[item] = NEWEST(TOKEN(item)) + 1 - OLDEST(TOKEN(item));
#endif
#if !SPLIT
    UNROLLED for (int i = 0; i < EIGHTS * DIMS; i++) totals[i][item] = 0;
    float all_largest = FIRST_SCORE(item), all_weight = sinks ? 1 : 0;
#endif
    barrier(CLK_LOCAL_MEM_FENCE);

    global const cache_t *keys = cache + kv_head * HEAD_ELEMENTS(cache_slots);
    global const cache_t *values = keys + (LATENT ? 0 : kv_heads) * HEAD_ELEMENTS(cache_slots);
    block_tables += (size_t)sequence * block_tables_stride;
    for (int part = own_part; part <= (SPLIT ? own_part : last_part); part++) {
        float8 sums[EIGHTS][DIMS];
        UNROLLED for (int i = 0; i < EIGHTS * DIMS; i++) sums[i / DIMS][i % DIMS] = 0;
        float largest = NO_SCORE, weight = 0;  // of the row with this work-item's number
        const int end_tile = min(first_tile_of(part + 1), newest / ITEMS + 1);
        for (int tile = max(first_tile_of(part), oldest / ITEMS); tile < end_tile; tile++) {
            const int position = tile * ITEMS + item, held = clamp(position, oldest, newest);
            const int slot = block_tables[held / block_size] * block_size + held % block_size;
            tile_slots[item] = slot;
            if (SCALED) value_scales[item] = as_number(SCALES_OF(values, cache_slots)[slot]);

            float8 own[EIGHTS];
            UNROLLED for (int e = 0; e < EIGHTS; e++) own[e] = 0;
            global const cache_t *key = keys + (size_t)slot * HEAD_DIM;
            SOME_RUNS for (int run = 0; run < RUNS; run++) {
                Column column;
#if HEAD_DIM % 16
                UNROLLED for (int k = 0; k < 16; k++)
                    column[k] = 16 * run + k < HEAD_DIM ? CACHED(key[min(16 * run + k, HEAD_DIM - 1)], 1) : 0;
#else
                typedef ALIGNED_RUN(cache_t) Run;
                const Run elements = ((global const Run *)key)[run];
                INNERMOST for (int k = 0; k < 16; k++) column[k] = CACHED(elements.at[k], 1);
#endif
                UNROLLED for (int e = 0; e < EIGHTS; e++) own[e] = multiply(&queries[e][16 * run], column, own[e]);
            }
            const float key_scale = SCALED ? as_number(SCALES_OF(keys, cache_slots)[slot]) * scale : scale;
            UNROLLED for (int r = 0; r < QUERIES; r++) {
                float score = own[r / 8][r % 8] * key_scale;
                if (CAPPED) score = cap * tanh(score / cap);
#if SPANS
                const uint reach = reaches[r];
#else
                const uint reach = CHUNKED ? newest_keys[r] % window + 1 : window;
#endif
                const bool is_visible = (uint)(newest_keys[r] - position) < reach;
                scores[r][item] = own[r / 8][r % 8] = is_visible ? score * M_LOG2E_F : -INFINITY;
            }
            barrier(CLK_LOCAL_MEM_FENCE);

            if (item < QUERIES) {
                float4 best = largest;
                UNROLLED for (int k = 0; k < ITEMS / 4; k++) best = fmax(best, vload4(k, scores[item]));
                const float new_largest = fmax(fmax(best.x, best.y), fmax(best.z, best.w));
                const float factor = shrinking(largest, new_largest);
                ((local float *)kept)[item] = factor;
                ((local float *)maxima)[item] = largest = new_largest;
                weight *= factor;
            }
            barrier(CLK_LOCAL_MEM_FENCE);

            UNROLLED for (int e = 0; e < EIGHTS; e++) {
                const float8 powers = exp2(own[e] - maxima[e]);
                Eight operands;
                UNROLLED for (int r = 0; r < 8; r++) {
                    operands[r] = OPERAND_OF(powers[r]);
                    scores[8 * e + r][item] = powers[r];
                }
                weights[e][item] = operands;
                UNROLLED for (int d = 0; d < DIMS; d++) sums[e][d] *= kept[e];
            }
            barrier(CLK_LOCAL_MEM_FENCE);

            if (item < QUERIES) {
                float4 total = 0;
                UNROLLED for (int k = 0; k < ITEMS / 4; k++) total += vload4(k, scores[item]);
                weight += (total.x + total.y) + (total.z + total.w);
            }
            UNROLLED for (int done = 0; done < DIMS; done += DIMS_AT_ONCE)
            ROLLED for (int first = 0; first < ITEMS; first += 16) {
                Column columns[DIMS_AT_ONCE];
                UNROLLED for (int k = 0; k < 16; k++) {
                    global const cache_t *value = values + (size_t)tile_slots[first + k] * HEAD_DIM;
                    // A key that stands in for one outside the context has no weight, but may be infinite.
                    const bool is_held = (uint)(tile * ITEMS + first + k - oldest) <= (uint)(newest - oldest);
#if DIMS == DIMS_AT_ONCE && HEAD_DIM == DIMS * ITEMS && (DIMS & (DIMS - 1)) == 0
                    typedef struct __attribute__((aligned(DIMS * sizeof(cache_t)))) { cache_t at[DIMS]; } Dims;
                    const Dims elements = ((global const Dims *)value)[item];
#define VALUE(d) elements.at[d]
#else
#define VALUE(d) value[min(item * DIMS + d, HEAD_DIM - 1)]
#endif
                    UNROLLED for (int d = 0; d < DIMS_AT_ONCE; d++) {
                        const cache_t element = VALUE(done + d);
                        columns[d][k] = is_held ? CACHED(element, value_scales[first + k]) : 0;
                    }
                }
                UNROLLED for (int i = 0; i < EIGHTS * DIMS_AT_ONCE; i++) {
                    const int e = i / DIMS_AT_ONCE, d = i % DIMS_AT_ONCE;
                    sums[e][done + d] = multiply(&weights[e][first], columns[d], sums[e][done + d]);
                }
            }
            barrier(CLK_LOCAL_MEM_FENCE);
        }

#if SPLIT
        UNROLLED for (int r = 0; r < QUERIES; r++) {
            // Rows past the last repeat it. With a long head, skipping them makes the compiler spill.
            const bool is_own = first_row + r <= last_row;
            if (DIMS <= 4 && !is_own) break;
            global float *own = parts + first_floats[r] + part * PART_FLOATS;
            UNROLLED for (int d = 0; d < DIMS; d++)
                if (item * DIMS + d < HEAD_DIM) own[item * DIMS + d] = sums[r / 8][d][r % 8];
            if (item == r && is_own) vstore2((float2)(largest, weight), 0, own + HEAD_DIM);
        }
#else
        if (item < QUERIES) {
            const float2 factors = fold(&all_largest, &all_weight, largest, weight);
            ((local float *)kept)[item] = factors.x;
            ((local float *)added)[item] = factors.y;
            ((local float *)maxima)[item] = all_weight;  // read after the last part
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLLED for (int i = 0; i < EIGHTS * DIMS; i++)
            totals[i][item] = fma(totals[i][item], kept[i / DIMS], sums[i / DIMS][i % DIMS] * added[i / DIMS]);
        barrier(CLK_LOCAL_MEM_FENCE);  // Intel's CPU runtime miscounts the parts if this is after the loop
#endif
    }
#endif

#if SPLIT && ATTENDS && MERGES
    work_group_barrier(CLK_GLOBAL_MEM_FENCE, memory_scope_device);
    if (item == 0) {
        global atomic_int *ended = (global atomic_int *)counters + get_group_id(0) * kv_heads + kv_head;
        is_last = atomic_fetch_add_explicit(ended, 1, memory_order_acq_rel, memory_scope_device) == last_part - first_part;
    }
    work_group_barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE, memory_scope_device);
    if (!is_last) return;
#endif

#if MERGES
    // Now eight work-items share a row.
#define DIM(d) (HEAD_DIM % (8 * PIECES) ? min(first_dim + d, HEAD_DIM - 1) : first_dim + d)
    ROLLED for (int turn = 0; turn < PIECES * 8 * QUERIES / ITEMS; turn++) {
        const int r = (turn / PIECES * ITEMS + item) / 8, first_dim = (turn % PIECES * 8 + item % 8) * SLICE;
        float mixed[SLICE], weight = 0;
#if SPLIT
        float largest = FIRST_SCORE(r);
        if (sinks) weight = 1;
        UNROLLED for (int d = 0; d < SLICE; d++) mixed[d] = 0;
        global const float *own = parts + FIRST_FLOAT(r) + first_part * PART_FLOATS;
        ROLLED for (int part = first_part; part <= last_part; part++, own += PART_FLOATS) {
            const float2 factors = fold(&largest, &weight, own[HEAD_DIM], own[HEAD_DIM + 1]);
            UNROLLED for (int d = 0; d < SLICE; d++) mixed[d] = fma(mixed[d], factors.x, own[DIM(d)] * factors.y);
        }
#else
        weight = ((local float *)maxima)[r];
        UNROLLED for (int d = 0; d < SLICE; d++)
            mixed[d] = ((local float *)&totals[r / 8 * DIMS + DIM(d) % DIMS][DIM(d) / DIMS])[r % 8];
#endif
        global out_t *results = out + (size_t)TOKEN(r) * out_stride + HEAD(r) * HEAD_DIM;
        global const qkv_t *gates = gate + (size_t)TOKEN(r) * qkv_stride + HEAD(r) * HEAD_DIM;
        UNROLLED for (int d = 0; d < SLICE; d++) mixed[d] = ROUNDED(out_t, mixed[d] / weight);
        if (gate) {
            UNROLLED for (int d = 0; d < SLICE; d++) mixed[d] *= sigmoid_of(as_number(gates[DIM(d)]));
        }
        UNROLLED for (int d = 0; d < SLICE; d++)
            if (first_row + r <= last_row && DIM(d) == first_dim + d) results[first_dim + d] = TO(out_t, mixed[d]);
    }
#if NEXT_GROUP  // fusion.py sees to it that these rows are whole groups
    local Exchange exchange;
    barrier(CLK_GLOBAL_MEM_FENCE);
    const Prepared next = {next_blocks, next_scales, next_sums, next_tile};
    const int columns = kv_heads * group * HEAD_DIM, stretches = (last_row - first_row + 1) * HEAD_DIM / NEXT_GROUP;
    ROLLED for (int done = 0; done < stretches; done += TEAMS) {
        const int stretch = done + OWN_TEAM, r = stretch * NEXT_GROUP / HEAD_DIM;
        const int own = (HEAD(r) * HEAD_DIM + stretch * NEXT_GROUP % HEAD_DIM) / NEXT_GROUP;
        const float8 eight = scaled_eight(out + (size_t)TOKEN(r) * out_stride, next_column_scales, columns, own);
        prepare_group(stretch < stretches, eight, columns, own, TOKEN(r), next_zero, next, &exchange);
    }
#elif HEAD_DIM % BLOCK == 0
    if (!next_blocks) return;
    barrier(CLK_GLOBAL_MEM_FENCE);
    const Prepared next = {next_blocks, next_scales, next_sums, next_tile};
    for (int i = item; i < (last_row - first_row + 1) * (HEAD_DIM / BLOCK); i += ITEMS) {
        const int r = i / (HEAD_DIM / BLOCK), block = HEAD(r) * (HEAD_DIM / BLOCK) + i % (HEAD_DIM / BLOCK);
        prepare_block(out + (size_t)TOKEN(r) * out_stride, kv_heads * group * HEAD_DIM, block, TOKEN(r), next);
    }
#endif
#endif
}
