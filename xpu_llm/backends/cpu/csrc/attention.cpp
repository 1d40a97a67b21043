// Paged attention with a running softmax, for prompts and decoding alike.
//
// Keys are taken in spans at absolute positions, and every sum has one order: over dimensions for
// a score, over positions for an output. A hidden key adds exactly zero. So a query's result does
// not depend on the queries that share its tile, nor on how its prompt was cut into steps.
// With a cache of 16-bit integers, queries and weights are rounded likewise. That halves the multiplications.
#include <cmath>

#include "activations.h"
#include "cache.h"
#include "pool.h"

namespace xl {
namespace {

constexpr int kSpanTiles = 8;
constexpr int kSpan = kSpanTiles * kTileSlots;
// A query is one head of one token. A task's queries share each span while it is in the cache.
constexpr int kTaskQueries = 48;
constexpr int kTileQueries = 6;
constexpr int kLatentKeys = kVectorRegisters == 32 ? 4 : 2;

// As wide as the registers allow, and never narrower than a tile of keys.
constexpr int tile_vectors(int queries) {
    return kVectorRegisters == 32 || queries <= 2 ? 4 : kTileSlots / kLanes;
}
constexpr int64_t padded(int64_t head_dim) { return round_up(head_dim, 16); }

// Scaled queries, their outputs, and one span of gathered keys and values.
constexpr int64_t thread_scratch_bytes(int64_t head_dim) {
    return 2 * (kTaskQueries + kSpan) * padded(head_dim) * sizeof(float);
}

struct Query {
    Floats total;  // of the softmax weights so far, by lane
    float largest;
    int32_t first_position;
    int32_t last_position;
    float* out;
    float unit = 1;  // of its 16-bit integers
};

// With Pairs, both products take two 16-bit integers in a lane.
template <typename Element, bool Pairs>
class Task {
    using Vector = std::conditional_t<Pairs, Ints, Floats>;
    using Operand = std::conditional_t<Pairs, Short, float>;
    static constexpr int kTogether = Pairs ? 2 : 1;

public:
    Task(const AttentionArgs& args, int64_t sequence, int64_t head, uint8_t* scratch)
        : args_(args),
          cache_(args.cache),
          blocks_(args.block_tables + sequence * args.blocks_per_table),
          first_token_(args.query_starts[sequence]),
          head_(head),
          dim_(args.cache.head_dim),
          stride_(padded(dim_)),
          inputs_(reinterpret_cast<float*>(scratch)),
          outputs_(inputs_ + kTaskQueries * stride_),
          gathered_(reinterpret_cast<Element*>(outputs_ + kTaskQueries * stride_)) {}

    void run(int64_t first_query, int64_t count) {
        begin(first_query, count);
        const int64_t end = queries_[count - 1].last_position + 1;
        for (int64_t span = queries_[0].first_position / kSpan * kSpan; span < end; span += kSpan) {
            locate(span, end);
            for (int64_t first = 0; first < count; first += kTileQueries) {
                with_constant<kTileQueries>(std::min<int64_t>(kTileQueries, count - first),
                                            [&](auto queries) { attend<queries()>(first, span); });
            }
        }
        for (int64_t q = 0; q < count; ++q) {
            const float inverse = kLoadFactor<Element> / sum_lanes(queries_[q].total);
            for (int64_t i = 0; i < dim_; i += kLanes) {
                store(queries_[q].out + i, load(outputs_ + q * stride_ + i) * inverse, dim_ - i);
            }
        }
    }

private:
    void begin(int64_t first_query, int64_t count) {
        const int64_t heads = args_.query_heads, group = heads / args_.cache.heads;
        const float scale = static_cast<float>(args_.scale) * kLoadFactor<Element>;
        for (int64_t q = 0; q < count; ++q) {
            const int64_t token = first_token_ + (first_query + q) / group;
            const int64_t head = head_ * group + (first_query + q) % group;
            const float* input = args_.qkv[token] + head * dim_;
            const float unit = Pairs ? length_of(input, dim_) / kShortLength : 1;
            for (int64_t i = 0; i < dim_; i += kLanes) {
                store(input_of(q) + i, load(input + i, dim_ - i) * (Pairs ? reciprocal(unit) : scale));
                store(outputs_ + q * stride_ + i, Floats{});
            }
            const int32_t position = args_.positions[token];
            int32_t first = args_.window ? std::max<int64_t>(0, position - args_.window + 1) : 0;
            if (args_.is_chunked) first = position - position % args_.window;
            if (args_.spans) first = std::min(first, args_.spans[2 * token]);
            const int32_t last = args_.spans ? args_.spans[2 * token + 1] : position;
            // Finite, so that a span which is wholly hidden does not compute inf - inf.
            queries_[q] = {Floats{}, -1e30f, first, last, args_.out + (token * heads + head) * dim_, unit * scale};
            if (args_.sinks) queries_[q].total[0] = 1, queries_[q].largest = args_.sinks[head];
        }
    }

