"""The host's part of a tile: it cuts the pixels into patches, and writes where each one lies.

A token's patches are neighbouring rows, and so are a window's tokens.
"""

from collections.abc import Mapping
from ctypes import c_int64

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from xpu_llm.base.sizes import ceil_div, strips
from xpu_llm.ipc.messages import ImageTile
from xpu_llm.models.vision.forward import rows_in
from xpu_llm.spec.vision import CHANNELS, VisionSpec

_LEVELS = 255


class TileWriter:
    def __init__(self, spec: VisionSpec, tensors: Mapping[str, Tensor], progress: c_int64) -> None:
        self._spec, self._tensors, self._progress = spec, tensors, progress
        self._most_patches = len(tensors["vision.hidden"])
        self._mean, self._std = (torch.tensor(own, dtype=torch.float32) for own in (spec.mean, spec.std))

    def fill_rope_table(self) -> None:
        """With angles of some kind, for a backend that tries its kernels on the table."""
        places = torch.arange(self._most_patches)
        self._write_rope(places, places.flip(0))

    def write(self, tile: ImageTile) -> int:
        """Returns how many tokens it has."""
        spec = self._spec
        height, width = tile.height // spec.patch_size, tile.width // spec.patch_size
        if not 0 < height * width <= self._most_patches or height % spec.merge or width % spec.merge:
            raise ValueError(
                f"a tile of {width} x {height} patches is not made of whole tokens of {spec.merge} x "
                f"{spec.merge}, or has more than the {self._most_patches} patches that were planned"
            )
        tokens, token_width = torch.arange(height * width // spec.token_patches), width // spec.merge
        self._write_batch(len(tokens))
        if spec.window:
            tokens = self._by_window(tokens, token_width, spec.window)
        within = torch.arange(spec.token_patches)
        rows = ((tokens // token_width * spec.merge)[:, None] + within // spec.merge).flatten()
        columns = ((tokens % token_width * spec.merge)[:, None] + within % spec.merge).flatten()
        self._write_patches(tile, rows, columns)
        if spec.positions:
            self._write_positions(rows, columns, height, width)
        if spec.rope:
            self._write_rope(rows, columns)
        return len(tokens)

    def _put(self, name: str, values: Tensor) -> None:
        self._tensors[f"vision.{name}"][: len(values)].copy_(values)

    def _write_batch(self, tokens: int) -> None:
        patches, each = tokens * self._spec.token_patches, self._spec.token_patches
        counts = {"patch_count": [patches], "token_count": [tokens], "sequence_count": [1]}
        for name, values in (counts | {"query_starts": [0, patches]}).items():
            self._put(name, torch.tensor(values))
        for name in ("positions", "slots"):
            self._put(name, torch.arange(patches))
        self._put("block_table", torch.arange(self._tensors["vision.block_table"].shape[1])[None])
        self._put("spans", torch.tensor([0, patches - 1]).expand(patches, 2))
        if self._spec.projector.pools:
            self._put("pool_starts", starts := torch.arange(0, patches, each))
            self._put("pool_ends", starts + each)

    def _by_window(self, tokens: Tensor, width: int, side: int) -> Tensor:
        """The tokens in the order of their windows. Those at the right and at the bottom may be smaller."""
        windows = tokens // width // side * ceil_div(width, side) + tokens % width // side
        order, sizes = windows.argsort(stable=True), windows.bincount() * self._spec.token_patches
        ends = sizes.cumsum(0)
        self._put(
            "window_spans", torch.stack([ends - sizes, ends - 1], dim=1).repeat_interleave(sizes, dim=0)
        )
        self._put("reading_order", order.argsort())
        return order

    def _write_patches(self, tile: ImageTile, rows: Tensor, columns: Tensor) -> None:
        size, width = self._spec.patch_size, self._spec.patch_columns
        pixels = np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, CHANNELS)
        squares = np.lib.stride_tricks.sliding_window_view(pixels, (size, size, CHANNELS))[::size, ::size, 0]
        patches = rows_in(self._tensors["vision.projected"], len(rows), width)
        for own in strips(range(len(rows)), width):
            values = torch.from_numpy(squares[rows[own].numpy(), columns[own].numpy()]).float()
            patches[own].copy_(values.div_(_LEVELS).sub_(self._mean).div_(self._std).flatten(1))
            self._progress.value += 1

    def _write_positions(self, rows: Tensor, columns: Tensor, height: int, width: int) -> None:
        """Each patch gets a weighted sum of a few of the table's rows."""
        table, side = self._tensors["vision.position_table"], self._spec.position_side
        if self._spec.positions == "axes":
            # A side that is longer than the table repeats its last entry.
            taps = torch.stack([columns, rows], dim=1).clamp_(max=len(table) // 2 - 1)
            taps[:, 1] += len(table) // 2
            weights = torch.ones(taps.shape, dtype=torch.float32)
        else:
            (above, share_above), (left, share_left) = _taps(rows, height, side), _taps(columns, width, side)
            taps = (above[:, :, None] * side + left[:, None]).flatten(1)
            weights = (share_above[:, :, None] * share_left[:, None]).flatten(1)
        for own in strips(range(len(rows)), self._spec.width):
            sums = embedding_bag(taps[own], table, mode="sum", per_sample_weights=weights[own])
            self._tensors["vision.hidden"][own].copy_(sums)
            self._progress.value += 1

    def _write_rope(self, rows: Tensor, columns: Tensor) -> None:
        table, rope = self._tensors["vision.rope"], self._spec.rope
        size = table.shape[1]
        if rope is None:
            table.copy_(torch.tensor([1.0, 0.0]).expand(len(table), size))
            return
        series = 1 / rope.theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
        first, second = (columns, rows) if rope.columns_first else (rows, columns)
        for own in strips(range(len(rows)), size):
            halves = first[own, None] * series[::2], second[own, None] * series[rope.alternates :: 2]
            angles = torch.cat(halves, dim=1)
            table[own].copy_(torch.cat([angles.cos(), angles.sin()], dim=1))


def _taps(places: Tensor, length: int, side: int) -> tuple[Tensor, Tensor]:
    """The two nearest of `side` entries whose ends lie on the first and the last place, and their shares."""
    exact = places.float() * (side - 1) / max(length - 1, 1)
    before = exact.floor()
    taps = torch.stack([before, before + 1], dim=1).long().clamp_(max=side - 1)
    return taps, torch.stack([1 - (exact - before), exact - before], dim=1)
