"""The ops as Triton kernels, for any device that Triton compiles for."""
