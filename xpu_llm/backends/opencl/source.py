"""The source of one kernel, from the files in kernels/.

Two things are added here, so that a kernel can be written as if it took tensors. A tensor is a view into
an allocation, so each pointer gets a second parameter with its offset. And a type named `NAME_t` is the
element type of the tensor `NAME`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

LARGE_BUFFERS = "-cl-intel-greater-than-4GB-buffer-required"
_FOLDER = Path(__file__).with_name("kernels")
_KERNEL = re.compile(r"(?ms)^kernel void (\w+)\((.*?)\) \{$(.*?)^\}$")
_PARAMETER = re.compile(r"(global (?:const )?)?(\w+) \*?(\w+)")
# Left out without their define: they would still take registers, which a long head's attention lacks.
_OPTIONAL = {"next_column_scales": "NEXT_GROUP", "next_zero": "NEXT_GROUP", "spans": "SPANS"}


class Parameter(NamedTuple):
    space: str  # empty for a number
    type: str
    name: str


@dataclass(frozen=True)
class Program:
    file: str
    kernel: str
    defines: tuple[tuple[str, str], ...]
    items: int  # of a work-group
    lanes: int

    @property
    def options(self) -> str:
        return "-cl-std=CL3.0" if self.lanes else "-cl-std=CL1.2"

    @property
    def parameters(self) -> list[Parameter]:
        unused = {name for name, define in _OPTIONAL.items() if dict(self.defines).get(define, "0") == "0"}
        return [own for own in parameters(self.file, self.kernel) if own.name not in unused]

    @property
    def source(self) -> str:
        defines = "".join(f"#define {name} {value}\n" for name, value in self.defines)
        text = _KERNEL.sub(self._completed, _text(self.file))
        return f"#define ITEMS {self.items}\n#define LANES {self.lanes}\n{defines}{text}"

    def _completed(self, kernel: re.Match[str]) -> str:
        if kernel[1] != self.kernel:
            return ""
        declared, moved = [], []
        for space, type, name in self.parameters:
            declared.append(f"{space}{type} *{name}, ulong {name}_offset" if space else f"{type} {name}")
            if space:
                moved.append(f"    {name} = ({space}{type} *)(({space}char *){name} + {name}_offset);")
        lanes = ", intel_reqd_sub_group_size(LANES)" if self.lanes else ""
        head = f"__attribute__((reqd_work_group_size(ITEMS, 1, 1){lanes}))\nkernel void {self.kernel}"
        return "\n".join([f"{head}({', '.join(declared)}) {{", *moved, kernel[3], "}"])


@cache
def parameters(file: str, kernel: str) -> list[Parameter]:
    declared = next(found[2] for found in _KERNEL.finditer(_text(file)) if found[1] == kernel)
    return [Parameter(*words) for words in _PARAMETER.findall(declared)]


@cache
def _text(file: str) -> str:
    """With each header once, since a driver's cache and the offline compiler see only this text."""
    seen = set()

    def lines(name: str) -> Iterator[str]:
        seen.add(name)
        for line in (_FOLDER / name).read_text().splitlines():
            if not (included := re.fullmatch(r'#include "(.+)"', line)):
                yield line
            elif included[1] not in seen:
                yield from lines(included[1])

    return "\n".join(lines(file))
