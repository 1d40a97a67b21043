"""GGUF's tensor types."""
