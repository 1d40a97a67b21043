"""Tries kernels on the user's device, and chooses among the correct ones."""
