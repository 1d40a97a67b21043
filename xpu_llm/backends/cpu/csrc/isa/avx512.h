// AVX-512 with VNNI. Included by simd.h; portable.h documents each name.
#pragma once

#include <immintrin.h>

namespace xl {

constexpr int kVectorRegisters = 32;
constexpr bool kDotTakesBytes = true;
constexpr bool kDotIsSigned = false;

XL_INLINE Floats fma(Floats a, Floats b, Floats c) {
    return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
}
XL_INLINE Bits load_widened(const void* source) {
    return (Bits)_mm512_cvtepu16_epi32(read<__m256i>(source));
}
XL_INLINE Ints load_bytes(const void* source) { return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(source)); }
XL_INLINE Shorts load_bytes_as_shorts(const void* source) {
    return (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(source));
}
XL_INLINE Floats load(const Half* source) { return (Floats)_mm512_cvtph_ps(read<__m256i>(source)); }
XL_INLINE void store(Half* target, Floats value) {
    write(target, _mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT));
}
XL_INLINE void store(int8_t* target, Ints value) {
    write(target, _mm512_cvtsepi32_epi8((__m512i)value));
}
XL_INLINE void store(int16_t* target, Ints value) { write(target, __builtin_convertvector(value, Shorts)); }
XL_INLINE void widen_halves(WideShorts halves, Floats& first, Floats& second) {
    first = (Floats)_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)halves));
    second = (Floats)_mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)halves, 1));
}
XL_INLINE Bits look_up(const uint8_t* table, Bits indices) {
    return (Bits)_mm512_shuffle_epi8(read<__m512i>(table), (__m512i)indices);
}
// By halving, which is several times as fast as a gather.
template <int Entries>
XL_INLINE __m512i look_up_among(const uint16_t* table, __m512i indices) {
    if constexpr (Entries == 64) {
        return _mm512_permutex2var_epi16(read<__m512i>(table), indices, read<__m512i>(table + 32));
    } else {
        const auto is_upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(Entries / 2));
        return _mm512_mask_blend_epi16(is_upper, look_up_among<Entries / 2>(table, indices),
                                       look_up_among<Entries / 2>(table + Entries / 2, indices));
    }
}
template <int Entries, int Count>
XL_INLINE void look_up_shorts(const uint16_t* table, Bits (&indices)[Count]) {
    XL_UNROLL for (Bits& some : indices) some = (Bits)look_up_among<Entries>(table, (__m512i)some);
}
XL_INLINE Bits by_top_bit(Bits choices, Bits clear, Bits set) {
    return (Bits)_mm512_mask_blend_epi8(_mm512_movepi8_mask((__m512i)choices), (__m512i)clear, (__m512i)set);
}

XL_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

XL_INLINE Ints dot_begin(Ints so_far) { return so_far; }
XL_INLINE Ints dot_add(Ints sum, Bits weights, Ints activations) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)activations);
}
XL_INLINE Ints dot_end(Ints sum, Ints) { return sum; }

}  // namespace xl
