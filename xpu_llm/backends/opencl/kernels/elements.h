// The element types of tensors, under torch's names, and their way to and from float.
// Only OpenCL C 1.2 is used, without the extension for half.

// A multiply and an add must not be fused in one tile shape and not in another.
#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
#define OVERLOAD INLINE __attribute__((overloadable))
// A GPU keeps an array in registers only if every loop over it is unrolled. Compilers for CPUs would take
// many times as long over that, and gain only in the innermost loops.
#define INNERMOST _Pragma("unroll")
#define ROLLED _Pragma("nounroll")
#ifdef ON_CPU
#define UNROLLED ROLLED
#define OVERLAPPED ROLLED
#else
#define UNROLLED INNERMOST
#define OVERLAPPED _Pragma("unroll 4")  // so that several turns' loads are on their way at once
#endif
#define BLOCK 32  // columns

typedef float t_float32;
typedef char t_int8;
typedef struct { ushort bits; } t_float16;
typedef struct { ushort bits; } t_bfloat16;
typedef struct { uchar bits; } t_float8_e4m3fn;
typedef struct { uchar bits; } t_float8_e5m2;

INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE float from_half(ushort bits) { return vload_half(0, (const half *)&bits); }

INLINE ushort to_half(float value) {
    ushort bits;
    vstore_half_rte(value, 0, (half *)&bits);
    return bits;
}

INLINE ushort to_bfloat(float value) {
    const uint bits = as_uint(value);
    return select(bits + 0x7FFF + (bits >> 16 & 1), 0x7FC00000u, (uint)isnan(value)) >> 16;
}

// As the half with the same sign, exponent field and mantissa, which is 256 times smaller.
INLINE float e4m3_over_256(uint code) { return from_half((code & 0x80) << 8 | (code & 0x7F) << 7); }

// The nearest 8-bit float, ties to even. What is too large becomes the largest.
INLINE uchar to_float8(float value, int mantissa_bits, int least_exponent, float most) {
    const float size = fmin(fabs(value), most);
    const int exponent = max((as_int(size) >> 23) - 127, least_exponent);
    const int steps = rint(size * as_float((127 + mantissa_bits - exponent) << 23));
    const int code = ((exponent - least_exponent) << mantissa_bits) + steps;
    return isnan(value) ? 0x7F : code | (as_uint(value) >> 24 & 0x80);
}

OVERLOAD float as_number(t_float32 element) { return element; }
OVERLOAD float as_number(t_int8 element) { return element; }
OVERLOAD float as_number(t_float16 element) { return from_half(element.bits); }
OVERLOAD float as_number(t_bfloat16 element) { return as_float((uint)element.bits << 16); }
OVERLOAD float as_number(t_float8_e5m2 element) { return from_half(element.bits << 8); }
OVERLOAD float as_number(t_float8_e4m3fn element) {
    return e4m3_over_256(element.bits) * select(256.0f, NAN, (element.bits & 0x7F) == 0x7F);
}

INLINE t_float32 to_t_float32(float value) { return value; }
INLINE t_int8 to_t_int8(float value) { return convert_char_sat_rte(clamp(value, -127.0f, 127.0f)); }
INLINE t_float16 to_t_float16(float value) { return (t_float16){to_half(value)}; }
INLINE t_bfloat16 to_t_bfloat16(float value) { return (t_bfloat16){to_bfloat(value)}; }
INLINE t_float8_e4m3fn to_t_float8_e4m3fn(float value) { return (t_float8_e4m3fn){to_float8(value, 3, -6, 448)}; }
INLINE t_float8_e5m2 to_t_float8_e5m2(float value) { return (t_float8_e5m2){to_float8(value, 2, -14, 57344)}; }

#define JOINED(a, b) a##b
#define TO(type, value) JOINED(to_, type)(value)
#define ROUNDED(type, value) as_number(TO(type, value))
// 16 elements in one load, from an address that is a multiple of 16.
#define ALIGNED_RUN(type) struct __attribute__((aligned(16))) { type at[16]; }

// By their place in `Activation`.
enum { SILU, GELU_TANH, SIGMOID, RELU, IDENTITY, GELU };

INLINE float sigmoid_of(float x) { return 1 / (1 + exp(-x)); }

// The normal distribution's share below x, to 1e-7 (Abramowitz and Stegun, 26.2.17).
INLINE float normal_share(float x) {
    const float t = 1 / fma(fabs(x), 0.2316419f, 1.0f);
    const float series = fma(fma(fma(fma(0.5307027145f, t, -0.7265760135f), t, 0.7107068705f), t, -0.142248368f), t, 0.127414796f);
    const float tail = series * t * exp(x * x * -0.5f);
    return x < 0 ? tail : 1 - tail;
}

INLINE float activated_by(int activation, float x) {
    if (activation == GELU) return x * normal_share(x);
    if (activation >= RELU) return activation == RELU && x < 0 ? 0 : x;
    if (activation == GELU_TANH) return x * sigmoid_of(1.5957691216057308f * fma(0.044715f * x * x, x, x));
    return activation == SILU ? x * sigmoid_of(x) : sigmoid_of(x);
}
