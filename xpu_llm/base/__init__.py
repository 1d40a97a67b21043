"""Errors, sizes, JSON files and the limits of a run."""
