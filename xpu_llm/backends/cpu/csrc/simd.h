// Vectors of the widest kind that this build may use. Kernels are written once against these;
// the files in isa/ supply what the compiler's vector operators cannot express.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define XL_INLINE inline __attribute__((always_inline))
// Register tiles stay in registers only if the loops over them are unrolled.
#define XL_UNROLL _Pragma("GCC unroll 32")

namespace xl {

#if defined(XL_ISA_AVX512_VNNI) || defined(XL_ISA_AMX)
constexpr int kLanes = 16;
#elif defined(XL_ISA_AVX2) || defined(XL_ISA_AVX_VNNI)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <typename Lane, int Count>
struct VectorOf {
    typedef Lane Type __attribute__((vector_size(Count * sizeof(Lane))));
};
using Floats = VectorOf<float, kLanes>::Type;
using Ints = VectorOf<int32_t, kLanes>::Type;
using Bits = VectorOf<uint32_t, kLanes>::Type;
using Shorts = VectorOf<uint16_t, kLanes>::Type;
using WideShorts = VectorOf<uint16_t, 2 * kLanes>::Type;
using SignedWideShorts = VectorOf<int16_t, 2 * kLanes>::Type;

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };

template <typename T>
XL_INLINE T read(const void* source) {
    T value;
    std::memcpy(&value, source, sizeof value);
    return value;
}

template <typename T>
XL_INLINE void write(void* target, const T& value) {
    std::memcpy(target, &value, sizeof value);
}

XL_INLINE Floats splat(float value) { return value - Floats{}; }
XL_INLINE Ints splat(int32_t value) { return value - Ints{}; }

}  // namespace xl

#if defined(XL_ISA_AVX512_VNNI) || defined(XL_ISA_AMX)
#include "isa/avx512.h"
#elif defined(XL_ISA_AVX2) || defined(XL_ISA_AVX_VNNI)
#include "isa/avx2.h"
#elif defined(XL_ISA_NEON)
#include "isa/neon.h"
#else
#include "isa/portable.h"
#endif

namespace xl {

XL_INLINE Floats load(const float* source) { return read<Floats>(source); }
XL_INLINE Floats load(const BFloat* source) { return (Floats)(load_widened(source) << 16); }
XL_INLINE void store(float* target, Floats value) { write(target, value); }

XL_INLINE void store(BFloat* target, Floats value) {
    const Bits bits = (Bits)value;
    const Bits nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    write(target, __builtin_convertvector(value == value ? nearest_even : (Bits)splat(0x7FC0), Shorts));
}

// The first `count` lanes from memory (all, if it is larger), and `fill` in the others.
template <typename Element>
XL_INLINE Floats load(const Element* source, int64_t count, Element fill = {}) {
    if (count >= kLanes) return load(source);
    Element lanes[kLanes];
    for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? source[i] : fill;
    return load(lanes);
}

template <typename Element>
XL_INLINE void store(Element* target, Floats value, int64_t count) {
    if (count >= kLanes) return store(target, value);
    Element lanes[kLanes];
    store(lanes, value);
    for (int i = 0; i < count; ++i) target[i] = lanes[i];
}

XL_INLINE Ints lane_indices() {
    static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Ints>(kIndices);
}

XL_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

template <typename Vector>
XL_INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

// Folds the halves onto each other until one lane is left.
template <typename Vector, typename Combine>
XL_INLINE auto reduce(Vector value, Combine combine) {
    using Lane = std::decay_t<decltype(value[0])>;
    constexpr int kCount = sizeof(Vector) / sizeof(Lane);
    if constexpr (kCount == 4) {
        return combine(combine(value[0], value[2]), combine(value[1], value[3]));
    } else {
        typename VectorOf<Lane, kCount / 2>::Type halves[2];
        write(halves, value);
        return reduce(combine(halves[0], halves[1]), combine);
    }
}

template <typename Vector>
XL_INLINE auto sum_lanes(Vector value) { return reduce(value, [](auto a, auto b) { return a + b; }); }

template <typename Vector>
XL_INLINE auto max_lanes(Vector value) { return reduce(value, [](auto a, auto b) { return larger(a, b); }); }

// Adding 1.5 * 2^23 rounds a small float to an integer and leaves that in the low mantissa bits.
constexpr float kRoundingBias = 12582912.0f;

XL_INLINE Ints round_to_ints(Floats value) {
    return (Ints)((Bits)(value + kRoundingBias) - (Bits)splat(kRoundingBias));
}

// e^x for x <= 0, to about 2e-7, or if Coarse to 6e-5. Attention relies on exp(0) being exactly 1 and exp(-inf) 0.
template <bool Coarse = false>
XL_INLINE Floats exp_nonpositive(Floats x) {
    const Floats biased = fma(x, splat(1.44269504f), splat(kRoundingBias));
    const Floats n = biased - kRoundingBias;
    // ln 2 in two parts, the first so short that its product with n is exact.
    const Floats r = Coarse ? fma(n, splat(-0.69314718f), x)
                            : fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
    Floats series = splat(1.0f / 24);
    if constexpr (!Coarse) series = fma(fma(splat(1.0f / 720), r, splat(1.0f / 120)), r, series);
    XL_UNROLL for (float coefficient : {1.0f / 6, 0.5f, 1.0f, 1.0f}) series = fma(series, r, splat(coefficient));
    const Floats power_of_two = (Floats)(((Bits)biased + 127) << 23);
    return x < -87.0f ? Floats{} : series * power_of_two;
}

// Calls `body` with `count`, which is in 1..Max, as a compile-time constant.
template <int Max, typename Body>
XL_INLINE void with_constant(int64_t count, Body&& body) {
    if (count == Max) {
        body(std::integral_constant<int, Max>{});
    } else if constexpr (Max > 1) {
        with_constant<Max - 1>(count, body);
    }
}

}  // namespace xl
