// Rounds float weights to the canonical bytes of a rotated format, a row in each lane.
//
// A row's errors e cost |e|² + |Uᵀe|², where U has the directions in which the inputs are strongest.
// So the later weights make up for what the earlier ones left in those.
#include <cmath>

#include "hadamard.h"
#include "layout.h"
#include "pool.h"

namespace xl {
namespace {

constexpr int kMostGroup = 128;
constexpr int kMostDirections = 64;
constexpr float kScaleFactors[] = {1.0f, 0.96f, 1.04f, 0.92f, 1.08f, 0.88f, 1.12f};

// The even codes lie two steps apart, and so do the odd ones.
struct Levels {
    explicit Levels(int bits)
        : middle(rotated_step(bits, (1 << bits) - 1) / 2.0f), first_odd(rotated_step(bits, 1)), pairs(1 << (bits - 1)) {}

    // Both in steps from the middle.
    XL_INLINE Floats nearest(Floats value) const {
        const Floats even = in_row(value, -middle), odd = in_row(value, first_odd - middle);
        return (even - value) * (even - value) <= (odd - value) * (odd - value) ? even : odd;
    }

    XL_INLINE Bits code(Floats level) const {
        const Bits step = (Bits)round_to_ints(level + middle);
        return step - (step & 1) * static_cast<uint32_t>(first_odd - 1);
    }

    XL_INLINE Floats in_row(Floats value, float first) const {
        Floats place = larger(fma(value, splat(0.5f), splat(first / -2)), Floats{});
        place = place < pairs - 1 ? place : splat(pairs - 1);
        return fma(place + kRoundingBias - kRoundingBias, splat(2.0f), splat(first));
    }

    const float middle, first_odd, pairs;
};

XL_INLINE Floats as_stored(Floats scales) {
    Half halves[kLanes];
    store(halves, scales);
    return load(halves);
}

XL_INLINE Floats reciprocal(Floats scales) { return scales == 0 ? Floats{} : 1 / scales; }

Floats best_scales(const Floats* values, int64_t size, float step, const Levels& levels) {
    Floats energy{};
    for (int64_t i = 0; i < size; ++i) energy = fma(values[i], values[i], energy);
    for (int lane = 0; lane < kLanes; ++lane) energy[lane] = std::sqrt(energy[lane] / size);
    Floats best = as_stored(energy * step), least = splat(INFINITY);
    for (float factor : kScaleFactors) {
        const Floats scales = as_stored(energy * (step * factor)), inverse = reciprocal(scales);
        Floats cost{};
        for (int64_t i = 0; i < size; ++i) {
            const Floats error = fma(levels.nearest(values[i] * inverse), -scales, values[i]);
            cost = fma(error, error, cost);
        }
        best = cost < least ? scales : best;
        least = cost < least ? cost : least;
    }
    return best;
}

// A block of 32 codes as quant/bit_planes.py packs it.
void write_block(const Bits* codes, int bits, int64_t rows, int64_t row_bytes, uint8_t* out) {
    for (int done = 0, width = low_plane_width(bits); done < bits; done += width, width = bits - done) {
        for (int word = 0; word < width; ++word, out += 4) {
            Bits packed{};
            for (int first = 4 * word, shift = 0; shift < 8; first += 4 * width, shift += width) {
                XL_UNROLL for (int i = 0; i < 4; ++i) {
                    packed |= (codes[first + i] >> done & ((1u << width) - 1)) << (8 * i + shift);
                }
            }
            for (int row = 0; row < rows; ++row) write(out + row * row_bytes, packed[row]);
        }
    }
}

template <typename Element>
void round_rows(const RoundRotatedArgs& args, int64_t first_row) {
    const int64_t size = args.group_size, rows = std::min<int64_t>(kLanes, args.rows - first_row);
    const int64_t count = args.direction_count;
    const int64_t group_bytes = sizeof(Half) + size * args.bits / 8, row_bytes = ceil_div(args.columns, size) * group_bytes;
    const Element* weights = static_cast<const Element*>(args.weights) + first_row * args.columns;
    const Levels levels(args.bits);
    const float root = std::sqrt(static_cast<float>(size));
    uint8_t* out = args.out + first_row * row_bytes;
    Floats left[kMostDirections] = {};  // the errors so far, in each direction
    for (int64_t first = 0; first < args.columns; first += size, out += group_bytes) {
        Floats values[kMostGroup];
        for (int64_t i = 0; i < size; i += kLanes) {
            const int64_t width = args.columns - first - i;
            const Floats factors = 1 / (load(args.column_scales + first + i, width, 1.0f) * root);
            Floats tile[kLanes] = {};
            for (int row = 0; row < rows; ++row) tile[row] = load(weights + row * args.columns + first + i, width) * factors;
            transpose(tile, values + i);
        }
        hadamard_across(values, size);
        const Floats scales = best_scales(values, size, args.step, levels), inverse = reciprocal(scales);
        Bits codes[kMostGroup];
        for (int64_t i = 0; i < size; ++i) {
            const float* gains = args.gains + (first + i) * count;
            Floats owed[8] = {};
            for (int64_t k = 0; k < count; k += 8) {
                XL_UNROLL for (int j = 0; j < 8; ++j) owed[j] = fma(left[k + j], splat(gains[k + j]), owed[j]);
            }
            const Floats all = ((owed[0] + owed[1]) + (owed[2] + owed[3])) + ((owed[4] + owed[5]) + (owed[6] + owed[7]));
            const Floats level = levels.nearest((values[i] - all) * inverse), error = fma(level, scales, -values[i]);
            codes[i] = levels.code(level);
            const float* directions = args.directions + (first + i) * count;
            for (int64_t k = 0; k < count; k += 8) {
                XL_UNROLL for (int j = 0; j < 8; ++j) left[k + j] = fma(error, splat(directions[k + j]), left[k + j]);
            }
        }
        Half halves[kLanes];
        store(halves, scales);
        for (int row = 0; row < rows; ++row) write(out + row * row_bytes, halves[row]);
        for (int64_t i = 0; i < size; i += kBlockColumns) {
            write_block(codes + i, args.bits, rows, row_bytes, out + sizeof(Half) + i * args.bits / 8);
        }
    }
}

}  // namespace

// A column's gain is (I + Σ u uᵀ)⁻¹ u, over it and the later ones. Each column updates that inverse.
XL_EXPORT void xl_feedback_gains(Pool*, const FeedbackGainsArgs* args) {
    const int64_t count = args->direction_count;
    double inverse[kMostDirections][kMostDirections] = {};
    for (int64_t k = 0; k < count; ++k) inverse[k][k] = 1;
    for (int64_t column = args->columns - 1; column >= 0; --column) {
        const float* own = args->directions + column * count;
        double product[kMostDirections] = {}, divisor = 1;
        for (int64_t j = 0; j < count; ++j) {
            for (int k = 0; k < kMostDirections; ++k) product[k] += inverse[j][k] * own[j];
        }
        for (int64_t k = 0; k < count; ++k) divisor += product[k] * own[k];
        for (int64_t j = 0; j < count; ++j) {
            const double gain = product[j] / divisor;
            args->out[column * count + j] = static_cast<float>(gain);
            for (int k = 0; k < kMostDirections; ++k) inverse[j][k] -= gain * product[k];
        }
    }
}

XL_EXPORT void xl_round_rotated(Pool* pool, const RoundRotatedArgs* args) {
    with_float_type(args->encoding, [&](auto element) {
        pool->run(ceil_div(args->rows, kLanes),
                  [&](int64_t task, int) { round_rows<decltype(element)>(*args, task * kLanes); });
    });
}

}  // namespace xl
