"""The kernels. They import nothing but Triton, so a compiler without torch can build them.

A grid may be larger than the work: each kernel reads its row count from a buffer. Arithmetic is in
float32, and never in float64, which Arc's A-series lacks.
"""
