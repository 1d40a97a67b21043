"""Functions built on the exponential, in float32."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x):
    decay = tl.exp(-tl.abs(x))  # which cannot overflow
    return tl.where(x < 0, decay, 1.0) / (1.0 + decay)


@triton.jit
def normal_share(x):
    """The normal distribution's share below x, to 1e-7 (Abramowitz and Stegun, 26.2.17)."""
    t = 1.0 / (1.0 + 0.2316419 * tl.abs(x))
    series = (((0.5307027145 * t - 0.7265760135) * t + 0.7107068705) * t - 0.142248368) * t + 0.127414796
    tail = series * t * tl.exp(x * x * -0.5)
    return tl.where(x < 0, tail, 1.0 - tail)


@triton.jit
def activate(x, ACTIVATION):
    if ACTIVATION == "sigmoid":
        result = sigmoid(x)
    elif ACTIVATION == "silu":
        result = x * sigmoid(x)
    elif ACTIVATION == "relu":
        result = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "identity":
        result = x
    elif ACTIVATION == "gelu":
        result = x * normal_share(x)
    else:
        result = x * sigmoid(x * (1.59576912 + 0.0713548163 * x * x))  # (1 + tanh y) / 2 = sigmoid 2y
    return result


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))
    # log(1 + small) would round the slow heads' decay away.
    return tl.maximum(x, 0.0) + tl.where(small < 4e-3, small - 0.5 * small * small, tl.log(1.0 + small))


@triton.jit
def capped(x, CAP):
    """CAP * tanh(x / CAP)."""
    decay = tl.exp(tl.abs(x) * (-2.0 / CAP))
    return tl.where(x < 0, -CAP, CAP) * (1.0 - decay) / (1.0 + decay)
