"""A quantized module's tensors, checked against its scheme, and what all layouts of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import ceil_div
from xpu_llm.checkpoint.reader import FLOAT_TYPES, FileTensor
from xpu_llm.quant.coded_rows import CodedRows
from xpu_llm.quant.schemes import WHOLE_ROW, Scheme

FLOATS = tuple(FLOAT_TYPES)
_Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Module:
    name: str
    rows: int
    columns: int
    scheme: Scheme
    lookup: Callable[[str], FileTensor | None]
    mapped: Callable[[FileTensor], Tensor]

    @property
    def group_size(self) -> int:
        return self.columns if self.scheme.group_size == WHOLE_ROW else self.scheme.group_size

    @property
    def groups(self) -> int:
        return ceil_div(self.columns, self.group_size)

    def words(self, codes: int) -> int:
        return ceil_div(codes * self.scheme.bits, 32)

    def has(self, suffix: str) -> bool:
        return self.lookup(f"{self.name}.{suffix}") is not None

    def check(self, suffix: str, dtypes: Sequence[str], *shapes: _Shape) -> FileTensor:
        """Without `shapes`, any will do."""
        if (tensor := self.lookup(f"{self.name}.{suffix}")) is None:
            raise InputError(
                f"The checkpoint lacks the tensor {self.name}.{suffix}, "
                f"though config.json says that this module is {self.scheme.name}."
            )
        if tensor.dtype not in dtypes or (shapes and tensor.shape not in shapes):
            expected = " or ".join(dtypes) + (f" {list(shapes[0])}" if shapes else "")
            found = f"is {tensor.dtype} {list(tensor.shape)}"
            raise self.fault(suffix, f"{found}, but config.json ({self.scheme.name}) implies {expected}")
        return tensor

    def fault(self, suffix: str, what: str) -> InputError:
        tensor = self.lookup(name := f"{self.name}.{suffix}")
        return InputError(f"{name}{f' in {tensor.path}' if tensor else ''} {what}.")

    def __getitem__(self, suffix: str) -> Tensor:
        tensor = self.lookup(f"{self.name}.{suffix}")
        assert tensor is not None
        return self.mapped(tensor)


class Layout(ABC):
    """Constructing one checks the module's tensors."""

    __slots__ = ("module",)
    group_index: ClassVar[str | None] = None  # the tensor that has each column's group

    def __init__(self, module: Module) -> None:
        self.module = module
        self._check(module)
        if self.group_index is not None and module.has(self.group_index):
            module.check(self.group_index, ("I32", "I64"), (module.columns,))
            self._check_groups(self.group_index)
        elif self.group_index is not None and module.scheme.is_permuted and module.groups > 1:
            module.check(self.group_index, ("I32",))

    @abstractmethod
    def _check(self, module: Module) -> None: ...

    @abstractmethod
    def read(self, rows: slice) -> CodedRows:
        """The codes are in the columns' own order."""

    def order(self) -> Tensor | None:
        """Of the columns, such that each group lies together. None: they do already."""
        module = self.module
        if self.group_index is None or not module.scheme.is_permuted or module.groups == 1:
            return None
        return module[self.group_index].argsort(stable=True).int()

    def _check_groups(self, suffix: str) -> None:
        module = self.module
        groups, plain = module[suffix].long(), torch.arange(module.columns) // module.group_size
        if torch.equal(groups, plain) or (module.groups == 1 and bool((groups == -1).all())):  # -1: unset
            return
        if not torch.equal(groups.sort().values, plain):
            raise module.fault(suffix, f"does not put {module.group_size} columns in each group")
        if not module.scheme.is_permuted:
            raise module.fault(suffix, "reorders the columns, but config.json sets no desc_act or actorder")

    def _integers(self, codes: Tensor, scales: Tensor, zeros: Tensor | None, zeros_suffix: str) -> CodedRows:
        module = self.module
        middle = 1 << module.scheme.bits - 1
        if zeros is None:
            zeros = torch.full(scales.shape, middle, dtype=torch.uint8)
        elif module.scheme.is_symmetric and bool((zeros != middle).any()):
            found = int(zeros[zeros != middle][0])
            setting = "sym" if module.scheme.layout == "gptq" else "symmetry"
            what = f"has a zero point of {found}, where config.json implies {middle}. Its {setting} is wrong"
            raise module.fault(zeros_suffix, what)
        return CodedRows(codes, scales.float(), module.group_size, zeros)

    def _by_row(self, suffix: str, rows: slice) -> Tensor:
        """Of a tensor with one entry, or with a row of them for each block of rows."""
        values, module = self.module[suffix], self.module
        if values.numel() == 1:
            return values.reshape(1, 1).expand(rows.stop - rows.start, module.groups)
        return values.view(-1, module.groups)[torch.arange(rows.start, rows.stop) // module.scheme.block_rows]

    def _scale_shapes(self) -> list[_Shape]:
        module = self.module
        usual = (ceil_div(module.rows, module.scheme.block_rows), module.groups)
        is_whole = module.scheme.group_size == WHOLE_ROW
        return [usual, usual[:1], (), (1,), (1, 1)] if is_whole else [usual]


def words_around(codes: slice, bits: int) -> tuple[slice, slice]:
    """The words that hold some codes, and where among theirs those are. Any 32 codes fill whole words."""
    first = codes.start // 32 * 32
    words = slice(first * bits // 32, ceil_div(codes.stop * bits, 32))
    return words, slice(codes.start - first, codes.stop - first)


def unsigned(signed: Tensor, bits: int) -> Tensor:
    return signed.to(torch.uint8) + (1 << bits - 1)
