"""What images make the host hold, from a request's body to the engine. docs/images.md explains each."""

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import MIB
from xpu_llm.memory.buffer import Buffer, Kind, Lifetime, Place

FILES_BYTES = 64 * MIB  # of all requests' images as they came, until they are decoded
SMALL_FILES_BYTES = 16 * MIB  # beyond that, so that a large upload does not keep other images out
DECODING_BYTES = 256 * MIB  # the process that decodes one image at a time
_SHARED_TILES_BYTES = 48 * MIB  # so that requests with few images still run together
# The server's, two while it is sent, and the engine's: that may be of a request that was aborted.
_TILE_COPIES = 4
_PATCH_PIXELS = 16 * 16  # no family's is larger


def tiles_bytes(limits: Limits) -> int:
    """Of all open requests' tiles. A prompt fits that is full of images, or has as many as it may."""
    if (images := limits.images) is None:
        return 0
    tile_pixels = min(images.most_pixels, images.tile_patches * _PATCH_PIXELS)
    filling = limits.max_model_len * tile_pixels // images.tile_tokens
    largest = 3 * min(images.per_prompt * images.most_pixels, filling + tile_pixels)
    return max(largest, min(largest * limits.max_num_seqs, _SHARED_TILES_BYTES))


def image_reserves(limits: Limits) -> list[Buffer]:
    if limits.images is None:
        return []
    sizes = {
        "image files": FILES_BYTES + SMALL_FILES_BYTES,
        "decoding an image": DECODING_BYTES,
        "images of open requests": _TILE_COPIES * tiles_bytes(limits),
    }
    return [
        Buffer(name, Kind.RESERVE, (size,), lifetime=Lifetime.SERVE, place=Place.HOST)
        for name, size in sizes.items()
    ]
