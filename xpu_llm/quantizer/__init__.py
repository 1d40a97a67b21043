"""`xpu-llm quantize`: rounding, calibrating and measuring."""
