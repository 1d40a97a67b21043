"""Keeps torch's elementary functions repeatable on Intel processors."""

import torch


def settle_vector_math() -> None:
    """Makes MKL choose its kernels on one thread.

    If two threads make the first call, one may get a kernel with errors of 2e-4 (pytorch/pytorch#188792).
    That call is usually for the rotary table, so replies would differ from one start to the next.
    """
    torch.ones(1, dtype=torch.float32, device="cpu").cos().sin().exp()
