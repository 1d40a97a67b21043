"""One decoder assembled from a ModelSpec, and the loader that fills it."""