    Operand* input_of(int64_t query) const { return reinterpret_cast<Operand*>(inputs_) + query * stride_; }

    static float reciprocal(float unit) { return unit > 1e-30f ? 1 / unit : 0; }

    static XL_INLINE Vector load_operands(const Element* source, int64_t lanes = kLanes) {
        if constexpr (!Pairs) {
            return load(source, lanes);
        } else {
            Ints pairs{};
            std::memcpy(&pairs, source, std::min<int64_t>(lanes, kLanes) * sizeof(int32_t));
            return pairs;
        }
    }

    static XL_INLINE Vector add_product(Vector sum, Vector loaded, const Operand* operand) {
        if constexpr (Pairs) {
            return dot_shorts(sum, loaded, splat(read<int32_t>(operand)));
        } else {
            return fma(loaded, splat(*operand), sum);
        }
    }

    int64_t slot(int64_t position) const {
        const uint32_t index = position, size = args_.block_size;  // 32-bit division is faster
        return int64_t{blocks_[index / size]} * size + index % size;
    }

    // Finds the span's tiles. Those past the end repeat the last one, and those before the window the
    // first: their scores are hidden, but their blocks are others', and zero times their NaN is NaN.
    void locate(int64_t span, int64_t end) {
        const int64_t last_tile = (end - 1) / kTileSlots * kTileSlots;
        const int64_t first_tile = queries_[0].first_position / kTileSlots * kTileSlots;
        for (int tile = 0; tile < kSpanTiles; ++tile) {
            const int64_t position = span + tile * kTileSlots;
            const int64_t first_slot = slot(std::clamp(position, first_tile, last_tile));
            if (args_.block_size % kTileSlots == 0) take_tile(tile, cache_, head_, first_slot);
            // After its last span a thread most likely goes on to the next head.
            const bool goes_on = position + kSpan < end;
            const int64_t next_head = head_ + !goes_on;
            const int64_t next_slot = slot(goes_on ? position + kSpan : std::min(first_tile + position - span, last_tile));
            next_keys_[tile] = cache_.key(next_head, next_slot);
            if constexpr (kHasScales<Element>) {
                __builtin_prefetch(cache_.key_scale(next_head, next_slot), 0, 2);
                __builtin_prefetch(cache_.value_scale(next_head, next_slot), 0, 2);
            }
        }
        if (args_.block_size % kTileSlots != 0) gather(span, std::min<int64_t>(kSpan, end - span));
    }

    void take_tile(int tile, const CacheView<Element>& cache, int64_t head, int64_t slot) {
        keys_[tile] = cache.key(head, slot);
        values_[tile] = cache.value(head, slot);
        for (int i = 0; kHasScales<Element> && i < kTileSlots; i += kLanes) {
            store(key_scales_ + tile * kTileSlots + i, load(cache.key_scale(head, slot + i)));
            store(value_scales_ + tile * kTileSlots + i, load(cache.value_scale(head, slot + i)));
        }
    }

    // Blocks that are not whole tiles are copied into tiles first.
    void gather(int64_t span, int64_t count) {
        const CacheView<Element> copy(Cache{gathered_, args_.cache.encoding, args_.cache.planes, 1, kSpan, dim_});
        for (int64_t i = 0; i < count; ++i) {
            copy.copy_slots(0, i, cache_, head_, slot(std::max<int64_t>(span + i, queries_[0].first_position)), 1);
        }
        for (int tile = 0; tile < kSpanTiles; ++tile) take_tile(tile, copy, 0, tile * kTileSlots);
    }

