"""The tiles that a request's choices share. They have pixels only while the engine may need them."""

from collections.abc import Callable, Sequence

from xpu_llm.frontend.images.pictures import PlacedPicture, naming_image
from xpu_llm.frontend.images.pixels import cut
from xpu_llm.ipc.messages import EngineRequest, ImageTile


class SharedTiles:
    def __init__(
        self, pictures: Sequence[PlacedPicture], requests: Sequence[EngineRequest], room_bytes: int
    ) -> None:
        """`room_bytes` is for all open requests. The engine gets a copy with each choice that is open."""
        self.pictures = pictures  # until they are decoded
        self.bytes = sum(placed.layout.tiles * placed.layout.tile_bytes for placed in pictures)
        self.copies = max(1, min(len(requests), room_bytes // 2 // self.bytes))  # the rest is for others
        self._requests = requests
        self._on_drop: Callable[[], None] = lambda: None
        self._share([tile for placed in pictures for tile in placed.tiles()])

    def fill(self, tiles: Sequence[ImageTile], on_drop: Callable[[], None]) -> None:
        self.pictures, self._on_drop = (), on_drop
        self._share(tiles)

    def decode_here(self) -> None:
        """Unless they are filled already."""
        tiles = []
        for placed in self.pictures:
            with naming_image(placed.picture.number):
                tiles += placed.tiles(cut(placed.picture.source, placed.layout, placed.resample))
        if tiles:
            self.fill(tiles, self._on_drop)

    def drop(self) -> None:
        self._share(())
        self._on_drop()

    def _share(self, tiles: Sequence[ImageTile]) -> None:
        shared = tuple(tiles)
        for request in self._requests:
            request.images = shared
