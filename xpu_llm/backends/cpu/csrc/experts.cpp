// A mixture of experts. A pair is a token and one of its experts; pairs are sorted by expert, so that
// each expert's weights are read once. A token's experts are added best first, whatever its batch.
#include <cmath>

#include "activations.h"
#include "layout.h"
#include "linear.h"
#include "pool.h"

namespace xl {
namespace {

constexpr int32_t kElsewhere = -1;  // another rank holds the pair's expert

// The scratch. With a null start it only counts its bytes.
struct Workspace {
    Workspace(uint8_t* start, int64_t pairs, int64_t experts, int64_t hidden, int64_t width) : start(start) {
        take(weights, pairs);
        take(choices, 2 * pairs);
        places = choices + (start ? pairs : 0);
        take(ends, experts);
        take(slabs, pairs);
        take(rows, pairs * hidden);
        take(projected, pairs * 2 * width);
        take(activated, pairs * width);
        take(rounded, xl_linear_scratch_bytes(pairs, std::max(hidden, width)));
    }

    template <typename Element>
    void take(Element*& array, int64_t count) {
        array = start ? reinterpret_cast<Element*>(start + bytes) : nullptr;
        bytes += round_up(count * sizeof(Element), kCacheLine);
    }

    uint8_t* const start;
    int64_t bytes = 0;
    float* weights;    // these three by token, then rank
    int32_t* choices;
    int32_t* places;   // in the sorted order, which the rows below have
    int32_t* ends;
    Slab* slabs;
    float* rows;       // the inputs, and later the results
    float* projected;
    float* activated;
    uint8_t* rounded;
};

// A NaN among the scores gives valid experts and NaN weights, so that its request alone fails.
void choose(const ExpertsArgs& args, const float* scores, int32_t* choices, float* weights) {
    int64_t chosen = 0;
    for (int32_t expert = 0; expert < args.experts; ++expert) {
        int64_t rank = chosen;
        chosen = std::min(chosen + 1, args.active);
        for (; rank > 0 && scores[expert] > scores[choices[rank - 1]]; --rank) {
            if (rank < args.active) choices[rank] = choices[rank - 1];
        }
        if (rank < args.active) choices[rank] = expert;
    }
    if (args.has_weights) {
        for (int64_t rank = 0; rank < args.active; ++rank) weights[rank] = scores[choices[rank]];
        return;
    }
    const float largest = scores[choices[0]];
    Floats all{};
    for (int64_t i = 0; i < args.experts; i += kLanes) {
        all += exp_nonpositive(load(scores + i, args.experts - i, -INFINITY) - largest);
    }
    float kept = 0;
    for (int64_t rank = 0; rank < args.active; ++rank) {
        kept += weights[rank] = exp_nonpositive(splat(scores[choices[rank]] - largest))[0];
    }
    const float total = sum_lanes(all), divisor = args.renormalizes && !std::isnan(total) ? kept : total;
    for (int64_t rank = 0; rank < args.active; ++rank) weights[rank] /= divisor;
}

// Gives each pair its place, or kElsewhere, and returns the number of slabs.
int64_t sort_by_expert(const Workspace& space, int32_t pairs, int32_t first_held, int32_t experts) {
    std::fill_n(space.ends, experts, 0);
    for (int32_t pair = 0; pair < pairs; ++pair) {
        int32_t& choice = space.choices[pair] -= first_held;
        if (choice >= 0 && choice < experts) {
            ++space.ends[choice];
        } else {
            choice = kElsewhere;
        }
    }
    int64_t slabs = 0;
    for (int32_t expert = 0, begin = 0; expert < experts; ++expert) {
        const int64_t count = space.ends[expert], parts = ceil_div(count, kSlabTokens);
        for (int64_t part = 0; part < parts; ++part) {
            const int32_t first = count * part / parts, end = count * (part + 1) / parts;
            space.slabs[slabs++] = {begin + first, begin + end, expert};
        }
        space.ends[expert] = begin;
        begin += count;
    }
    for (int32_t pair = 0; pair < pairs; ++pair) {
        space.places[pair] = space.choices[pair] == kElsewhere ? kElsewhere : space.ends[space.choices[pair]]++;
    }
    return slabs;
}

void activate_pair(const ExpertsArgs& args, const Workspace& space, int64_t pair) {
    const int64_t width = args.down.columns, first_up = args.is_gated ? width : 0;
    const float* projected = space.projected + space.places[pair] * (first_up + width);
    const int64_t first_bias = space.choices[pair] * (args.gate_up.rows / args.held);
    const float factor = args.weighs_inputs ? space.weights[pair] : 1, limit = static_cast<float>(args.limit);
    const auto row = [&](int64_t first, int64_t count) {
        const Floats values = load(projected + first, count) * factor;
        return args.gate_up_bias ? values + load(args.gate_up_bias + first_bias + first, count) : values;
    };
    for (int64_t i = 0; i < width; i += kLanes) {
        Floats gate = row(i, width - i), up = row(first_up + i, width - i);
        if (limit == 0) {
            gate = activate(args.activation, gate);
        } else {
            gate = gate > limit ? splat(limit) : gate;
            gate *= sigmoid(gate * static_cast<float>(args.alpha));
            up = (up > limit ? splat(limit) : up < -limit ? splat(-limit) : up) + 1.0f;
        }
        store(space.activated + space.places[pair] * width + i, gate * up, width - i);
    }
}

}  // namespace

XL_EXPORT int64_t xl_experts_scratch_bytes(int64_t pairs, int64_t experts, int64_t hidden, int64_t width) {
    return Workspace(nullptr, pairs, experts, hidden, width).bytes;
}

XL_EXPORT void xl_experts(Pool* pool, const ExpertsArgs* args) {
    const int64_t tokens = *args->count, active = args->active;
    const int64_t hidden = args->gate_up.columns, width = args->down.columns;
    const int32_t pairs = tokens * active;
    if (pairs == 0) return;
    const Workspace space(args->scratch, args->capacity * active, args->experts, hidden, width);
    pool->run(tokens, [&](int64_t token, int) {
        choose(*args, args->scores[token], space.choices + token * active, space.weights + token * active);
    });
    const int64_t slabs = sort_by_expert(space, pairs, args->first_held, args->held);
    const int32_t held_pairs = space.ends[args->held - 1];
    const auto project = [&](const float* x, Matrix weight, int64_t rows, float* out) {
        weight.rows = rows;
        if (held_pairs == 0) return;
        multiply(*pool, {&held_pairs, x, weight, nullptr, false, space.rounded, out, rows}, space.slabs, slabs);
    };

    pool->run(tokens, [&](int64_t token, int) {
        for (int64_t pair = token * active; pair < (token + 1) * active; ++pair) {
            if (space.places[pair] == kElsewhere) continue;
            std::copy_n(args->x + token * hidden, hidden, space.rows + space.places[pair] * hidden);
        }
    });
    project(space.rows, args->gate_up, (1 + args->is_gated) * width, space.projected);
    pool->run(pairs, [&](int64_t pair, int) {
        if (space.places[pair] != kElsewhere) activate_pair(*args, space, pair);
    });
    project(space.activated, args->down, hidden, space.rows);
    pool->run(tokens, [&](int64_t token, int) {
        float* out = args->out + token * hidden;
        for (int64_t i = 0; i < hidden; i += kLanes) {
            Floats sum{};
            for (int64_t pair = token * active; pair < (token + 1) * active; ++pair) {
                if (space.places[pair] == kElsewhere) continue;
                Floats result = load(space.rows + space.places[pair] * hidden + i, hidden - i);
                const int64_t first_bias = space.choices[pair] * (args->down.rows / args->held);
                if (args->down_bias) result += load(args->down_bias + first_bias + i, hidden - i);
                sum = fma(result, splat(args->weighs_inputs ? 1.0f : space.weights[pair]), sum);
            }
            store(out + i, load(out + i, hidden - i) + sum, hidden - i);
        }
    });
}

}  // namespace xl
