"""How each family resizes an image, cuts it into tiles, and writes it into a prompt."""

from xpu_llm.spec.images.processing import ImageProcessing

__all__ = ["ImageProcessing"]
