"""gpt-oss's experts: NAME_blocks has two codes to a byte, the first low, and NAME_scales their exponents."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.reader import FileTensor, StoredTensor
from xpu_llm.quant.bit_planes import repacked_pairs
from xpu_llm.quant.codecs import grouped_codec, mxfp4_groups
from xpu_llm.quant.formats import BLOCK_COLUMNS, MXFP4, WeightFormat

_NOT_A_NUMBER = 0xFF


@dataclass(frozen=True, slots=True)
class Mxfp4Experts(StoredTensor):
    name: str
    blocks: FileTensor
    scales: FileTensor

    @classmethod
    def find(
        cls, name: str, shape: tuple[int, ...], lookup: Callable[[str], FileTensor | None]
    ) -> "Mxfp4Experts":
        (experts, rows, columns), found = shape, []
        count = columns // BLOCK_COLUMNS
        for suffix, own in (
            ("blocks", (experts, rows, count, BLOCK_COLUMNS // 2)),
            ("scales", (experts, rows, count)),
        ):
            if (tensor := lookup(f"{name}_{suffix}")) is None:
                raise InputError(
                    f"The checkpoint lacks the tensor {name}_{suffix}, though config.json says mxfp4."
                )
            if (tensor.dtype, tensor.shape) != ("U8", own) or columns % BLOCK_COLUMNS:
                raise InputError(
                    f"{name}_{suffix} in {tensor.path} is {tensor.dtype} {list(tensor.shape)}, "
                    f"but config.json (mxfp4, {columns} columns) implies U8 {list(own)}."
                )
            found.append(replace(tensor, shape=(experts * rows, tensor.bytes // (experts * rows))))
        return cls(name, *found)

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        return grouped_codec(MXFP4).dequantize(
            self.read_as(MXFP4, rows), self.scales.shape[1] * BLOCK_COLUMNS
        )

    def read_as(self, format: WeightFormat, rows: slice, buffer: Tensor | None = None) -> Tensor:
        if format != MXFP4:
            return StoredTensor.read_as(self, format, rows, buffer)
        pairs, scales = self.blocks.read(rows, buffer), self.scales.read(rows)
        if bool((scales == _NOT_A_NUMBER).any()):
            raise InputError(f"{self.name} has scales that are NaN. It is damaged.")
        return mxfp4_groups(scales[..., None], repacked_pairs(pairs).unflatten(1, (-1, BLOCK_COLUMNS // 2)))
