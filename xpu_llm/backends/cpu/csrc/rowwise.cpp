// The ops that treat each token alone: embed, gather, pool, the norms, the elementwise ones, rope and store.
#include <cmath>

#include "activations.h"
#include "cache.h"
#include "linear.h"
#include "pool.h"

namespace xl {
namespace {

int read_code(const Matrix& table, const uint8_t* block, int64_t lane, int column) {
    if (table.encoding == Encoding::kFloat8E4M3 || table.encoding == Encoding::kFloat8E5M2) {
        return block[(column / 2 * kPanelRows + lane) * 2 + column % 2];
    }
    const auto plane = [&](int first_chunk, int width) {
        const int quad = column / 4;
        const int byte = block[(first_chunk + quad % width) * kChunkBytes + lane * 4 + column % 4];
        return byte >> quad / width * width & ((1 << width) - 1);
    };
    const int bits = static_cast<int>(table.bits), low = low_plane_width(bits);
    return plane(0, low) | (low < bits ? plane(low, bits - low) << low : 0);
}

void unpack_grouped_row(const Matrix& table, int64_t row, float* out) {
    const int64_t lane = row % kPanelRows;
    const uint8_t* group = table.data + row / kPanelRows * grouped_panel_bytes(table);
    for (int64_t first = 0; first < table.columns; first += table.group_size, group += group_bytes(table)) {
        const Half* header = reinterpret_cast<const Half*>(group) + lane;
        const float group_scale = load(header, 1)[0], minimum = table.has_minimum ? load(header + kPanelRows, 1)[0] : 0;
        const uint8_t* blocks = group + header_bytes(table.has_minimum);
        for (int i = 0; i < std::min(table.group_size, table.columns - first); ++i) {
            const uint8_t* block = blocks + i / kBlockColumns * table.bits * kChunkBytes;
            const int exponent = header->bits >> i / kBlockColumns % 2 * 8 & 0xFF;
            const float scale = table.encoding == Encoding::kMxfp4 ? ((Floats)splat(exponent << 23))[0] : group_scale;
            *out++ = scale * table.levels[read_code(table, block, lane, i % kBlockColumns)] + minimum;
        }
    }
}

template <typename Element>
void unpack_float_row(const Matrix& table, int64_t row, float* out) {
    const Element* panel = reinterpret_cast<const Element*>(table.data) + row / kPanelRows * kPanelRows * table.columns;
    for (int64_t i = 0; i < table.columns; ++i) out[i] = load(panel + i * kPanelRows + row % kPanelRows, 1)[0];
}

void scale_row(const float* x, float factor, int64_t width, float* out) {
    for (int64_t i = 0; i < width; i += kLanes) store(out + i, load(x + i, width - i) * factor, width - i);
}

void norm_stretch(const NormArgs& args, const float* x, float* out) {
    const int64_t width = args.width;
    Floats squares{};
    for (int64_t i = 0; i < width; i += kLanes) {
        const Floats value = load(x + i, width - i);
        squares = fma(value, value, squares);
    }
    const float mean_square = sum_lanes(squares) / static_cast<float>(width);
    const float scale = 1.0f / std::sqrt(mean_square + static_cast<float>(args.epsilon));
    for (int64_t i = 0; i < width; i += kLanes) {
        const Floats normed = load(x + i, width - i) * scale * load(args.weight + i, width - i);
        store(out + i, args.accumulate ? load(out + i, width - i) + normed : normed, width - i);
    }
}

void add_row(const float* x, int64_t width, float* out) {
    for (int64_t i = 0; i < width; i += kLanes) store(out + i, load(out + i, width - i) + load(x + i, width - i), width - i);
}

void layer_norm_row(const LayerNormArgs& args, const float* x, float* out) {
    const int64_t width = args.width;
    Floats sums{}, squares{};
    for (int64_t i = 0; i < width; i += kLanes) sums += load(x + i, width - i);
    const float mean = sum_lanes(sums) / static_cast<float>(width);
    for (int64_t i = 0; i < width; i += kLanes) {
        const Floats centred = load(x + i, width - i, mean) - mean;
        squares = fma(centred, centred, squares);
    }
    const float variance = sum_lanes(squares) / static_cast<float>(width);
    const float scale = 1.0f / std::sqrt(variance + static_cast<float>(args.epsilon));
    for (int64_t i = 0; i < width; i += kLanes) {
        const Floats normed = (load(x + i, width - i) - mean) * scale * load(args.weight + i, width - i);
        store(out + i, args.bias ? normed + load(args.bias + i, width - i) : normed, width - i);
    }
}

template <typename Args, typename Function>
void map_elements(Pool* pool, const Args& args, const Function& function) {
    pool->run(*args.count, [&](int64_t token, int) {
        const float* x = args.x[token];
        float* out = args.out[token];
        for (int64_t i = 0, width = args.width; i < width; i += kLanes) store(out + i, function(load(x + i, width - i)), width - i);
    });
}

void rotate(float* head, const float* cos_sin, int64_t half) {
    const auto turn = [&](int64_t i, auto lanes) {
        using Lanes = decltype(lanes);
        const Lanes cos = read<Lanes>(cos_sin + i), sin = read<Lanes>(cos_sin + half + i);
        const Lanes first = read<Lanes>(head + i), second = read<Lanes>(head + half + i);
        write(head + i, first * cos - second * sin);
        write(head + half + i, second * cos + first * sin);
    };
    int64_t i = 0;
    for (; i + kLanes <= half; i += kLanes) turn(i, Floats{});
    for (; i < half; ++i) turn(i, float{});  // faster than part of a vector
}

void rotate_neighbours(float* head, const float* cos_sin, int64_t half) {
    for (int64_t i = 0; i < half; ++i) {
        const float cos = cos_sin[i], sin = cos_sin[half + i], first = head[2 * i], second = head[2 * i + 1];
        head[2 * i] = first * cos - second * sin;
        head[2 * i + 1] = second * cos + first * sin;
    }
}

// The Walsh-Hadamard transform of `Ops.rope_store`.
void spread(float* head, int64_t dim) {
    const int64_t length = dim & -dim;
    for (int64_t step = 1; step < length; step *= 2) {
        for (float* low = head; low < head + dim; low += 2 * step) {
            const auto combine = [&](auto lanes) {
                for (int64_t i = 0; i < step; i += sizeof lanes / sizeof(float)) {
                    const auto a = read<decltype(lanes)>(low + i), b = read<decltype(lanes)>(low + step + i);
                    write(low + i, a + b);
                    write(low + step + i, a - b);
                }
            };
            step < kLanes ? combine(float{}) : combine(Floats{});
        }
    }
    scale_row(head, 1 / std::sqrt(static_cast<float>(length)), dim, head);
}

}  // namespace

XL_EXPORT void xl_embed(Pool* pool, const EmbedArgs* args) {
    const Matrix& table = args->table;
    pool->run(*args->count, [&](int64_t token, int) {
        const int64_t row = args->token_ids[token] - args->first;
        if (row < 0 || row >= table.rows) return;
        float* out = args->out + token * table.columns;
        if (has_super_blocks(table.encoding)) {
            unpack_super_block_row(table, row, out);
        } else if (table.group_size != 0) {
            unpack_grouped_row(table, row, out);
        } else {
            with_float_type(table.encoding, [&](auto element) { unpack_float_row<decltype(element)>(table, row, out); });
        }
        if (args->scale != 1) scale_row(out, static_cast<float>(args->scale), table.columns, out);
    });
}

XL_EXPORT void xl_gather_rows(Pool* pool, const GatherRowsArgs* args) {
    pool->run(*args->count, [&](int64_t row, int) {
        if (args->indices[row] < 0) return;
        const float* x = args->x[args->indices[row]];
        float* out = args->out + row * args->width;
        if (args->accumulate) return add_row(x, args->width, out);
        std::copy_n(x, args->width, out);
    });
}

XL_EXPORT void xl_pool_rows(Pool* pool, const PoolRowsArgs* args) {
    pool->run(*args->count, [&](int64_t row, int) {
        const int32_t start = args->starts[row], end = args->ends[row];
        float* out = args->out + row * args->width;
        std::fill_n(out, args->width, 0.0f);
        for (int32_t token = start; token < end; ++token) add_row(args->x[token], args->width, out);
        scale_row(out, 1.0f / static_cast<float>(std::max(end - start, 1)), args->width, out);
    });
}

XL_EXPORT void xl_gather_columns(Pool* pool, const GatherColumnsArgs* args) {
    pool->run(*args->count, [&](int64_t row, int) {
        const float* x = args->x + row * args->width;
        float* out = args->out + row * args->width;
        for (int64_t column = 0; column < args->width; ++column) out[column] = x[args->indices[column]];
    });
}

XL_EXPORT void xl_norm(Pool* pool, const NormArgs* args) {
    pool->run(*args->count, [&](int64_t token, int) {
        for (int64_t first = 0; first < args->stretches * args->width; first += args->width) {
            norm_stretch(*args, args->x[token] + first, args->out[token] + first);
        }
    });
}

XL_EXPORT void xl_layer_norm(Pool* pool, const LayerNormArgs* args) {
    pool->run(*args->count, [&](int64_t token, int) { layer_norm_row(*args, args->x[token], args->out[token]); });
}

XL_EXPORT void xl_activate(Pool* pool, const ActivateArgs* args) {
    map_elements(pool, *args, [activation = args->activation](Floats x) { return activate(activation, x); });
}

XL_EXPORT void xl_clamp(Pool* pool, const ClampArgs* args) {
    const Floats least = splat(args->bounds[0]), most = splat(args->bounds[1]);
    map_elements(pool, *args, [&](Floats x) { return x < least ? least : x > most ? most : x; });
}

XL_EXPORT void xl_gated_activation(Pool* pool, const GatedActivationArgs* args) {
    const int64_t width = args->width;
    pool->run(*args->count, [&](int64_t token, int) {
        const float *gates = args->gate[token], *up = args->up[token];
        float* out = args->out + token * width;
        if (args->has_one_gate) return scale_row(up, activate(args->activation, splat(*gates))[0], width, out);
        gate_row(args->activation, gates, up, width, out);
    });
}

XL_EXPORT void xl_scale(Pool* pool, const ScaleArgs* args) {
    const int64_t width = args->width;
    pool->run(*args->count, [&](int64_t token, int) {
        const float* x = args->x + token * width;
        if (args->has_one_weight) return scale_row(x, *args->weight, width, args->out + token * width);
        gate_row(Activation::kIdentity, args->weight, x, width, args->out + token * width);
    });
}

XL_EXPORT void xl_soft_cap(Pool* pool, const SoftCapArgs* args) {
    const int64_t width = args->width;
    pool->run(*args->count, [&](int64_t token, int) {
        float* row = args->logits + token * width;
        for (int64_t i = 0; i < width; i += kLanes) {
            store(row + i, soft_cap(load(row + i, width - i), static_cast<float>(args->cap)), width - i);
        }
    });
}

XL_EXPORT void xl_rope_store(Pool* pool, const RopeStoreArgs* args) {
    const int64_t dim = args->cache.head_dim, kv_heads = args->cache.heads, half = args->rope_width / 2;
    const int64_t group = args->query_heads / kv_heads, tokens = *args->count;
    with_cache_type(args->cache.encoding, [&](auto element) {
        const CacheView<decltype(element)> cache(args->cache);
        // Neighbouring tokens' keys share cache lines, so a task takes a tile's worth of tokens.
        const int64_t shares = std::min<int64_t>(kv_heads, pool->size());
        pool->run(ceil_div(tokens, kTileSlots) * shares, [&](int64_t task, int) {
            const int64_t first_token = task / shares * kTileSlots, share = task % shares;
            for (int64_t token = first_token; token < std::min(tokens, first_token + kTileSlots); ++token) {
                float* row = args->qkv[token];
                const float* cos_sin = args->cos_sin[args->positions[token]];
                for (int64_t head = kv_heads * share / shares; head < kv_heads * (share + 1) / shares; ++head) {
                    float* key = row + (args->query_heads + head) * dim;
                    for (int64_t i = 0; i < group + args->stores; ++i) {
                        float* vector = i < group ? row + (head * group + i) * dim : key;
                        (args->is_interleaved ? rotate_neighbours : rotate)(vector + args->rope_start, cos_sin, half);
                        if (args->scales_queries && i < group) scale_row(vector, cos_sin[2 * half], dim, vector);
                        if (std::is_same_v<decltype(element), Scaled> && !cache.is_latent()) spread(vector, dim);
                    }
                    if (args->stores) cache.put(head, args->slots[token], key, cache.is_latent() ? key : key + kv_heads * dim);
                }
            }
        });
    });
}

}  // namespace xl
