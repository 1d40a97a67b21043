"""The layouts of bitsandbytes."""

import json

import torch

from xpu_llm.base.config_file import Fields
from xpu_llm.base.sizes import ceil_div
from xpu_llm.checkpoint.quantized.layouts.module import FLOATS, Layout, Module, unsigned
from xpu_llm.quant import packed_words
from xpu_llm.quant.codecs import grouped_codec
from xpu_llm.quant.coded_rows import CodedRows


class BitsAndBytes8(Layout):
    __slots__ = ()

    def _check(self, module: Module) -> None:
        module.check("weight", ("I8",), (module.rows, module.columns))
        module.check("SCB", FLOATS, (module.rows,))
        if module.has("weight_format") and bool(module["weight_format"].any()):
            raise module.fault("weight_format", "names a GPU's own tiling. Only rows are supported")

    def read(self, rows: slice) -> CodedRows:
        scales = self.module["SCB"][rows, None].float() / 127
        return self._integers(unsigned(self.module["weight"][rows], 8), scales, None, "")


class BitsAndBytes4(Layout):
    """Blocks run on from one row into the next. With nested scales, those are 8-bit codes in blocks."""

    __slots__ = ("_block_size", "_nested")

    def _check(self, module: Module) -> None:
        format, size = module.scheme.format, module.rows * module.columns
        state = self._state(suffix := f"weight.quant_state.bitsandbytes__{format.name}")
        if (shape := state.values.get("shape")) != (implied := [module.rows, module.columns]):
            raise module.fault(suffix, f"has the shape {shape}, but config.json implies {implied}")
        self._block_size, self._nested = state.count("blocksize"), None
        if self._block_size % module.group_size:
            raise module.fault(suffix, f"has blocksize {self._block_size}. Supported: multiples of 64")
        # Its bytes may be stored under any type.
        if module.check("weight", ("U8", "I8", *FLOATS)).bytes != ceil_div(size, 2):
            raise module.fault("weight", f"does not hold {size} weights of 4 bits")
        module.check("weight.quant_map", ("F32",), (16,))
        if not torch.allclose(module["weight.quant_map"], grouped_codec(format).levels, rtol=1e-3, atol=0):
            raise module.fault("weight.quant_map", f"does not have the levels of {format.name}")
        blocks = ceil_div(size, self._block_size)
        if "nested_blocksize" not in state:
            module.check("weight.absmax", ("F32",), (blocks,))
            return
        if not isinstance(offset := state.values.get("nested_offset"), int | float):
            raise state.invalid("nested_offset", "a number")
        self._nested = state.count("nested_blocksize"), offset
        module.check("weight.absmax", ("U8",), (blocks,))
        module.check("weight.nested_absmax", ("F32",), (ceil_div(blocks, self._nested[0]),))
        module.check("weight.nested_quant_map", ("F32",), (256,))

    def _state(self, suffix: str) -> Fields:
        self.module.check(suffix, ("U8",))
        try:
            return Fields(json.loads(self.module[suffix].numpy().tobytes()), f"{self.module.name}.{suffix}")
        except (ValueError, AttributeError, RecursionError):
            raise self.module.fault(suffix, "is not a JSON object") from None

    def read(self, rows: slice) -> CodedRows:
        module, columns = self.module, self.module.columns
        first, end = rows.start * columns, rows.stop * columns
        data = module["weight"].flatten().view(torch.uint8)[first // 2 : ceil_div(end, 2)]
        codes = packed_words.from_high_nibble_first(data)[first % 2 :][: end - first].view(-1, columns)
        size = min(columns & -columns, module.group_size)  # no block ends within so many columns
        blocks = torch.arange(first, end, size) // self._block_size
        scales = module["weight.absmax"][blocks]
        if self._nested is not None:
            factors = module["weight.nested_absmax"][blocks // self._nested[0]]
            scales = module["weight.nested_quant_map"][scales.int()] * factors + self._nested[1]
        return CodedRows(codes, scales.view(len(codes), -1), size, module.scheme.format)
