// AVX-512 with VNNI. Included by simd.h; isa_portable.h documents each name.
#pragma once

#include <immintrin.h>

namespace xl {

constexpr int kVectorRegisters = 32;
constexpr bool kDotTakesBytes = true;

XL_INLINE Floats fma(Floats a, Floats b, Floats c) {
    return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
}
XL_INLINE Bits load_widened(const void* source) {
    return (Bits)_mm512_cvtepu16_epi32(read<__m256i>(source));
}
XL_INLINE Floats load(const Half* source) { return (Floats)_mm512_cvtph_ps(read<__m256i>(source)); }
XL_INLINE void store(Half* target, Floats value) {
    write(target, _mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT));
}
XL_INLINE void store(int8_t* target, Ints value) {
    write(target, _mm512_cvtsepi32_epi8((__m512i)value));
}

XL_INLINE Ints dot_begin(int32_t offset) { return splat(offset); }
XL_INLINE Ints dot_add(Ints sum, Bits weights, Ints activations) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)activations);
}
XL_INLINE Ints dot_end(Ints sum, int32_t) { return sum; }

}  // namespace xl
