"""The xpu-llm command."""
