"""Low-bit LLM inference with memory planned before it starts."""
