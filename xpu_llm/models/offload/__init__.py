"""Runs the part of a model that a GPU has no room for on the CPU."""
