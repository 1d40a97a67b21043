"""A request's images on their way: first measured, then placed in the prompt, and decoded only at the end."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from PIL import Image

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.images.files import is_data_url, read_data_url
from xpu_llm.frontend.images.pixels import BadImageError, Source, Tile, measure
from xpu_llm.frontend.images.urls import Fetcher
from xpu_llm.ipc.messages import ImageTile
from xpu_llm.spec.images.processing import Layout, Size

Given = str | Image.Image  # a URL, or from a caller in this process the image itself


@dataclass(frozen=True)
class Picture:
    number: int  # among the request's, from 0
    source: Source
    size: Size


@dataclass(frozen=True)
class PlacedPicture:
    picture: Picture
    layout: Layout
    resample: int
    spans: Sequence[range]  # each tile's positions in the prompt

    def tiles(self, cut: Sequence[Tile] | None = None) -> list[ImageTile]:
        """Without `cut` they have no pixels yet, and serve to find room for them."""
        pairs = zip(self.spans, cut or [(b"", b"")] * len(self.spans), strict=True)
        return [ImageTile(span.start, span.stop, *self.layout.tile, *tile) for span, tile in pairs]


# A server has other clients, so it gathers a request's images in its own way.
GATHER: ContextVar[Callable[[Sequence[Given]], Sequence[Picture]] | None] = ContextVar("gather", default=None)


@contextmanager
def naming_image(number: int) -> Iterator[None]:
    try:
        yield
    except BadImageError as error:
        raise ApiError(f"Image {number + 1} {error}.", param="messages", code="invalid_image") from None


def gather_here(images: Sequence[Given], fetcher: Fetcher) -> list[Picture]:
    pictures = []
    for number, given in enumerate(images):
        with naming_image(number):
            source = _file(given, fetcher) if isinstance(given, str) else given
            pictures.append(Picture(number, source, measure(source)))
    return pictures


def _file(url: str, fetcher: Fetcher) -> bytearray:
    if is_data_url(url):
        return read_data_url(url)
    with ThreadPoolExecutor(1) as pool:  # this thread may run an event loop already, as in a notebook
        return pool.submit(asyncio.run, fetcher.fetch(url, lambda size: None)).result()
