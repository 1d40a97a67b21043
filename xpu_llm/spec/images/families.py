"""Each family's arithmetic. It rounds where transformers does, so that the sizes are the same."""

import math
from dataclasses import dataclass

from xpu_llm.base.sizes import ceil_div, round_up
from xpu_llm.spec.images.processing import DEFAULT_IMAGE_TOKENS, ImageProcessing, Layout, Size

_GEMMA_4_BUDGETS = (1120, 560, 280, 140, 70)  # of tokens, as it was trained


@dataclass(frozen=True)
class SmolVlmImages(ImageProcessing):
    tile_side: int
    longest_edge: int
    splits: bool = True

    placeholder = slot = image_token = "<image>"

    def layout(self, size: Size, most_pixels: int) -> Layout:
        side = self.tile_side
        edge = math.isqrt(most_pixels) // side * side if self.splits else self.longest_edge
        scaled = _with_longest_edge(size, min(edge, self.longest_edge), multiple=2)
        width, height = _with_longest_edge(scaled, round_up(max(scaled), side), multiple=side)
        whole_tiles = (max(width, side), max(height, side)) if self.splits else (side, side)
        return Layout((scaled, whole_tiles), (side, side))

    def text(self, layout: Layout) -> str:
        border, (columns, rows) = "<fake_token_around_image>", layout.grid
        lines = (
            "".join(f"{border}<row_{row + 1}_col_{column + 1}>{self.slot}" for column in range(columns))
            for row in range(rows)
        )
        parts = "\n".join(lines) + "\n\n" if layout.tiles > 1 else ""
        return f"{parts}{border}<global-img>{self.slot}{border}"

    def _largest(self, max_pixels: int | None) -> tuple[int, int, int]:
        side = self.tile_side
        tokens = (side // self.token_side) ** 2
        tiles = ceil_div(DEFAULT_IMAGE_TOKENS, tokens) if max_pixels is None else max_pixels // side**2
        across = max(1, min(math.isqrt(tiles), ceil_div(self.longest_edge, side))) if self.splits else 1
        largest = Layout(((across * side, across * side),), (side, side))
        return largest.tiles * side**2, (side // self.patch_size) ** 2, tokens


@dataclass(frozen=True)
class QwenImages(ImageProcessing):
    min_pixels: int
    max_pixels: int

    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    slot = image_token = "<|image_pad|>"

    def layout(self, size: Size, most_pixels: int) -> Layout:
        side, area, least = self.token_side, size[0] * size[1], min(self.min_pixels, most_pixels)
        columns, rows = (round(length / side) for length in size)
        if columns * rows * side**2 > most_pixels:
            columns, rows = (int(length / math.sqrt(area / most_pixels) / side) for length in size)
        elif columns * rows * side**2 < least:
            columns, rows = (math.ceil(length * math.sqrt(least / area) / side) for length in size)
        return _one_tile((columns, rows), side, most_pixels)

    def text(self, layout: Layout) -> str:
        return self.placeholder

    def _largest(self, max_pixels: int | None) -> tuple[int, int, int]:
        each = self.token_side**2
        pixels = max(each, min(max_pixels or DEFAULT_IMAGE_TOKENS * each, self.max_pixels))
        return pixels, pixels // each * self.merge**2, pixels // each


@dataclass(frozen=True)
class Gemma3Images(ImageProcessing):
    tile_side: int

    placeholder = slot = "<start_of_image>"  # not the image token, which some GGUF files lack
    image_token = "<image_soft_token>"

    def layout(self, size: Size, most_pixels: int) -> Layout:
        return Layout((tile := (self.tile_side, self.tile_side),), tile)

    def text(self, layout: Layout) -> str:
        return f"\n\n{self.slot}<end_of_image>\n\n"

    def _largest(self, max_pixels: int | None) -> tuple[int, int, int]:
        side = self.tile_side
        return side**2, (side // self.patch_size) ** 2, (side // self.token_side) ** 2


@dataclass(frozen=True)
class Gemma4Images(ImageProcessing):
    max_soft_tokens: int

    placeholder = slot = image_token = "<|image|>"

    def layout(self, size: Size, most_pixels: int) -> Layout:
        scale = math.sqrt(most_pixels / (size[0] * size[1]))
        columns, rows = (int(scale * length / self.token_side) for length in size)
        return _one_tile((columns, rows), self.token_side, most_pixels)

    def text(self, layout: Layout) -> str:
        return f"<|image>{self.slot}<image|>"

    def _largest(self, max_pixels: int | None) -> tuple[int, int, int]:
        each, tokens = self.token_side**2, self.max_soft_tokens
        if (allowed := DEFAULT_IMAGE_TOKENS if max_pixels is None else max_pixels // each) < tokens:
            tokens = next((budget for budget in _GEMMA_4_BUDGETS if budget <= allowed), max(1, allowed))
        return tokens * each, tokens * self.merge**2, tokens


@dataclass(frozen=True)
class MistralImages(ImageProcessing):
    longest_edge: int

    placeholder = slot = image_token = "[IMG]"
    break_token = "[IMG_BREAK]"

    def layout(self, size: Size, most_pixels: int) -> Layout:
        side, shrinking = self.token_side, max(1, max(size) / self.longest_edge)
        columns, rows = (ceil_div(int(length / shrinking), side) for length in size)
        if (excess := columns * rows * side**2 / most_pixels) > 1:
            columns, rows = (int(count / math.sqrt(excess)) for count in (columns, rows))
        return _one_tile((columns, rows), side, most_pixels)

    def text(self, layout: Layout) -> str:
        return f"{self.slot}[IMG_END]"

    def _largest(self, max_pixels: int | None) -> tuple[int, int, int]:
        each, across = self.token_side**2, ceil_div(self.longest_edge, self.token_side)
        tokens = max(1, min(DEFAULT_IMAGE_TOKENS if max_pixels is None else max_pixels // each, across**2))
        return tokens * each, tokens * self.merge**2, tokens + min(tokens, across) - 1


def _with_longest_edge(size: Size, edge: int, multiple: int) -> Size:
    """The other edge is rounded up."""
    aspect = size[0] / size[1]
    other = max(1, round_up(int(edge / aspect if aspect >= 1 else edge * aspect), multiple))
    return (edge, other) if aspect >= 1 else (other, edge)


def _one_tile(token_grid: Size, side: int, most_pixels: int) -> Layout:
    """Rounding up may have passed the cap, above all in a thin image. Then the longer edge gives way."""
    most = most_pixels // side**2
    shorter = min(max(1, min(token_grid)), math.isqrt(most))
    longer = min(max(1, *token_grid), most // shorter)
    columns, rows = (longer, shorter) if token_grid[0] >= token_grid[1] else (shorter, longer)
    return Layout((tile := (columns * side, rows * side),), tile)
