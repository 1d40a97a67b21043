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

XL_INLINE Floats activate(Activation activation, Floats x) {
    if (activation == Activation::kSilu) return x * sigmoid(x);
    if (activation == Activation::kSigmoid) return sigmoid(x);
    if (activation == Activation::kRelu) return x < 0.0f ? Floats{} : x;
    if (activation == Activation::kIdentity) return x;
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
