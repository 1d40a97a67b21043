"""Lets a kernel start while those before it still run: NVIDIA's programmatic dependent launch.

With OVERLAPS, every program must wait before it touches what kernels write, and before it ends. Until then
it may read weights, and the step's counts and tables, which come from the host.
"""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.ptx import execute


@triton.jit
def let_next_start(OVERLAPS):
    if OVERLAPS:
        execute("griddepcontrol.launch_dependents; // $0")


@triton.jit
def wait(OVERLAPS):
    """For the end of all earlier kernels."""
    if OVERLAPS:
        execute("griddepcontrol.wait; // $0")


@triton.jit
def count_after_wait(count, OVERLAPS):
    let_next_start(OVERLAPS)
    rows = tl.load(count)
    wait(OVERLAPS)
    return rows
