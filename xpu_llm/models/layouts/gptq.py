"""GPTQ's layout and AWQ's. Both keep a module's rows along the last axis."""

from torch import Tensor

from xpu_llm.models.layouts.module import FLOATS, Layout, Module, words_around
from xpu_llm.quant import packed_words
from xpu_llm.quant.coded_rows import CodedRows


class Gptq(Layout):
    __slots__ = ()
    group_index = "g_idx"

    def _check(self, module: Module) -> None:
        module.check("qweight", ("I32",), (module.words(module.columns), module.rows))
        module.check("scales", FLOATS, (module.groups, module.rows))
        if module.has("qzeros") or not module.scheme.is_symmetric:
            module.check("qzeros", ("I32",), (module.groups, module.words(module.rows)))

    def read(self, rows: slice) -> CodedRows:
        module, bits, zeros = self.module, self.module.scheme.bits, None
        codes = packed_words.from_bit_stream(module["qweight"][:, rows].T, bits, module.columns)
        if module.has("qzeros"):
            less_one = module.scheme.zeros_less_one
            unpack = packed_words.from_bit_stream_less_one if less_one else packed_words.from_bit_stream
            words, within = words_around(rows, bits)
            zeros = unpack(module["qzeros"][:, words], bits, within.stop)[:, within].T
        return self._integers(codes, module["scales"][:, rows].T, zeros, "qzeros")


class Awq(Layout):
    __slots__ = ()

    def _check(self, module: Module) -> None:
        module.check("qweight", ("I32",), (module.columns, module.words(module.rows)))
        module.check("scales", FLOATS, (module.groups, module.rows))
        if module.has("qzeros") or not module.scheme.is_symmetric:
            module.check("qzeros", ("I32",), (module.groups, module.words(module.rows)))

    def read(self, rows: slice) -> CodedRows:
        module, (words, within) = self.module, words_around(rows, 4)

        def unpacked(suffix: str) -> Tensor:
            return packed_words.from_awq_words(module[suffix][:, words].contiguous())[
                :, within
            ].T.contiguous()

        zeros = unpacked("qzeros") if module.has("qzeros") else None
        return self._integers(unpacked("qweight"), module["scales"][:, rows].T, zeros, "qzeros")
