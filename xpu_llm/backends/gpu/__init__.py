"""The backend for XPU and CUDA: several candidates per op, of which a self-check picks one."""
