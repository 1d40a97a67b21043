"""What is known of the inputs of each of a model's matrices, kept in a cache file."""

from collections.abc import Iterable

import torch
from torch import Tensor

from xpu_llm.base.cache_file import CacheFile
from xpu_llm.base.errors import UserError
from xpu_llm.base.sizes import DIRECTIONS
from xpu_llm.base.weights_cache import WeightsCache
from xpu_llm.layers.weight import Weight
from xpu_llm.quant.rotation import InputSummary


class InputSummaries:
    """A record has one weight's name, and then in bfloat16 its column scales and its directions."""

    def __init__(self, file: CacheFile, weights: Iterable[Weight]) -> None:
        self._file = file
        self._weights = {weight.stack_name: weight for weight in weights}
        self._numbers: dict[str, int] = {}
        for number in range(len(file)):
            if (record := file.read(number)) is not None:
                self._numbers[record[: record.index(0)].decode()] = number
        self._latest: tuple[str, Tensor] | None = None

    @property
    def is_whole(self) -> bool:
        return self._numbers.keys() >= self._weights.keys()

    def begin(self, cache: WeightsCache) -> None:
        """Without room in the cache, they are kept in a temporary file."""
        most_bytes = self._file.bytes_for(
            len(name) + 2 + 2 * (weight.column_scale_rows + DIRECTIONS) * weight.columns
            for name, weight in self._weights.items()
        )
        if not (cache.begin(self._file, most_bytes) and self._file.claim(most_bytes)):
            self._file.discard()
            self._file.begin_temporary()
        self._numbers = {}

    def add(self, weight: Weight, column_scales: Tensor, directions: Tensor) -> None:
        name = weight.stack_name.encode()
        values = torch.cat([column_scales, directions]).bfloat16().view(torch.uint8)
        self._numbers[weight.stack_name] = len(self._file)
        self._file.append(name + bytes(2 - len(name) % 2) + values.numpy().tobytes())

    def of(self, weight: Weight, expert: int) -> InputSummary:
        """With all the columns, whichever of them a rank holds. `expert` counts through all ranks'."""
        whole = self._weights[name := weight.stack_name]
        if self._latest is None or self._latest[0] != name:
            if (record := self._file.read(self._numbers[name])) is None:
                raise UserError(f"The cached statistics of {name} were changed while in use. Start again.")
            values = torch.frombuffer(record, dtype=torch.bfloat16, offset=len(name) // 2 * 2 + 2)
            self._latest = name, values.view(-1, whole.columns).float()
        scales, directions = self._latest[1].tensor_split([whole.column_scale_rows])
        return InputSummary(scales[expert if whole.has_own_inputs else 0], directions)
