"""What all families' image processing has in common. It deals in sizes only, and touches no pixel."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from xpu_llm.base.run import ImageLimits

DEFAULT_IMAGES_PER_PROMPT = 32
DEFAULT_IMAGE_TOKENS = 1280

Size = tuple[int, int]  # width and height, as in Pillow


class Layout(NamedTuple):
    """What is done to one image."""

    sizes: tuple[Size, ...]  # it is resized to each in turn
    tile: Size

    @property
    def grid(self) -> Size:
        """Columns and rows. An image that is cut is also shown whole, in one more tile."""
        return self.sizes[-1][0] // self.tile[0], self.sizes[-1][1] // self.tile[1]

    @property
    def tiles(self) -> int:
        return 1 if self.grid == (1, 1) else self.grid[0] * self.grid[1] + 1

    @property
    def tile_bytes(self) -> int:
        return 3 * self.tile[0] * self.tile[1]


@dataclass(frozen=True)
class ImageProcessing(ABC):
    patch_size: int
    merge: int  # so many patches across and down make one token
    resample: int  # Pillow's number of the filter

    placeholder: ClassVar[str]  # what the family's chat templates write for an image
    slot: ClassVar[str]  # the token that `text` has once for each tile
    image_token: ClassVar[str]  # it stands for a row of the tower's output
    break_token: ClassVar[str | None] = None  # between a tile's rows of tokens

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.merge

    def token_grid(self, tile: Size) -> Size:
        return tile[0] // self.token_side, tile[1] // self.token_side

    def limits(self, per_prompt: int | None, max_pixels: int | None) -> ImageLimits:
        """None stands for the default. The cap is kept within what the model takes."""
        images = DEFAULT_IMAGES_PER_PROMPT if per_prompt is None else per_prompt
        return ImageLimits(images, *self._largest(max_pixels))

    @abstractmethod
    def layout(self, size: Size, most_pixels: int) -> Layout:
        """`most_pixels` is that of `limits`."""

    @abstractmethod
    def text(self, layout: Layout) -> str:
        """What takes the placeholder's place."""

    @abstractmethod
    def _largest(self, max_pixels: int | None) -> tuple[int, int, int]:
        """The pixels of an image, and the patches and the positions of a tile."""