    template <int Queries>
    __attribute__((noinline)) void attend(int64_t first, int64_t span) {
        constexpr int kVectors = tile_vectors(Queries);
        const int64_t keys = std::min<int64_t>(kSpan, queries_[first + Queries - 1].last_position + 1 - span);
        if (keys <= 0 || queries_[first].first_position >= span + kSpan) return;
        if (cache_.is_latent()) {
            for (int64_t key = 0; key < keys; key += kLatentKeys) score_latent<Queries>(first, key);
        } else {
            for (int64_t key = 0; key < keys; key += kVectors * kLanes) score<Queries, kVectors>(first, key);
        }
        weigh<Queries>(first, span, keys);
        int64_t d = 0;
        for (; d + kVectors * kLanes <= dim_; d += kVectors * kLanes) mix<Queries, kVectors>(first, keys, d, kLanes);
        for (; d + 2 * kLanes <= dim_; d += 2 * kLanes) mix<Queries, 2>(first, keys, d, kLanes);
        for (; d + kLanes <= dim_; d += kLanes) mix<Queries, 1>(first, keys, d, kLanes);
        if (d == dim_) return;
        // Loading part of a vector is slow, so the last one overlaps those before it where it can.
        if (d == 0) return mix<Queries, 1>(first, keys, 0, dim_);
        mix<Queries, 1>(first, keys, dim_ - kLanes, kLanes, d + kLanes - dim_);
    }

    static constexpr bool starts_line(int vector) { return vector * kLanes * kTogether * sizeof(Element) % kCacheLine == 0; }

