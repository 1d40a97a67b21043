// Functions built on the exponential.
#pragma once

#include "abi.h"
#include "simd.h"

namespace xl {

XL_INLINE Floats minus_magnitude(Floats x) { return (Floats)((Bits)x | 0x80000000); }

// From e^-|x|, which cannot overflow.
XL_INLINE Floats sigmoid(Floats x) {
    const Floats decay = exp_nonpositive(minus_magnitude(x));
    return (x < 0.0f ? decay : splat(1.0f)) / (decay + 1.0f);
}

// The normal distribution's share below x, to 1e-7 (Abramowitz and Stegun, 26.2.17).
XL_INLINE Floats normal_share(Floats x) {
    const Floats t = 1.0f / fma(minus_magnitude(x), splat(-0.2316419f), splat(1.0f));
    Floats series = splat(0.5307027145f);
    XL_UNROLL for (float coefficient : {-0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f}) {
        series = fma(series, t, splat(coefficient));
    }
    const Floats tail = series * t * exp_nonpositive(x * x * -0.5f);
    return x < 0.0f ? tail : 1.0f - tail;
}

XL_INLINE Floats activate(Activation activation, Floats x) {
    if (activation == Activation::kSilu) return x * sigmoid(x);
    if (activation == Activation::kSigmoid) return sigmoid(x);
    if (activation == Activation::kRelu) return x < 0.0f ? Floats{} : x;
    if (activation == Activation::kIdentity) return x;
    if (activation == Activation::kGelu) return x * normal_share(x);
    return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));  // (1 + tanh y) / 2 = sigmoid 2y
}

// cap * tanh(x / cap). Near 0 the quotient would lose digits that the cap then magnifies, so a series is used.
XL_INLINE Floats soft_cap(Floats x, float cap) {
    const Floats y = x * (1.0f / cap), square = y * y;
    Floats series = splat(62.0f / 2835);
    XL_UNROLL for (float coefficient : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) {
        series = fma(series, square, splat(coefficient));
    }
    const Floats decay = exp_nonpositive(minus_magnitude(y + y));
    const Floats magnitude = (1.0f - decay) / (1.0f + decay) * cap;
    return square < 0.0625f ? x * series : x < 0.0f ? -magnitude : magnitude;
}

XL_INLINE void gate_row(Activation activation, const float* gates, const float* up, int64_t width, float* out) {
    for (int64_t i = 0; i < width; i += kLanes) {
        store(out + i, activate(activation, load(gates + i, width - i)) * load(up + i, width - i), width - i);
    }
}

}  // namespace xl
