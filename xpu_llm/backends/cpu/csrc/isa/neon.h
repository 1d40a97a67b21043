// 64-bit Arm with the dot-product instructions. Included by simd.h; portable.h documents each name.
#pragma once

#include <arm_neon.h>

namespace xl {

constexpr int kVectorRegisters = 32;
constexpr bool kDotTakesBytes = true;
constexpr bool kDotIsSigned = true;

XL_INLINE Floats fma(Floats a, Floats b, Floats c) {
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
XL_INLINE Bits load_widened(const void* source) { return (Bits)vmovl_u16(read<uint16x4_t>(source)); }
XL_INLINE Shorts load_bytes_as_shorts(const void* source) {
    return (Shorts)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(read<int32_t>(source))));
}
XL_INLINE Ints load_bytes(const void* source) { return (Ints)vmovl_s16((int16x4_t)load_bytes_as_shorts(source)); }
XL_INLINE Floats load(const Half* source) { return (Floats)vcvt_f32_f16(read<float16x4_t>(source)); }
XL_INLINE void store(Half* target, Floats value) { write(target, vcvt_f16_f32((float32x4_t)value)); }
XL_INLINE void store(int8_t* target, Ints value) {
    const int16x4_t shorts = vmovn_s32((int32x4_t)value);
    write(target, vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(shorts, shorts)), 0));
}
XL_INLINE void store(int16_t* target, Ints value) { write(target, vmovn_s32((int32x4_t)value)); }
XL_INLINE void widen_halves(WideShorts halves, Floats& first, Floats& second) {
    first = (Floats)vcvt_f32_f16(vget_low_f16((float16x8_t)halves));
    second = (Floats)vcvt_high_f32_f16((float16x8_t)halves);
}
XL_INLINE Bits look_up(const uint8_t* table, Bits indices) {
    return (Bits)vqtbl1q_u8(read<uint8x16_t>(table), (uint8x16_t)indices);
}
template <int Entries, int Count>
XL_INLINE void look_up_shorts(const uint16_t* table, Bits (&indices)[Count]) {
    uint16_t shorts[Count * 2 * kLanes];
    write(shorts, indices);
    for (uint16_t& one : shorts) one = table[one];
    write(indices, shorts);
}
XL_INLINE Bits by_top_bit(Bits choices, Bits clear, Bits set) {
    return (Bits)vbslq_u8(vcltzq_s8((int8x16_t)choices), (uint8x16_t)set, (uint8x16_t)clear);
}

XL_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
    const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return (Ints)vaddq_s32((int32x4_t)sum, vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b)));
}

XL_INLINE Ints dot_begin(Ints so_far) { return so_far; }
XL_INLINE Ints dot_add(Ints sum, Bits weights, Ints activations) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)activations);
}
XL_INLINE Ints dot_end(Ints sum, Ints) { return sum; }

}  // namespace xl
