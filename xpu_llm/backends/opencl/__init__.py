"""Our own OpenCL kernels: the backend for Intel's GPUs, which also runs on a CPU runtime."""
