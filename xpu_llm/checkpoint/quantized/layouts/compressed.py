"""The layouts of compressed-tensors, one of which FP8 checkpoints share."""

import torch

from xpu_llm.checkpoint.quantized.layouts.module import FLOATS, Layout, Module, unsigned, words_around
from xpu_llm.quant import packed_words
from xpu_llm.quant.codecs import grouped_codec
from xpu_llm.quant.coded_rows import CodedRows


class Packed(Layout):
    """compressed-tensors' pack-quantized."""

    __slots__ = ()
    group_index = "weight_g_idx"

    def _check(self, module: Module) -> None:
        module.check("weight_packed", ("I32",), (module.rows, module.words(module.columns)))
        scales = module.check("weight_scale", FLOATS, *self._scale_shapes())
        if module.has("weight_shape"):
            module.check("weight_shape", ("I32", "I64"), (2,))
            if (shape := module["weight_shape"].tolist()) != (implied := [module.rows, module.columns]):
                raise module.fault("weight_shape", f"says {shape}, but config.json implies {implied}")
        if module.has(zeros := "weight_zero_point") or not module.scheme.is_symmetric:
            # Earlier versions left them unpacked.
            is_packed = module.check(zeros, ("I32", "I8")).dtype == "I32"
            module.check(
                zeros,
                ("I32", "I8"),
                (module.words(module.rows), module.groups) if is_packed else scales.shape,
            )

    def read(self, rows: slice) -> CodedRows:
        module, bits, zeros = self.module, self.module.scheme.bits, None
        codes = packed_words.from_bit_stream(module["weight_packed"][rows], bits, module.columns)
        if module.has(suffix := "weight_zero_point") and module[suffix].dtype == torch.int32:
            words, within = words_around(rows, bits)
            zeros = packed_words.from_bit_stream(module[suffix][words].T, bits, within.stop)[:, within].T
        elif module.has(suffix):
            zeros = unsigned(self._by_row(suffix, rows), bits)
        return self._integers(codes, self._by_row("weight_scale", rows), zeros, suffix)


class Scaled(Layout):
    """A byte per weight: an 8-bit float, or a signed integer."""

    __slots__ = ()
    group_index = "weight_g_idx"

    @property
    def _scales(self) -> str:
        # Despite its name, the first multiplies the weights too.
        has_blocks = self.module.scheme.block_rows > 1 and not self.module.has("weight_scale")
        return "weight_scale_inv" if has_blocks or self.module.has("weight_scale_inv") else "weight_scale"

    def _check(self, module: Module) -> None:
        dtype = {0: "I8", 4: "F8_E4M3", 5: "F8_E5M2"}[module.scheme.format.exponent_bits]
        module.check("weight", (dtype,), (module.rows, module.columns))
        scales = module.check(self._scales, FLOATS, *self._scale_shapes())
        if dtype == "I8" and (module.has("weight_zero_point") or not module.scheme.is_symmetric):
            module.check("weight_zero_point", ("I8",), scales.shape)

    def read(self, rows: slice) -> CodedRows:
        module, format, bits = self.module, self.module.scheme.format, self.module.scheme.bits
        weight, scales = module["weight"][rows], self._by_row(self._scales, rows)
        if format.exponent_bits:
            one = int(torch.ones((), dtype=weight.dtype).view(torch.uint8))
            scales = scales.float() / grouped_codec(format).levels[one]  # ours are smaller by a power of two
            return CodedRows(weight.view(torch.uint8), scales, module.group_size, format)
        if int((codes := unsigned(weight, bits)).max()) >> bits:
            raise module.fault("weight", f"has values of more than the {bits} bits that config.json says")
        suffix = "weight_zero_point"
        zeros = unsigned(self._by_row(suffix, rows), bits) if module.has(suffix) else None
        return self._integers(codes, scales, zeros, suffix)
