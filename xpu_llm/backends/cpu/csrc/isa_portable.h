// Any little-endian processor, through the compiler's vector operators. Included by simd.h.
#pragma once

namespace xl {

constexpr int kVectorRegisters = 16;

// Not fused here: without the instruction, fusing would cost a library call per lane.
XL_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

// 16-bit values into 32-bit lanes.
XL_INLINE Bits load_widened(const void* source) {
    return __builtin_convertvector(read<Shorts>(source), Bits);
}

XL_INLINE Floats load(const Half* source) {
    const Bits half = load_widened(source);
    const Ints magnitude = (Ints)(half & 0x7FFF);
    const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    const Ints rebiased = (magnitude << 13) + (magnitude >= 0x7C00 ? splat(224 << 23) : splat(112 << 23));
    return (Floats)((Bits)(magnitude < 0x400 ? subnormal : rebiased) | (half >> 15 << 31));
}

XL_INLINE void store(Half* target, Floats value) {
    const Bits magnitude = (Bits)value & 0x7FFFFFFF;
    const Floats size = (Floats)magnitude;
    // The last place of 0.5 is 2^-24, the spacing of float16's subnormals.
    const Bits subnormal = (Bits)(size + 0.5f) - (Bits)splat(0.5f);
    const Bits normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    const Bits not_finite = (Bits)(size == size ? splat(0x7C00) : splat(0x7E00));
    const Bits half = size < 0x1p-14f ? subnormal : size < 65520.0f ? normal : not_finite;
    write(target, __builtin_convertvector(half | ((Bits)value >> 31 << 15), Shorts));
}

// Lanes that lie in -127..127, as bytes.
XL_INLINE void store(int8_t* target, Ints value) {
    for (int i = 0; i < kLanes; ++i) target[i] = static_cast<int8_t>(value[i]);
}

// The dot product of one weight group: dot_begin, eight times dot_add, dot_end. Each dot_add takes
// four unsigned weights and four signed activations per lane; the offset is added once.
// Where the running sums have 16 bits the weights must be nibbles: 16 * 15 * 127 just fits.
constexpr bool kDotTakesBytes = false;

XL_INLINE Ints dot_begin(int32_t) { return Ints{}; }

XL_INLINE Ints dot_add(Ints sum, Bits weights, Ints activations) {
    using Signed = VectorOf<int16_t, 2 * kLanes>::Type;
    using Unsigned = VectorOf<uint16_t, 2 * kLanes>::Type;
    const Signed even = (Signed)((Unsigned)activations << 8) >> 8;
    const Signed odd = (Signed)activations >> 8;
    return (Ints)((Signed)sum + ((Signed)weights & 0xFF) * even + ((Signed)weights >> 8) * odd);
}

XL_INLINE Ints dot_end(Ints sum, int32_t offset) {
    return ((Ints)((Bits)sum << 16) >> 16) + (sum >> 16) + offset;
}

}  // namespace xl
