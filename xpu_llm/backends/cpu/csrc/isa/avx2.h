// AVX2, with or without AVX-VNNI. Included by simd.h; portable.h documents each name.
#pragma once

#include <immintrin.h>

namespace xl {

constexpr int kVectorRegisters = 16;
constexpr bool kDotIsSigned = false;

XL_INLINE Floats fma(Floats a, Floats b, Floats c) {
    return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c);
}
XL_INLINE Bits load_widened(const void* source) {
    return (Bits)_mm256_cvtepu16_epi32(read<__m128i>(source));
}
XL_INLINE Ints load_bytes(const void* source) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(source)));
}
XL_INLINE Shorts load_bytes_as_shorts(const void* source) {
    return (Shorts)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(source)));
}
XL_INLINE Floats load(const Half* source) { return (Floats)_mm256_cvtph_ps(read<__m128i>(source)); }
XL_INLINE void store(Half* target, Floats value) {
    write(target, _mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT));
}
XL_INLINE __m128i as_shorts(Ints value) {
    return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)value), _mm256_extracti128_si256((__m256i)value, 1));
}
XL_INLINE void store(int16_t* target, Ints value) { write(target, as_shorts(value)); }
XL_INLINE void store(int8_t* target, Ints value) {
    const __m128i shorts = as_shorts(value);
    write(target, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}
XL_INLINE void widen_halves(WideShorts halves, Floats& first, Floats& second) {
    first = (Floats)_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves));
    second = (Floats)_mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)halves, 1));
}
XL_INLINE Bits look_up(const uint8_t* table, Bits indices) {
    return (Bits)_mm256_shuffle_epi8(read<__m256i>(table), (__m256i)indices);
}
template <int Entries, int Count>
XL_INLINE void look_up_shorts(const uint16_t* table, Bits (&indices)[Count]) {
    const int* words = reinterpret_cast<const int*>(table);
    XL_UNROLL for (Bits& some : indices) {
        const Bits low = (Bits)_mm256_i32gather_epi32(words, (__m256i)(some & 0xFFFF), 2);
        some = (low & 0xFFFF) | (Bits)_mm256_i32gather_epi32(words, (__m256i)(some >> 16), 2) << 16;
    }
}
XL_INLINE Bits by_top_bit(Bits choices, Bits clear, Bits set) {
    return (Bits)_mm256_blendv_epi8((__m256i)clear, (__m256i)set, (__m256i)choices);
}

#if defined(XL_ISA_AVX_VNNI)

constexpr bool kDotTakesBytes = true;

XL_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
    return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}

XL_INLINE Ints dot_begin(Ints so_far) { return so_far; }
XL_INLINE Ints dot_add(Ints sum, Bits weights, Ints activations) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)activations);
}
XL_INLINE Ints dot_end(Ints sum, Ints) { return sum; }

#else

constexpr bool kDotTakesBytes = false;

XL_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
    return (Ints)((Bits)sum + (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b));
}

XL_INLINE Ints dot_begin(Ints) { return Ints{}; }
XL_INLINE Ints dot_add(Ints sum, Bits weights, Ints activations) {
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)activations);
    return (Ints)_mm256_add_epi16((__m256i)sum, pairs);
}
XL_INLINE Ints dot_end(Ints sum, Ints so_far, int16_t factor = 1) {
    return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(factor)) + so_far;
}

#endif

}  // namespace xl
