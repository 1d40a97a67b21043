// From a router's logits to the weights of each token's experts.
#include <cmath>

#include "activations.h"
#include "pool.h"

namespace xl {
namespace {

// Among equal keys the lowest index is the best.
struct Ranked {
    bool beats(Ranked other) const { return key > other.key || (key == other.key && index < other.index); }

    float key;
    int64_t index;
};

// The last of the best `kept`. No key may be NaN.
template <typename Key>
Ranked last_kept(int64_t count, int64_t kept, const Key& key) {
    Ranked last{INFINITY, -1};
    for (int64_t rank = 0; rank < kept; ++rank) {
        Ranked best{-INFINITY, count};
        for (int64_t index = 0; index < count; ++index) {
            const Ranked own{key(index), index};
            if (own.beats(best) && last.beats(own)) best = own;
        }
        last = best;
    }
    return last;
}

void keep_best_groups(const RouteArgs& args, float* keys) {
    const int64_t size = args.experts / args.groups;
    const auto best_two = [&](int64_t group) {
        float first = -INFINITY, second = -INFINITY;
        for (const float* key = keys + group * size; key < keys + (group + 1) * size; ++key) {
            second = std::max(second, std::min(first, *key));
            first = std::max(first, *key);
        }
        return first + second;
    };
    const Ranked last = last_kept(args.groups, args.kept_groups, best_two);
    for (int64_t group = 0; group < args.groups; ++group) {
        if (last.beats({best_two(group), group})) std::fill_n(keys + group * size, size, -INFINITY);
    }
}

void route_token(const RouteArgs& args, const float* logits, float* out) {
    const int64_t experts = args.experts;
    const float scale = static_cast<float>(args.logit_scale);
    float largest = -INFINITY, total = 1;
    const auto share = [&](Floats x) {
        return args.uses_softmax ? exp_nonpositive((x - largest) * scale) / total : sigmoid(x * scale);
    };
    if (args.uses_softmax) {
        largest = *std::max_element(logits, logits + experts);
        Floats all{};
        for (int64_t i = 0; i < experts; i += kLanes) all += share(load(logits + i, experts - i, -INFINITY));
        total = sum_lanes(all);
    }
    // `out` first holds the keys. A NaN ranks above all others, so that it spoils its token.
    for (int64_t i = 0; i < experts; i += kLanes) {
        Floats keys = load(logits + i, experts - i);
        if (args.offsets) keys = share(keys) + load(args.offsets + i, experts - i);
        store(out + i, keys == keys ? keys : splat(INFINITY), experts - i);
    }
    if (args.kept_groups < args.groups) keep_best_groups(args, out);
    const Ranked last = last_kept(experts, args.active, [&](int64_t expert) { return out[expert]; });
    float kept = 0;
    for (int64_t expert = 0; expert < experts; ++expert) {
        if (last.beats({out[expert], expert})) {
            out[expert] = -INFINITY;
        } else {
            kept += out[expert] = share(splat(logits[expert]))[0];
        }
    }
    const float factor = static_cast<float>(args.factor) / (args.renormalizes ? kept + static_cast<float>(args.epsilon) : 1);
    for (int64_t expert = 0; expert < experts; ++expert) {
        if (out[expert] != -INFINITY) out[expert] *= args.scales ? factor * args.scales[expert] : factor;
    }
}

}  // namespace

XL_EXPORT void xl_route(Pool* pool, const RouteArgs* args) {
    pool->run(*args->count, [&](int64_t token, int) {
        route_token(*args, args->x + token * args->experts, args->out + token * args->experts);
    });
}

}  // namespace xl
