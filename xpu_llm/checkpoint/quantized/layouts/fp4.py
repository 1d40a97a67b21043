"""NVFP4 and MXFP4, as ModelOpt and compressed-tensors keep them: two codes to a byte, the first low."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xpu_llm.checkpoint.quantized.layouts.module import FLOATS, Module
from xpu_llm.checkpoint.reader import StoredTensor
from xpu_llm.quant import levels
from xpu_llm.quant.bit_planes import repacked_pairs
from xpu_llm.quant.codecs import grouped_codec, mxfp4_groups
from xpu_llm.quant.formats import BLOCK_COLUMNS, MXFP4, WeightFormat
from xpu_llm.quant.schemes import Scheme
from xpu_llm.quant.stored_formats import NVFP4_STEP_FACTOR

_LARGEST_E4M3, _LARGEST_EXPONENT = 0x7E, 0xFE


@dataclass(frozen=True, slots=True)
class Fp4Tensor(StoredTensor):
    module: Module
    codes: str
    whole_scale: str | None  # NVFP4's, of the whole matrix

    @classmethod
    def checked(cls, module: Module) -> "Fp4Tensor":
        is_compressed, is_nvfp4 = module.has("weight_packed"), module.scheme.layout == "nvfp4"
        codes = "weight_packed" if is_compressed else "weight"
        if module.columns % module.group_size:
            raise module.fault(
                codes, f"has {module.columns} columns, which are no groups of {module.group_size}"
            )
        module.check(codes, ("U8",), (module.rows, module.columns // 2))
        module.check(
            "weight_scale", ("F8_E4M3",) if is_nvfp4 else ("U8", "F8_E8M0"), (module.rows, module.groups)
        )
        if module.has("pre_quant_scale"):
            raise module.fault("pre_quant_scale", "scales the inputs, as AWQ does, which is not supported")
        if not is_nvfp4:
            return cls(module, codes, None)
        module.check(whole := "weight_global_scale" if is_compressed else "weight_scale_2", FLOATS, (), (1,))
        return cls(module, codes, whole)

    @property
    def scheme(self) -> Scheme:
        return self.module.scheme.at_width(self.module.columns)

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        pairs, scales = self.module[self.codes][rows].int(), self._scales(rows)
        values = torch.tensor(levels.E2M1)[torch.stack([pairs & 15, pairs >> 4], dim=-1)]
        if self.whole_scale is None:
            factors = (scales.int() << 23).view(torch.float32)
        else:
            factors = scales.view(torch.float8_e4m3fn).float() * self._whole_scale()
        return values.view(*scales.shape, -1).mul_(factors[..., None]).flatten(1)

    def read_as(self, format: WeightFormat, rows: slice, buffer: Tensor | None = None) -> Tensor:
        if format.name != self.module.scheme.format.name or format.group_size is None:
            return StoredTensor.read_as(self, format, rows)
        pairs, scales = self.module[self.codes][rows], self._scales(rows)
        if format == MXFP4:
            return mxfp4_groups(
                scales[..., None], repacked_pairs(pairs).unflatten(1, (-1, BLOCK_COLUMNS // 2))
            )
        lacking, size = -self.module.columns % format.group_size, self.module.group_size
        packed = repacked_pairs(torch.nn.functional.pad(pairs, (0, lacking // 2)))
        fields = torch.nn.functional.pad(scales, (0, lacking // size)).view(torch.float16)
        fields = fields.unflatten(1, (-1, format.group_size // BLOCK_COLUMNS))
        steps = torch.full_like(fields[..., :1], self._whole_scale() * NVFP4_STEP_FACTOR)
        return grouped_codec(format).join(
            torch.cat([steps, fields], dim=-1), packed.view(*steps.shape[:2], -1)
        )

    def _scales(self, rows: slice) -> Tensor:
        scales = self.module["weight_scale"][rows].view(torch.uint8)
        if int(scales.max()) > (_LARGEST_E4M3 if self.whole_scale else _LARGEST_EXPONENT):
            raise self.module.fault("weight_scale", "has scales that are NaN or negative. It is damaged")
        return scales

    def _whole_scale(self) -> float:
        assert self.whole_scale is not None
        stored = self.module[self.whole_scale].float()
        scale = float(1 / stored if self.whole_scale == "weight_global_scale" else stored)
        if not 0 <= scale * NVFP4_STEP_FACTOR < torch.finfo(torch.float16).max:
            raise self.module.fault(self.whole_scale, "is NaN, negative or far too large. It is damaged")
        return scale
