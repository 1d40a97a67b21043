"""Finds a model's files, and reads their settings and tensors."""
