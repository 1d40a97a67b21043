"""Every op in plain torch: slow, obvious, and the standard for the other backends."""
