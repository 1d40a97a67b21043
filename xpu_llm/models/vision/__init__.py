"""A vision tower with its projector: from a tile's pixels to the rows that stand for it in the decoder."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.base.run import Limits
from xpu_llm.checkpoint.vision.reader import TowerReader
from xpu_llm.ipc.messages import ImageTile
from xpu_llm.models.vision.forward import TowerPass
from xpu_llm.models.vision.inputs import TileWriter
from xpu_llm.models.vision.weights import bind_weights, check_tower, load_position_table, load_weights
from xpu_llm.quant.formats import Precision
from xpu_llm.spec.vision import VisionSpec
from xpu_llm.spec.vision.weights import TowerPrecision, tower_weights

__all__ = ["Tower", "check_tower"]


class Tower:
    def __init__(
        self,
        spec: VisionSpec,
        precision: Precision,
        limits: Limits,
        backend: Backend,
        tensors: Mapping[str, Tensor],
    ) -> None:
        assert limits.images is not None
        self.spec, self._backend, self._tensors = spec, backend, tensors
        self._groups = tower_weights(spec, TowerPrecision.beside(spec, precision, backend.traits))
        self._weights = bind_weights(self._groups, tensors, backend.traits)
        self._writer = TileWriter(spec, tensors, backend.progress)
        self._run: Callable[[], None] | None = None

    def load(self, config_path: Path, weight_paths: Sequence[Path] | None, staging: Tensor | None) -> None:
        """Without `weight_paths`, its weights are random."""
        reader = TowerReader(self.spec, config_path, weight_paths, staging)
        load_weights(reader, self._groups, self._weights, self._backend)
        if self.spec.positions:
            load_position_table(reader, self._tensors["vision.position_table"])

    def record(self) -> None:
        self._writer.fill_rope_table()
        self._run = self._backend.record_large(
            TowerPass(self.spec, self._backend, self._tensors, self._weights).run
        )

    def encode(self, tile: ImageTile) -> int:
        """Leaves so many rows in `vision.output`, in reading order."""
        assert self._run is not None
        tokens = self._writer.write(tile)
        self._run()
        return tokens
