"""What some rows bring beside their tokens: an adapter, images, or a wish for their hidden states."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from types import MappingProxyType

import msgspec

from xpu_llm.ipc.messages import EngineRequest, ImageTile
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.step_plan import Row
from xpu_llm.spec.model import ModelSpec


class TileInRow(msgspec.Struct, frozen=True, array_like=True):
    tile: ImageTile
    token: int  # that stands for its rows; others between them are text
    rows_before: int  # of its own, in earlier steps
    rope_shift: int  # of the text before it


class RowInputs(msgspec.Struct, frozen=True, array_like=True):
    adapter: int | None = None
    tiles: tuple[TileInRow, ...] = ()
    # With M-RoPE an image takes fewer positions than tokens. So much for the text after the row's tiles.
    rope_shift: int = 0
    pooled: range = range(0)  # the positions whose final states are averaged
    second_text: int | None = None


NO_INPUTS: Mapping[int, RowInputs] = MappingProxyType({})  # by request


def grid(model: ModelSpec, tile: ImageTile) -> tuple[int, int]:
    """Its tokens down and across."""
    assert model.vision is not None
    side = model.vision.patch_size * model.vision.merge
    return tile.height // side, tile.width // side


def describe_inputs(request: Request, given: EngineRequest, model: ModelSpec) -> None:
    """Tells the scheduler what may be reused, and where a step may end."""
    if given.adapter is not None:
        request.cache_salt += b"adapter %d" % given.adapter
    request.images = [(tile.start, b"%d %d " % (tile.start, tile.end) + tile.digest) for tile in given.images]
    if model.has_spans:
        spans = (range(tile.start, tile.end) for tile in given.images)
        request.spans = [range(request.prompt_length)] if model.encoder else list(spans)
    request.reads_all = given.pooling in ("first", "mean") or model.encoder is not None


class RequestInputs:
    def __init__(self, model: ModelSpec, request: EngineRequest) -> None:
        self._length = len(request.prompt)
        has_mrope = model.vision is not None and model.vision.mrope is not None
        shifts = (
            max(grid(model, tile)) - (tile.end - tile.start) if has_mrope else 0 for tile in request.images
        )
        self._shifts = list(accumulate(shifts, initial=0))  # before each tile
        self._ends = [tile.end for tile in request.images]
        self._request = msgspec.structs.replace(request, prompt=())

    @staticmethod
    def are_needed(request: EngineRequest) -> bool:
        return bool(request.images or request.pooling or request.adapter is not None)

    def of_row(self, row: Row, tokens: Sequence[int]) -> RowInputs:
        request, index, tiles = self._request, bisect_right(self._ends, row.start), []
        while index < len(self._ends) and (tile := request.images[index]).start < row.end:
            token = tokens[tile.start]
            tiles.append(
                TileInRow(tile, token, tokens[tile.start : row.start].count(token), self._shifts[index])
            )
            index += 1
        first, end = {
            "first": (0, 1),
            "mean": (0, self._length),
            "last": (self._length - 1, self._length),
        }.get(request.pooling or "", (0, 0))
        pooled = range(max(first, row.start), min(end, row.end))
        return RowInputs(request.adapter, tuple(tiles), self._shifts[index], pooled, request.second_text)
