"""`xpu-llm chat`."""
