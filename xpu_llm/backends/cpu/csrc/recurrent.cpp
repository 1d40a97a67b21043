// The recurrent mixers: a causal convolution, then the gated delta rule or Mamba-2's scan.
//
// Prompts go token by token too, so a state does not depend on how they were cut into steps. A head's
// state is [strip of value dimensions][key dimension][within the strip]. Strips are independent, and
// one stays in the L1 cache while a sequence's tokens pass over it.
#include <cmath>

#include "activations.h"
#include "layout.h"
#include "pool.h"

namespace xl {
namespace {

constexpr int64_t kTaskChannels = 512;
constexpr int kStripVectors = 4;
constexpr int64_t kStripWidth = kStripVectors * kLanes;

void convolve_channels(const ConvolveArgs& args, int64_t sequence, int64_t begin, int64_t end) {
    const StateBatch& batch = args.batch;
    const int64_t channels = args.taps.rows, taps = args.taps.columns;
    const int64_t first = batch.query_starts[sequence], last = batch.query_starts[sequence + 1] - 1;
    const auto tail = [&](int64_t block) { return args.tails + block * (taps - 1) * channels; };
    const float* before = batch.sources[sequence] < 0 ? nullptr : tail(batch.sources[sequence]);
    const auto input = [&](int64_t token, int64_t channel) {
        if (token >= first) return load(args.x[token] + channel, end - channel);
        return before ? load(before + (token - first + taps - 1) * channels + channel, end - channel) : Floats{};
    };
    // The oldest first, since the target may be the source.
    const auto keep = [&](int64_t token, float* target) {
        for (int64_t row = 0; row < taps - 1; ++row) {
            for (int64_t c = begin; c < end; c += kLanes) {
                store(target + row * channels + c, input(token + row + 2 - taps, c), end - c);
            }
        }
    };
    const float* panels = reinterpret_cast<const float*>(args.taps.data);
    for (int64_t token = first; token <= last; ++token) {
        for (int64_t c = begin; c < end; c += kLanes) {
            const float* weights = panels + c / kPanelRows * kPanelRows * taps + c % kPanelRows;
            Floats sum = args.bias ? load(args.bias + c, end - c) : Floats{};
            for (int64_t tap = 0; tap < taps; ++tap) {
                sum = fma(load(weights + tap * kPanelRows), input(token + tap + 1 - taps, c), sum);
            }
            store(args.out + token * channels + c, activate(args.activation, sum), end - c);
        }
        if (batch.snapshots[token] >= 0) keep(token, tail(batch.snapshots[token]));
    }
    keep(last, tail(batch.targets[sequence]));
}

float inverse_length(const float* x, int64_t size) {
    Floats squares{};
    for (int64_t i = 0; i < size; i += kLanes) squares = fma(load(x + i, size - i), load(x + i, size - i), squares);
    return 1.0f / std::sqrt(sum_lanes(squares) + 1e-6f);
}

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

// Less than the bound changes nothing, and would fill the state with slow subnormal numbers.
float kept_share(float log_rate, float step) {
    const float exponent = -std::exp(log_rate) * step;
    return exponent < -40 ? 0 : std::exp(exponent);
}

// One token of one head.
struct DeltaToken {
    DeltaToken(const DeltaRuleArgs& args, int64_t token, int64_t head) {
        const int64_t heads = args.value_heads, key_width = args.key_heads * args.key_dim;
        const float* row = args.qkv + token * (2 * key_width + heads * args.value_dim);
        const float* rates = args.rates + token * 2 * heads + head;
        query = row + head / (heads / args.key_heads) * args.key_dim;
        key = query + key_width;
        value = row + 2 * key_width + head * args.value_dim;
        out = args.out + (token * heads + head) * args.value_dim;
        query_scale = inverse_length(query, args.key_dim) / std::sqrt(static_cast<float>(args.key_dim));
        key_scale = inverse_length(key, args.key_dim);
        write = sigmoid(splat(rates[0]))[0];
        decay = kept_share(args.decay[head], softplus(rates[heads] + args.decay[heads + head]));
    }

    const float *query, *key, *value;
    float* out;
    float query_scale, key_scale, write, decay;
};

struct ScanToken {
    ScanToken(const SelectiveScanArgs& args, int64_t token, int64_t head) {
        const int64_t heads = args.heads, key_width = args.groups * args.state_dim;
        const float* row = args.x + token * (heads * args.head_dim + 2 * key_width);
        value = row + head * args.head_dim;
        key = row + heads * args.head_dim + head / (heads / args.groups) * args.state_dim;
        query = key + key_width;
        out = args.out + (token * heads + head) * args.head_dim;
        step = softplus(args.steps[token][head] + args.decay[heads + head]);
        decay = kept_share(args.decay[head], step);
        skip = args.decay[2 * heads + head];
    }

