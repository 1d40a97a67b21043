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

// Signed bytes into 32-bit lanes, and into 16-bit ones.
XL_INLINE Ints load_bytes(const void* source) {
    return __builtin_convertvector(read<VectorOf<int8_t, kLanes>::Type>(source), Ints);
}
XL_INLINE Shorts load_bytes_as_shorts(const void* source) {
    return __builtin_convertvector(load_bytes(source), Shorts);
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

// Lanes that lie in -128..127, as bytes.
XL_INLINE void store(int8_t* target, Ints value) {
    for (int i = 0; i < kLanes; ++i) target[i] = static_cast<int8_t>(value[i]);
}

// Likewise for 16 bits.
XL_INLINE void store(int16_t* target, Ints value) { write(target, __builtin_convertvector(value, Shorts)); }

XL_INLINE void widen_halves(WideShorts halves, Floats& first, Floats& second) {
    Half lanes[2 * kLanes];
    write(lanes, halves);
    first = load(lanes);
    second = load(lanes + kLanes);
}

// Each byte, which is below 16, picks one of a table's 16. The table is repeated to fill a vector.
// Not inlined: unrolled into every tile, it would take minutes to compile.
__attribute__((noinline)) inline Bits look_up(const uint8_t* table, Bits indices) {
    auto bytes = (VectorOf<uint8_t, 4 * kLanes>::Type)indices;
#if defined(__clang__)
    for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
    return (Bits)bytes;
#else
    return (Bits)__builtin_shuffle(read<decltype(bytes)>(table), bytes);
#endif
}

// Each 16 bits are replaced by the entry that they pick. The table has a spare one at its end.
template <int Entries, int Count>
XL_INLINE void look_up_shorts(const uint16_t* table, Bits (&indices)[Count]) {
    uint16_t shorts[Count * 2 * kLanes];
    write(shorts, indices);
    for (uint16_t& one : shorts) one = table[one];
    write(indices, shorts);
}

// Byte by byte.
XL_INLINE Bits by_top_bit(Bits choices, Bits clear, Bits set) {
    const Bits mask = (Bits)((VectorOf<int8_t, 4 * kLanes>::Type)choices < 0);
    return (clear & ~mask) | (set & mask);
}

// Adds the products of each lane's two signed 16-bit integers. It may wrap around.
XL_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
    const auto low = [](Ints pair) { return (Ints)((Bits)pair << 16) >> 16; };
    return (Ints)((Bits)sum + (Bits)(low(a) * low(b)) + (Bits)((a >> 16) * (b >> 16)));
}

// A dot product: dot_begin, some dot_add, dot_end. Each dot_add takes four unsigned weights and four
// signed activations per lane. Both ends are given the sum so far, and one of them adds it.
// Where the running sums have 16 bits, they hold 128 >> bits steps: 8 * 2 * 15 * 127 just fits.
// Only there does dot_end take a factor.
constexpr bool kDotTakesBytes = false;
constexpr bool kDotIsSigned = false;  // whether it reads the weights' top bit as a sign

XL_INLINE Ints dot_begin(Ints) { return Ints{}; }

XL_INLINE Ints dot_add(Ints sum, Bits weights, Ints activations) {
    using Signed = SignedWideShorts;
    const Signed even = (Signed)((WideShorts)activations << 8) >> 8;
    const Signed odd = (Signed)activations >> 8;
    return (Ints)((Signed)sum + ((Signed)weights & 0xFF) * even + ((Signed)weights >> 8) * odd);
}

XL_INLINE Ints dot_end(Ints sum, Ints so_far, int16_t factor = 1) {
    return (((Ints)((Bits)sum << 16) >> 16) + (sum >> 16)) * factor + so_far;
}

}  // namespace xl
