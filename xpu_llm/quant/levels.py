"""What each code of the table formats stands for, as a share of its group's largest size."""

# QLoRA's NormalFloat (Dettmers et al., 2023), in bitsandbytes' order.
NF4 = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
# bitsandbytes' 4-bit float, in its order.
FP4 = tuple(sign * size / 192 for sign in (1, -1) for size in (0, 1, 128, 192, 64, 96, 32, 48))
# E2M1, as the OCP Microscaling formats have it. Unlike the others, these are not shares.
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
# The 3-bit NormalFloat of AFPQ (Zhang et al., 2023), rounded to 63rds so that byte products can take it.
NF3 = tuple(steps / 63 for steps in (-63, -34, -16, 0, 12, 24, 39, 63))


def rotated(bits: int) -> tuple[float, ...]:
    """Odd codes move up by a quarter of the range, so the middle is twice as dense as the tails.

    That suits Gaussian weights nearly as well as the best table, and takes no look-up. These are not shares.
    """
    steps = [code + ((code & 1) << bits - 2) for code in range(1 << bits)]
    return tuple(step - steps[-1] / 2 for step in steps)


# By bits, the scale at which those levels round a standard Gaussian best.
ROTATED_STEPS = {3: 0.4885, 4: 0.2835, 5: 0.1585, 6: 0.087}