    // Queries times keys. Meanwhile the values of the same keys are fetched.
    template <int Queries, int Vectors>
    XL_INLINE void score(int64_t first, int64_t first_key) {
        const Element* keys[Vectors];
        const Element* ahead[Vectors];
        XL_UNROLL for (int v = 0; v < Vectors; ++v) {
            const int64_t tile = first_key / kTileSlots + v * kLanes / kTileSlots;
            keys[v] = keys_[tile] + v * kLanes % kTileSlots * kTogether;
            ahead[v] = values_[tile];
        }
        Vector sums[Queries][Vectors] = {};
        const Operand* inputs = input_of(first);
        for (int64_t pair = 0; pair < dim_; pair += 2) {
            XL_UNROLL for (int64_t d = pair; d < pair + 2; d += kTogether) {
                Vector loaded[Vectors];
                XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                    if (v * kLanes % kTileSlots == 0 && (d - pair) * kTileSlots * sizeof(Element) % kCacheLine == 0) {
                        __builtin_prefetch(ahead[v] + d * kTileSlots, 0, 2);
                    }
                    loaded[v] = load_operands(keys[v] + d * kTileSlots);
                }
                XL_UNROLL for (int q = 0; q < Queries; ++q) {
                    XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                        sums[q][v] = add_product(sums[q][v], loaded[v], inputs + q * stride_ + d);
                    }
                }
            }
        }
        XL_UNROLL for (int q = 0; q < Queries; ++q) {
            XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                const int64_t key = first_key + v * kLanes;
                Floats scores = __builtin_convertvector(sums[q][v], Floats);
                if constexpr (Pairs) scores *= queries_[first + q].unit;
                store(weights_[q] + key, kHasScales<Element> ? scores * load(key_scales_ + key) : scores);
            }
        }
    }

    // The same for keys that lie as values do. They are so long that summing across lanes costs little.
    template <int Queries>
    XL_INLINE void score_latent(int64_t first, int64_t first_key) {
        const Element* keys = values_[first_key / kTileSlots] + first_key % kTileSlots * dim_;
        Floats sums[Queries][kLatentKeys] = {};
        const auto add = [&](int64_t d, int64_t lanes) __attribute__((always_inline)) {
            Floats loaded[kLatentKeys];
            XL_UNROLL for (int k = 0; k < kLatentKeys; ++k) loaded[k] = load(keys + k * dim_ + d, lanes);
            XL_UNROLL for (int q = 0; q < Queries; ++q) {
                const Floats input = load(inputs_ + (first + q) * stride_ + d);
                XL_UNROLL for (int k = 0; k < kLatentKeys; ++k) sums[q][k] = fma(loaded[k], input, sums[q][k]);
            }
        };
        int64_t d = 0;
        for (; d + kLanes <= dim_; d += kLanes) add(d, kLanes);
        if (d < dim_) add(d, dim_ - d);
        XL_UNROLL for (int q = 0; q < Queries; ++q) {
            XL_UNROLL for (int k = 0; k < kLatentKeys; ++k) {
                weights_[q][first_key + k] = sum_lanes(sums[q][k]) * (kHasScales<Element> ? key_scales_[first_key + k] : 1);
            }
        }
    }

    // Hides the keys that a query does not see, and returns its largest score so far.
    XL_INLINE float mask(const Query& query, float* scores, int64_t span, int64_t keys) const {
        for (int64_t key = 0; args_.cap != 0 && key < keys; key += kLanes) {
            store(scores + key, soft_cap(load(scores + key), static_cast<float>(args_.cap)));
        }
        if (query.first_position > span || query.last_position < span + kSpan - 1) {
            for (int64_t key = 0; key < keys; key += kLanes) {
                const Ints positions = lane_indices() + static_cast<int32_t>(span + key);
                const Ints visible = (positions >= query.first_position) & (positions <= query.last_position);
                store(scores + key, visible ? load(scores + key) : splat(-INFINITY));
            }
        }
        Floats largest = splat(query.largest);
        for (int64_t key = 0; key < keys; key += kLanes) largest = larger(load(scores + key), largest);
        return max_lanes(largest);
    }

    // Turns scores into softmax weights, and rescales what earlier spans left. Each step waits long for the one
    // before it, so the queries take it side by side.
    template <int Queries>
    XL_INLINE void weigh(int64_t first, int64_t span, int64_t keys) {
        float largest[Queries];
        for (int q = 0; q < Queries; ++q) largest[q] = mask(queries_[first + q], weights_[q], span, keys);
        for (int q = 0; q < Queries; ++q) {
            Query& query = queries_[first + q];
            if (!(largest[q] > query.largest)) continue;
            const Floats shrink = exp_nonpositive(splat(query.largest - largest[q]));
            float* output = outputs_ + (first + q) * stride_;
            for (int64_t d = 0; d < dim_; d += kLanes) store(output + d, load(output + d) * shrink);
            query.total *= shrink;
            query.largest = largest[q];
        }
        Floats totals[Queries], scaled_totals[Queries] = {};
        XL_UNROLL for (int q = 0; q < Queries; ++q) totals[q] = queries_[first + q].total;
        for (int64_t key = 0; key < keys; key += kLanes) {
            XL_UNROLL for (int q = 0; q < Queries; ++q) {
                const Floats weight = exp_nonpositive<Pairs>(load(weights_[q] + key) - queries_[first + q].largest);
                Floats scaled = kHasScales<Element> ? weight * load(value_scales_ + key) : weight;
                if constexpr (Pairs) scaled_totals[q] += scaled = weight == 0 ? weight : scaled;  // unwritten: NaN
                store(weights_[q] + key, scaled);
                totals[q] += weight;
            }
        }
        XL_UNROLL for (int q = 0; q < Queries; ++q) queries_[first + q].total = totals[q];
        if constexpr (!Pairs) return;
        // The integers sum to kShortLength, so that their product with the values fits in 32 bits.
        float inverses[Queries];
        XL_UNROLL for (int q = 0; q < Queries; ++q) {
            inverses[q] = reciprocal(weight_units_[q] = sum_lanes(scaled_totals[q]) * (1 / kShortLength));
        }
        for (int64_t key = 0; key < keys; key += kLanes) {
            XL_UNROLL for (int q = 0; q < Queries; ++q) store(rounded_[q] + key, load(weights_[q] + key) * inverses[q]);
        }
    }

    // Weights times values. Meanwhile the next span's keys are fetched.
    template <int Queries, int Vectors>
    XL_INLINE void mix(int64_t first, int64_t keys, int64_t first_dim, int64_t lanes, int32_t done_lanes = 0) {
        float* outputs = outputs_ + first * stride_ + first_dim;
        Vector sums[Queries][Vectors] = {};
        XL_UNROLL for (int q = 0; !Pairs && q < Queries; ++q) {
            XL_UNROLL for (int v = 0; v < Vectors; ++v) sums[q][v] = (Vector)load(outputs + q * stride_ + v * kLanes);
        }
        for (int64_t key = 0; key < keys;) {
            const Element* values = values_[key / kTileSlots] + first_dim * kTogether;
            const Element* ahead = next_keys_[key / kTileSlots] + first_dim * kTogether;
            const int64_t tile_end = std::min(keys, key + kTileSlots);
            for (; key < tile_end; key += kTogether, values += dim_ * kTogether, ahead += dim_ * kTogether) {
                Vector loaded[Vectors];
                XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                    if (starts_line(v)) __builtin_prefetch(ahead + v * kLanes * kTogether, 0, 2);
                    loaded[v] = load_operands(values + v * kLanes * kTogether, lanes);
                }
                XL_UNROLL for (int q = 0; q < Queries; ++q) {
                    const void* weights = Pairs ? static_cast<void*>(rounded_[q]) : weights_[q];
                    const Operand* weight = static_cast<const Operand*>(weights) + key;
                    XL_UNROLL for (int v = 0; v < Vectors; ++v) sums[q][v] = add_product(sums[q][v], loaded[v], weight);
                }
            }
        }
        XL_UNROLL for (int q = 0; q < Queries; ++q) {
            XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                float* output = outputs + q * stride_ + v * kLanes;
                const Floats sum = __builtin_convertvector(sums[q][v], Floats);
                const Floats mixed = Pairs ? fma(sum, splat(weight_units_[q]), load(output)) : sum;
                store(output, done_lanes == 0 ? mixed : lane_indices() < done_lanes ? load(output) : mixed);
            }
        }
    }

    const AttentionArgs& args_;
    const CacheView<Element> cache_;
    const int32_t* const blocks_;
    const int64_t first_token_, head_, dim_, stride_;
    float* const inputs_;
    float* const outputs_;
    Element* const gathered_;
    const Element* keys_[kSpanTiles];
    const Element* values_[kSpanTiles];
    const Element* next_keys_[kSpanTiles];
    Query queries_[kTaskQueries];
    alignas(kCacheLine) float weights_[kTileQueries][kSpan];
    alignas(kCacheLine) Short rounded_[kTileQueries][kSpan];
    float weight_units_[kTileQueries];
    alignas(kCacheLine) float key_scales_[kSpan];
    alignas(kCacheLine) float value_scales_[kSpan];
};

}  // namespace

