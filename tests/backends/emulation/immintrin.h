// Stands in for the compiler's header, so that the x86 kernels run unchanged on any processor.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cstring>

// Older releases of SIMDe lack the following. Each is composed from another width that they have.
namespace emulation {

template <typename Wide, typename Piece, typename Source, typename Op>
Wide by_halves(Source source, Op op) {
    Piece pieces[2];
    std::memcpy(pieces, &source, sizeof pieces);
    const decltype(op(pieces[0])) results[2] = {op(pieces[0]), op(pieces[1])};
    Wide wide;
    std::memcpy(&wide, results, sizeof wide);
    return wide;
}

inline simde__m256i dpbusd(simde__m256i sum, simde__m256i a, simde__m256i b) {
    return simde_mm256_dpbusd_epi32(sum, a, b);
}

}  // namespace emulation

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulation::dpbusd
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpwssd_avx_epi32(sum, a, b) simde_mm256_add_epi32(sum, simde_mm256_madd_epi16(a, b))
#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32(sum, a, b) simde_mm512_add_epi32(sum, simde_mm512_madd_epi16(a, b))
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(a) \
    emulation::by_halves<simde__m512i, simde__m128i>(a, [](auto x) { return simde_mm256_cvtepu16_epi32(x); })
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(a) \
    emulation::by_halves<simde__m512i, int64_t>(a, [](auto x) { return simde_mm256_cvtepi8_epi32(simde_mm_cvtsi64_si128(x)); })
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(a) \
    emulation::by_halves<simde__m512, simde__m128i>(a, [](auto x) { return simde_mm256_cvtph_ps(x); })
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, mode) \
    emulation::by_halves<simde__m256i, simde__m256>(a, [](auto x) { return simde_mm256_cvtps_ph(x, mode); })
