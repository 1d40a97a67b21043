// LoRA's two thin products. Tokens are grouped by adapter, so that a group reads its adapter once.
//
// The first product sums each lane over the columns, and then the lanes. The second sums over the ranks in
// order. So a token's result does not depend on its tile.
#include "layout.h"
#include "pool.h"

namespace xl {
namespace {

constexpr int kGroupTokens = 32;
constexpr int kTileTokens = 4;
constexpr int kTileVectors = kVectorRegisters == 32 ? 4 : 2;
constexpr int kTaskRanks = 4;
constexpr int kTaskColumns = 512;
constexpr int kAheadColumns = 256;

// In the scratch: the tokens that have an adapter, in its order, and a row of the first product for each.
struct Groups {
    explicit Groups(const AddLowRankArgs& args)
        : tokens(reinterpret_cast<int32_t*>(args.scratch)),
          starts(tokens + *args.count),
          low(reinterpret_cast<float*>(starts + *args.count + 1)) {
        const int32_t* adapters = args.adapters;
        int32_t places = 0;
        for (int32_t token = 0; token < *args.count; ++token) {
            if (adapters[token] >= 0 && args.ranks[adapters[token]] > 0) tokens[places++] = token;
        }
        std::sort(tokens, tokens + places,
                  [&](int32_t a, int32_t b) { return adapters[a] != adapters[b] ? adapters[a] < adapters[b] : a < b; });
        for (int32_t place = 0; place < places; ++place) {
            const int32_t adapter = adapters[tokens[place]];
            if (place == 0 || adapter != adapters[tokens[place - 1]] || place - starts[count - 1] == kGroupTokens) {
                starts[count++] = place;
                largest_rank = std::max<int64_t>(largest_rank, args.ranks[adapter]);
            }
        }
        starts[count] = places;
    }

    int32_t* const tokens;
    int32_t* const starts;
    float* const low;
    int64_t count = 0;
    int64_t largest_rank = 0;
};

template <typename Element>
class Group {
public:
    Group(const AddLowRankArgs& args, const Groups& groups, int64_t index)
        : args_(args),
          size_(groups.starts[index + 1] - groups.starts[index]),
          tokens_(groups.tokens + groups.starts[index]),
          low_(groups.low + groups.starts[index] * args.most_rank),
          adapter_(args.adapters[*tokens_]),
          rank_(args.ranks[adapter_]) {}

    void project_down(int64_t first_rank) const {
        const int64_t end = std::min(rank_, first_rank + kTaskRanks);
        each_tile([&](auto tokens, int64_t first) {
            int64_t rank = first_rank;
            for (; rank + kTileVectors <= end; rank += kTileVectors) down<tokens(), kTileVectors>(first, rank);
            for (; rank < end; ++rank) down<tokens(), 1>(first, rank);
        });
    }

    void project_up(int64_t first_column) const {
        const int64_t end = std::min(args_.rows, first_column + kTaskColumns);
        each_tile([&](auto tokens, int64_t first) {
            int64_t column = first_column;
            for (; column + kTileVectors * kLanes <= end; column += kTileVectors * kLanes) {
                up<tokens(), kTileVectors>(first, column, kLanes);
            }
            for (; column < end; column += kLanes) up<tokens(), 1>(first, column, end - column);
        });
    }

private:
    template <typename Body>
    XL_INLINE void each_tile(const Body& body) const {
        for (int64_t first = 0; first < size_; first += kTileTokens) {
            with_constant<kTileTokens>(std::min<int64_t>(kTileTokens, size_ - first), [&](auto tokens) { body(tokens, first); });
        }
    }

    const Element* row_of(const void* matrices, int64_t rank, int64_t width) const {
        return static_cast<const Element*>(matrices) + (adapter_ * args_.most_rank + rank) * width;
    }

    // Meanwhile the next task's rows are fetched.
    template <int Tokens, int Ranks>
    XL_INLINE void down(int64_t first, int64_t rank) const {
        const int64_t columns = args_.columns, ahead = rank + kTaskRanks < rank_ ? kTaskRanks * columns : 0;
        const Element* weights = row_of(args_.down, rank, columns);
        const float* inputs[Tokens];
        XL_UNROLL for (int t = 0; t < Tokens; ++t) inputs[t] = args_.x[tokens_[first + t]];
        Floats sums[Tokens][Ranks] = {};
        const auto add = [&](int64_t column, int64_t lanes) __attribute__((always_inline)) {
            Floats loaded[Ranks];
            XL_UNROLL for (int r = 0; r < Ranks; ++r) {
                __builtin_prefetch(weights + r * columns + column + ahead, 0, 2);
                loaded[r] = load(weights + r * columns + column, lanes);
            }
            XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                const Floats input = load(inputs[t] + column, lanes);
                XL_UNROLL for (int r = 0; r < Ranks; ++r) sums[t][r] = fma(loaded[r], input, sums[t][r]);
            }
        };
        int64_t column = 0;
        for (; column + kLanes <= columns; column += kLanes) add(column, kLanes);
        if (column < columns) add(column, columns - column);
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            XL_UNROLL for (int r = 0; r < Ranks; ++r) low_[(first + t) * args_.most_rank + rank + r] = sum_lanes(sums[t][r]);
        }
    }

    template <int Tokens, int Vectors>
    XL_INLINE void up(int64_t first, int64_t column, int64_t lanes) const {
        const Element* weights = row_of(args_.up, 0, args_.rows) + column;
        const float* low = low_ + first * args_.most_rank;
        Floats sums[Tokens][Vectors] = {};
        for (int64_t rank = 0; rank < rank_; ++rank, weights += args_.rows) {
            Floats loaded[Vectors];
            XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                if (v * kLanes * sizeof(Element) % kCacheLine == 0) __builtin_prefetch(weights + v * kLanes + kAheadColumns, 0, 2);
                loaded[v] = load(weights + v * kLanes, lanes);
            }
            XL_UNROLL for (int t = 0; t < Tokens; ++t) {
                const Floats input = splat(low[t * args_.most_rank + rank]);
                XL_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = fma(loaded[v], input, sums[t][v]);
            }
        }
        XL_UNROLL for (int t = 0; t < Tokens; ++t) {
            XL_UNROLL for (int v = 0; v < Vectors; ++v) {
                float* out = args_.out[tokens_[first + t]] + column + v * kLanes;
                store(out, load(out, lanes) + sums[t][v], lanes);
            }
        }
    }

    const AddLowRankArgs& args_;
    const int64_t size_;
    const int32_t* const tokens_;
    float* const low_;
    const int64_t adapter_, rank_;
};

}  // namespace

XL_EXPORT int64_t xl_low_rank_scratch_bytes(int64_t tokens, int64_t rank) { return 4 * (tokens * (rank + 2) + 1); }

XL_EXPORT void xl_add_low_rank(Pool* pool, const AddLowRankArgs* args) {
    const Groups groups(*args);
    const int64_t downs = ceil_div(groups.largest_rank, kTaskRanks), ups = ceil_div(args->rows, kTaskColumns);
    with_float_type(args->encoding, [&](auto element) {
        using Own = Group<decltype(element)>;
        pool->run(groups.count * downs,
                  [&](int64_t task, int) { Own(*args, groups, task / downs).project_down(task % downs * kTaskRanks); });
        pool->run(groups.count * ups,
                  [&](int64_t task, int) { Own(*args, groups, task / ups).project_up(task % ups * kTaskColumns); });
    });
}

}  // namespace xl
