// From logits to tokens and log-probabilities. Top-k and top-p find their cut by bisection over
// the bits of a float, so nothing is sorted and equal values are kept or dropped together.
#include <cfloat>
#include <cmath>

#include "layout.h"
#include "pool.h"

namespace xl {
namespace {

constexpr int32_t kNoToken = -1;

constexpr int64_t padded(int64_t vocabulary) { return round_up(vocabulary, 16); }

// NaN unless every value is finite.
float largest_of(const float* values, int64_t count) {
    Floats largest = splat(-FLT_MAX), poison{};
    for (int64_t i = 0; i < count; i += kLanes) {
        const Floats value = load(values + i, count - i, -FLT_MAX);
        largest = larger(value, largest);
        poison += value * 0.0f;
    }
    return max_lanes(largest) + sum_lanes(poison);
}

// The largest magnitude, as a bit pattern, for which `holds` is true. It must be true at zero.
template <typename Predicate>
float bisect(Predicate holds) {
    uint32_t bits = 0;
    for (uint32_t bit = 1u << 30; bit != 0; bit >>= 1) {
        const uint32_t trial = bits | bit;
        if (trial < 0x7F800000 && holds(read<float>(&trial))) bits = trial;
    }
    return read<float>(&bits);
}

void add_bias(const SampleArgs& args, int64_t row, float* logits) {
    const int64_t first = row * args.bias_capacity;
    for (int64_t i = first; i < first + args.bias_count[row]; ++i) logits[args.bias_tokens[i]] += args.bias_values[i];
}

// Returns the largest logit that is left.
float apply_mask(const SampleArgs& args, int64_t row, float* logits) {
    const int64_t count = args.vocabulary;
    const uint32_t* mask = args.mask + row * (round_up(count, 32) / 32);
    float largest = -FLT_MAX;
    for (int64_t token = 0; token < count; ++token) {
        if (!(mask[token / 32] >> token % 32 & 1)) logits[token] = -INFINITY;
        largest = std::max(largest, logits[token]);
    }
    return largest;
}

void penalize(const SampleArgs& args, int64_t row, float* logits, int32_t* counts) {
    const int32_t* history = args.history + row * args.history_capacity;
    const int32_t length = args.history_length[row];
    constexpr int32_t kDone = -1;
    for (int32_t i = 0; i < length; ++i) counts[history[i]] = 0;
    for (int32_t i = args.prompt_length[row]; i < length; ++i) ++counts[history[i]];
    for (int32_t i = 0; i < length; ++i) {
        int32_t& count = counts[history[i]];
        if (count == kDone) continue;
        float& logit = logits[history[i]];
        const float repetition = args.repetition_penalty[row];
        logit = std::clamp(logit > 0 ? logit / repetition : logit * repetition, -FLT_MAX, FLT_MAX);
        if (count > 0) logit -= args.presence_penalty[row] + args.frequency_penalty[row] * static_cast<float>(count);
        count = kDone;
    }
}

float mass_from(const float* weights, int64_t width, float least) {
    Floats mass{};
    for (int64_t i = 0; i < width; i += kLanes) {
        const Floats weight = load(weights + i);
        mass += weight >= least ? weight : Floats{};
    }
    return sum_lanes(mass);
}

// The token at which the kept weights, in token order, pass `uniform` of their sum.
int32_t draw(const float* weights, int64_t count, float least, float uniform) {
    const auto kept = [&](int64_t i) { return weights[i] >= least ? weights[i] : 0.0f; };
    double total = 0;
    for (int64_t i = 0; i < count; ++i) total += kept(i);
    double mass = 0;
    for (int32_t token = 0; token < count; ++token) {
        mass += kept(token);
        if (mass > total * uniform) return token;
    }
    return kNoToken;
}

// The standard deviation of the finite values.
double deviation_of(const float* values, int64_t count) {
    double finite = 0, sum = 0, squares = 0;
    for (int64_t i = 0; i < count; ++i) {
        if (!std::isfinite(values[i])) continue;
        finite += 1;
        sum += values[i];
        squares += static_cast<double>(values[i]) * values[i];
    }
    return std::sqrt(std::max(0.0, squares / finite - sum / finite * (sum / finite)));
}

int32_t sample(const SampleArgs& args, int64_t row, float* values) {
    const int64_t count = args.vocabulary, width = padded(count);
    const float* logits = args.logits + row * count;
    float largest = largest_of(logits, count);
    if (std::isnan(largest)) return kNoToken;
    if (args.given_token[row] >= 0) return args.given_token[row];
    if (args.history_length[row] > 0 || args.bias_count[row] > 0 || args.has_mask[row]) {
        std::copy_n(logits, count, values);
        add_bias(args, row, values);
        penalize(args, row, values, reinterpret_cast<int32_t*>(values + width));
        logits = values;
        largest = args.has_mask[row] ? apply_mask(args, row, values) : largest_of(logits, count);
    }
    const float temperature = args.temperature[row];
    if (temperature == 0) return std::find(logits, logits + count, largest) - logits;

    // From here on `values` holds first each logit's gap below the largest, then its weight.
    for (int64_t i = 0; i < width; i += kLanes) store(values + i, largest - load(logits + i, count - i, -INFINITY));
    float widest_gap = INFINITY;
    if (const int32_t top_k = args.top_k[row]; top_k > 0 && top_k < count) {
        widest_gap = bisect([&](float gap) {
            Ints closer{};
            for (int64_t i = 0; i < width; i += kLanes) closer -= load(values + i) < gap;
            return sum_lanes(closer) < top_k;
        });
    }
    if (const float deviations = args.top_n_sigma[row]; deviations > 0) {
        widest_gap = std::min<double>(widest_gap, deviations * deviation_of(values, count));
    }
    for (int64_t i = 0; i < width; i += kLanes) {
        const Floats gap = load(values + i);
        store(values + i, gap <= widest_gap ? exp_nonpositive(-gap / temperature) : Floats{});
    }
    float least = args.min_p[row];
    if (args.top_p[row] < 1) {
        const float wanted = args.top_p[row] * mass_from(values, width, 0);
        const float cut = bisect([&](float weight) { return weight <= 1 && mass_from(values, width, weight) >= wanted; });
        least = std::max(least, cut);
    }
    return draw(values, count, least, args.uniform[row]);
}

// The `wanted` largest logits, best first; among equals, the lowest token first.
void select_top(const float* logits, int64_t count, int32_t wanted, int32_t* top) {
    int32_t held = 0;
    for (int32_t token = 0; token < count; ++token) {
        if (held == wanted && !(logits[token] > logits[top[held - 1]])) continue;
        if (held < wanted) ++held;
        int32_t place = held - 1;
        for (; place > 0 && logits[token] > logits[top[place - 1]]; --place) top[place] = top[place - 1];
        top[place] = token;
    }
}

}  // namespace

XL_EXPORT int64_t xl_sample_scratch_bytes(int64_t threads, int64_t vocabulary) {
    return threads * padded(vocabulary) * (sizeof(float) + sizeof(int32_t));
}

XL_EXPORT void xl_sample(Pool* pool, const SampleArgs* args) {
    pool->run(*args->count, [&](int64_t row, int thread) {
        uint8_t* scratch = args->scratch + xl_sample_scratch_bytes(thread, args->vocabulary);
        args->tokens[row] = sample(*args, row, reinterpret_cast<float*>(scratch));
    });
}

XL_EXPORT void xl_log_probabilities(Pool* pool, const LogProbabilitiesArgs* args) {
    const int64_t count = args->vocabulary;
    pool->run(*args->count, [&](int64_t row, int) {
        const int32_t top_logprobs = args->top_logprobs[row];
        if (top_logprobs < 0 || args->tokens[row] == kNoToken) return;
        const float* logits = args->logits + row * count;
        const float largest = largest_of(logits, count);
        Floats total{};
        for (int64_t i = 0; i < count; i += kLanes) total += exp_nonpositive(load(logits + i, count - i, -INFINITY) - largest);
        const float log_total = std::log(sum_lanes(total));
        args->chosen[row] = logits[args->tokens[row]] - largest - log_total;
        if (top_logprobs == 0) return;
        int32_t* top = args->top_tokens + row * args->max_logprobs;
        select_top(logits, count, top_logprobs, top);
        for (int32_t i = 0; i < top_logprobs; ++i) {
            args->top_values[row * args->max_logprobs + i] = logits[top[i]] - largest - log_total;
        }
    });
}

}  // namespace xl