XL_EXPORT int64_t xl_attention_scratch_bytes(int64_t threads, int64_t head_dim, int64_t sequences) {
    return threads * thread_scratch_bytes(head_dim) + (sequences + 1) * sizeof(int32_t);
}

XL_EXPORT void xl_attention(Pool* pool, const AttentionArgs* args) {
    const int64_t sequences = *args->sequence_count, kv_heads = args->cache.heads;
    if (sequences == 0) return;
    const int64_t group = args->query_heads / kv_heads;
    const auto queries_of = [&](int64_t s) { return (args->query_starts[s + 1] - args->query_starts[s]) * group; };
    // Smaller tasks where there would be fewer than threads, as for one user and few KV heads.
    const int64_t all_queries = args->query_starts[sequences] * args->query_heads;
    const int64_t task_queries = std::min<int64_t>(kTaskQueries, ceil_div(all_queries, pool->size()));

    const int64_t per_thread = thread_scratch_bytes(args->cache.head_dim);
    int32_t* task_starts = reinterpret_cast<int32_t*>(args->scratch + pool->size() * per_thread);
    task_starts[0] = 0;
    for (int64_t s = 0; s < sequences; ++s) {
        task_starts[s + 1] = task_starts[s] + kv_heads * ceil_div(queries_of(s), task_queries);
    }
    const auto run = [&](auto element, auto pairs) {
        pool->run(task_starts[sequences], [&](int64_t task, int thread) {
            const int64_t sequence = std::upper_bound(task_starts, task_starts + sequences, task) - task_starts - 1;
            const int64_t index = task - task_starts[sequence], queries = queries_of(sequence);
            const int64_t tasks_per_head = ceil_div(queries, task_queries);
            const int64_t first = index % tasks_per_head * task_queries;
            Task<decltype(element), pairs()>(*args, sequence, index / tasks_per_head, args->scratch + thread * per_thread)
                .run(first, std::min(task_queries, queries - first));
        });
    };
    if (args->cache.encoding == Encoding::kShorts && args->cache.planes == 2) return run(Short{}, std::true_type{});
    with_cache_type(args->cache.encoding, [&](auto element) { run(element, std::false_type{}); });
}

}  // namespace xl
