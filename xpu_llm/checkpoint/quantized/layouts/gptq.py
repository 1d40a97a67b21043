"""GPTQ's layout and AWQ's. Both keep a module's rows along the last axis."""

from torch import Tensor

from xpu_llm.checkpoint.quantized.layouts.module import FLOATS, Layout, Module, words_around
from xpu_llm.quant import packed_words
from xpu_llm.quant.coded_rows import CodedRows

_SAMPLED_WEIGHTS, _LEAST_ROWS = 1 << 18, 32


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
            words, within = words_around(rows, bits)
            stored, less_one = module["qzeros"][:, words], module.scheme.zeros_less_one
            if module.scheme.is_symmetric:  # the zero is known, so it shows the format whatever the label
                first = packed_words.from_bit_stream(module["qzeros"][:1, : module.words(1)], bits, 1)
                less_one = int(first) != 1 << bits - 1
            unpack = packed_words.from_bit_stream_less_one if less_one else packed_words.from_bit_stream
            zeros = unpack(stored, bits, within.stop)[:, within].T
        return self._integers(codes, module["scales"][:, rows].T, zeros, "qzeros")

    def suits_other_format(self) -> bool:
        """Whether its weights lie a whole step off zero, as when zeros are read in the wrong format.

        Those of a trained matrix average out to a small part of a step.
        """
        module = self.module
        coded = self.read(slice(0, min(module.rows, max(_LEAST_ROWS, _SAMPLED_WEIGHTS // module.columns))))
        zeros = coded.levels
        assert isinstance(zeros, Tensor)
        # Groups that are cut short or reordered weigh the same as others here, which is near enough.
        offsets = coded.codes.sum(1) / module.columns - zeros.float().mean(1)
        expected = -1 if module.scheme.zeros_less_one else 1
        error = float(offsets.std()) / len(offsets) ** 0.5 if len(offsets) > 1 else 1
        return abs(float(offsets.mean()) - expected) < 0.4 and error < 0.25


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
