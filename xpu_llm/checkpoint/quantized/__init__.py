"""Safetensors that other tools have quantized."""
