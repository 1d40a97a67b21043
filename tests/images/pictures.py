"""Pictures to test with, and the parts that carry them."""

import base64
import struct
import zlib
from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def disc(colour, size=(320, 240)):
    image, (x, y), radius = Image.new("RGB", size, "white"), (size[0] // 2, size[1] // 2), min(size) // 3
    ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return image


def saved(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def turned_by(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def png_claiming(width, height):
    """Its header is sound, and its pixels are missing."""
    file = bytearray(saved(Image.new("RGB", (1, 1))))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


def in_base64(file):
    return base64.b64encode(file if isinstance(file, bytes) else saved(file)).decode()


def data_url(file):
    return f"data:image/png;base64,{in_base64(file)}"


def part(file):
    return {"type": "image_url", "image_url": {"url": file if isinstance(file, str) else data_url(file)}}


def block(file):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(file)}}


def text(words):
    return {"type": "text", "text": words}


def asking(*parts):
    return [{"role": "user", "content": [text(one) if isinstance(one, str) else one for one in parts]}]
