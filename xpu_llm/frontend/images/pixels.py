"""From an image file to its tiles, in bounded memory. The decoding process imports this, so keep it light."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from io import BytesIO

from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from xpu_llm.spec.images.processing import Layout, Size

Source = bytes | bytearray | Image.Image
Tile = tuple[bytes, bytes]  # its pixels and its digest

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
# What the plan's reserve for decoding holds. A JPEG is scaled as it is decoded, and a WebP exists four times.
_MOST_PIXELS = {"JPEG": 120_000_000, "MPO": 120_000_000, "WEBP": 13_000_000}
_MOST_OTHER_PIXELS = 51_000_000
_MOST_PROGRESSIVE_SAMPLES = 80_000_000  # all are held, at two bytes each, until the last scan
_LONGEST_EDGE = 65_535
_EXACT_PIXELS = 4096**2  # a larger image is first shrunk in a cheaper way than transformers' own
_LEFT_TO_FILTER = 1.25  # of the scale, by that shrinking
_STRIP_PIXELS = 1 << 19
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS = 5


class BadImageError(Exception):
    """Its message goes on from "The image"."""


def measure(source: Source) -> Size:
    """When it is upright. Only the header is read."""
    with _naming_faults():
        image = _opened(source)
        return _turned(image.size, _orientation(image))


def cut(source: Source, layout: Layout, resample: int) -> list[Tile]:
    with _naming_faults():
        image = _opened(source)
        orientation = _orientation(image)
        wanted = _turned(layout.sizes[0], orientation)
        if image is not source and (factor := _shrinking(image.size, wanted)) > 1:
            image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
        # Each step lets go of the image before it.
        image = _in_rgb(image, _shrinking(image.size, wanted))
        if orientation in _UPRIGHT:
            image = image.transpose(_UPRIGHT[orientation])
        for size in layout.sizes:
            image = image.resize(size, resample)
        return list(map(_tile, _pieces(image, layout, resample)))


@contextmanager
def _naming_faults() -> Iterator[None]:
    try:
        yield
    except BadImageError:
        raise
    except Image.DecompressionBombError:
        raise BadImageError(f"has more than {max(_MOST_PIXELS.values()):,} pixels. Make it smaller") from None
    except MemoryError:
        raise BadImageError("takes too much memory to decode. Make it smaller, or send a JPEG") from None
    except UnidentifiedImageError:
        raise BadImageError("is not a JPEG, PNG, WebP or GIF file, or its header is damaged") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise BadImageError(f"is damaged: {str(error).rstrip('.')}") from None


def _opened(source: Source) -> Image.Image:
    if isinstance(source, Image.Image):
        if 0 in source.size:
            raise BadImageError("has no pixels")
        return source
    if source[:4] == b"RIFF" and source[8:12] == b"WEBP":
        _check_size(_webp_size(bytes(source[12:30])), "WEBP")  # opening one allocates its canvases
    image = Image.open(BytesIO(source), formats=_FORMATS)
    _check_size(image.size, str(image.format))
    if isinstance(image, JpegImagePlugin.JpegImageFile) and image.info.get("progressive"):
        shares = [across * down for _, across, down, _ in image.layer]
        if image.width * image.height > (most := _MOST_PROGRESSIVE_SAMPLES * max(shares) // sum(shares)):
            raise BadImageError(f"is a progressive JPEG of more than {most:,} pixels. Make it smaller")
    return image


def _check_size(size: Size, format: str) -> None:
    most = _MOST_PIXELS.get(format, _MOST_OTHER_PIXELS)
    if size[0] * size[1] > most or max(size) > _LONGEST_EDGE:
        raise BadImageError(
            f"has {size[0]} by {size[1]} pixels, and a {format} file may have {most:,}, "
            f"with edges of up to {_LONGEST_EDGE:,}. Make it smaller"
        )


def _webp_size(chunk: bytes) -> Size:
    """From the start of its first chunk, which is extended, lossless or lossy."""
    if chunk.startswith(b"VP8X"):
        return int.from_bytes(chunk[12:15], "little") + 1, int.from_bytes(chunk[15:18], "little") + 1
    if chunk.startswith(b"VP8L"):
        bits = int.from_bytes(chunk[9:13], "little")
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    return int.from_bytes(chunk[14:16], "little") & 0x3FFF, int.from_bytes(chunk[16:18], "little") & 0x3FFF


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers show a photo whose notes are damaged
        # A PNG's own method would decode the image, to look behind it.
        if (value := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in _UPRIGHT:
            return int(value)
    return 1


def _turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= _FIRST_SIDEWAYS else size


def _shrinking(size: Size, wanted: Size) -> int:
    if (needed := math.ceil(math.sqrt(size[0] * size[1] / _EXACT_PIXELS))) == 1:
        return 1
    return max(needed, int(min(size[0] / wanted[0], size[1] / wanted[1]) / _LEFT_TO_FILTER))


def _in_rgb(image: Image.Image, shrinking: int) -> Image.Image:
    """Strip by strip, so that a large image is held only once."""
    image.load()
    width, height = image.size
    result = Image.new("RGB", (math.ceil(width / shrinking), math.ceil(height / shrinking)))
    rows = max(1, _STRIP_PIXELS // (width * shrinking)) * shrinking
    for top in range(0, height, rows):
        strip = _on_white(image.crop((0, top, width, min(top + rows, height))))
        result.paste(strip.reduce(shrinking), (0, top // shrinking))
    return result


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # grey, which `convert` would clip
        return image.convert("I").point(lambda value: value / 257 + 0.5).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    white, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(image, mask=image)
    return white


def _pieces(image: Image.Image, layout: Layout, resample: int) -> Iterator[Image.Image]:
    width, height = layout.tile
    if layout.tiles > 1:
        for top in range(0, image.height, height):
            for left in range(0, image.width, width):
                yield image.crop((left, top, left + width, top + height))
        image = image.resize(layout.tile, resample)
    yield image


def _tile(image: Image.Image) -> Tile:
    digest, pixels = sha256(b"%d %d " % image.size), image.tobytes()
    digest.update(pixels)
    return pixels, digest.digest()
