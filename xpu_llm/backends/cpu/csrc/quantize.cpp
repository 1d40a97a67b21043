// Rounds float weights to the canonical bytes of sym_int4 or sym_int8, exactly as quant/codecs.py does.
// In torch that takes a dozen passes, and most of the start of a server.
#include "layout.h"
#include "pool.h"

namespace xl {
namespace {

constexpr int kMostGroupVectors = 128 / kLanes;

XL_INLINE Ints truncated(Floats value) { return __builtin_convertvector(value == value ? value : Floats{}, Ints); }

XL_INLINE Ints nibbles(Floats scaled) {
    const Floats code = scaled + 8.5f;
    return truncated(code > 15.0f ? splat(15.0f) : larger(code, Floats{}));
}

// Halves round away from zero. Adding 0.5 itself would also lift the float just below it.
XL_INLINE Ints signed_bytes(Floats scaled) {
    return truncated(scaled + (Floats)((Ints)splat(0.5f - 0x1p-25f) | ((Ints)scaled & INT32_MIN)));
}

template <typename Element>
void quantize_group(const Element* weights, int64_t size, int64_t bits, uint8_t* out) {
    Floats values[kMostGroupVectors];
    const int vectors = size / kLanes;
    Ints sizes{};  // compared as integers, so that a NaN wins
    for (int v = 0; v < vectors; ++v) {
        values[v] = load(weights + v * kLanes);
        sizes = larger(sizes, (Ints)values[v] & INT32_MAX);
    }
    const int32_t largest = max_lanes(sizes);
    float scale = read<float>(&largest) / 127;
    if (bits == 4) {  // the first weight of that size maps to the negative end
        Ints earliest{};
        for (int v = 0; v < vectors; ++v) {
            const Ints before_end = static_cast<int32_t>(size) - v * kLanes - lane_indices();
            earliest = larger(earliest, (((Ints)values[v] & INT32_MAX) == largest) & before_end);
        }
        scale = read<float>(reinterpret_cast<const float*>(values) + size - max_lanes(earliest)) / -8;
    }
    Half header[kLanes];
    store(header, splat(scale));
    write(out, header[0]);
    int8_t* codes = reinterpret_cast<int8_t*>(out + sizeof(Half));
    const float inverse = scale == 0 ? 0 : 1 / scale;
    constexpr int kHalf = kBlockColumns / 2 / kLanes;  // a byte has columns j and j + 16 of a block
    for (int v = 0; v < vectors; ++v) {
        if (bits == 8) {
            store(codes, signed_bytes(values[v] * inverse));
            codes += kLanes;
        } else if (v / kHalf % 2 == 0) {
            const Bits pair = (Bits)(nibbles(values[v] * inverse) | nibbles(values[v + kHalf] * inverse) << 4);
            store(codes, (Ints)(pair << 24) >> 24);
            codes += kLanes;
        }
    }
}

}  // namespace

XL_EXPORT void xl_quantize(Pool* pool, const QuantizeArgs* args) {
    const int64_t size = args->group_size, group_bytes = sizeof(Half) + size * args->bits / 8;
    const int64_t shares = pool->size();
    with_float_type(args->encoding, [&](auto element) {
        const auto* weights = static_cast<const decltype(element)*>(args->weights);
        pool->run(shares, [&](int64_t share, int) {
            for (int64_t group = args->groups * share / shares; group < args->groups * (share + 1) / shares; ++group) {
                quantize_group(weights + group * size, size, args->bits, args->out + group * group_bytes);
            }
        });
    });
}

}  // namespace xl