    const float *query, *key, *value;
    float* out;
    float step, decay, skip;
};

// `width` is the strip's; as a constant, it makes the partial loads plain ones.
template <typename Token>
XL_INLINE void advance_strip(const Token& token, int64_t rows, int64_t first, int64_t width, const float* source,
                             float* target) {
    const auto vectors = [&](auto body) __attribute__((always_inline)) {
        XL_UNROLL for (int v = 0; v < kStripVectors; ++v) {
            if (v * kLanes < width) body(v, width - v * kLanes);
        }
    };
    constexpr bool kIsDelta = std::is_same_v<Token, DeltaToken>;
    const auto value = [&](int v, int64_t count) { return load(token.value + first + v * kLanes, count); };
    Floats changes[kStripVectors] = {}, outputs[kStripVectors] = {};
    if constexpr (kIsDelta) {
        Floats held[kStripVectors] = {};
        for (int64_t row = 0; row < rows; ++row) {
            const Floats key = splat(token.key[row]);
            vectors([&](int v, int64_t count) { held[v] = fma(load(source + row * width + v * kLanes, count), key, held[v]); });
        }
        vectors([&](int v, int64_t count) {
            changes[v] = (value(v, count) - held[v] * (token.decay * token.key_scale)) * (token.write * token.key_scale);
        });
    } else {
        vectors([&](int v, int64_t count) { changes[v] = value(v, count) * token.step; });
    }
    const Floats decay = splat(token.decay);
    for (int64_t row = 0; row < rows; ++row) {
        const Floats key = splat(token.key[row]), query = splat(token.query[row]);
        vectors([&](int v, int64_t count) {
            const int64_t at = row * width + v * kLanes;
            // The next strip, which decoding reads from memory.
            if (v * kLanes * sizeof(float) % kCacheLine == 0) __builtin_prefetch(source + rows * width + at, 0, 2);
            const Floats state = fma(key, changes[v], load(source + at, count) * decay);
            store(target + at, state, count);
            outputs[v] = fma(state, query, outputs[v]);
        });
    }
    vectors([&](int v, int64_t count) {
        if constexpr (kIsDelta) {
            store(token.out + first + v * kLanes, outputs[v] * token.query_scale, count);
        } else {
            store(token.out + first + v * kLanes, fma(value(v, count), splat(token.skip), outputs[v]), count);
        }
    });
}

template <typename Token, typename Args>
void advance_head(const Args& args, int64_t heads, int64_t rows, int64_t columns, int64_t task) {
    const StateBatch& batch = args.batch;
    const int64_t sequence = task / heads, head = task % heads;
    for (int64_t first = 0; first < columns; first += kStripWidth) {
        const int64_t width = std::min(kStripWidth, columns - first);
        const auto strip = [&](int64_t block) { return args.states + ((block * heads + head) * columns + first) * rows; };
        float* const target = strip(batch.targets[sequence]);
        if (batch.sources[sequence] < 0) std::fill_n(target, rows * width, 0.0f);
        const float* source = batch.sources[sequence] < 0 ? target : strip(batch.sources[sequence]);
        for (int64_t token = batch.query_starts[sequence]; token < batch.query_starts[sequence + 1]; ++token) {
            const Token inputs(args, token, head);
            if (width == kStripWidth) {
                advance_strip(inputs, rows, first, kStripWidth, source, target);
            } else {
                advance_strip(inputs, rows, first, width, source, target);
            }
            source = target;
            if (batch.snapshots[token] >= 0) std::copy_n(target, rows * width, strip(batch.snapshots[token]));
        }
    }
}

}  // namespace

XL_EXPORT void xl_convolve(Pool* pool, const ConvolveArgs* args) {
    const int64_t channels = args->taps.rows, sequences = *args->batch.sequence_count;
    // Sequences are the fastest axis here, so that each thread gets its share of a long prompt.
    pool->run(ceil_div(channels, kTaskChannels) * sequences, [&](int64_t task, int) {
        const int64_t begin = task / sequences * kTaskChannels;
        convolve_channels(*args, task % sequences, begin, std::min(begin + kTaskChannels, channels));
    });
}

XL_EXPORT void xl_delta_rule(Pool* pool, const DeltaRuleArgs* args) {
    pool->run(*args->batch.sequence_count * args->value_heads, [&](int64_t task, int) {
        advance_head<DeltaToken>(*args, args->value_heads, args->key_dim, args->value_dim, task);
    });
}

XL_EXPORT void xl_selective_scan(Pool* pool, const SelectiveScanArgs* args) {
    pool->run(*args->batch.sequence_count * args->heads, [&](int64_t task, int) {
        advance_head<ScanToken>(*args, args->heads, args->state_dim, args->head_dim, task);
    });
}

}  // namespace xl
