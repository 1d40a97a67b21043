"""What Intel's compiler made of a kernel, from `ocloc disasm`."""

import re
from dataclasses import dataclass

_INSTRUCTION = re.compile(r"(?:\([^)]*\))?\s+([a-z]\w*)")
_PRODUCTS = ("dpas", "dp4a")


@dataclass(frozen=True)
class Assembly:
    lanes: int
    spill_bytes: int  # of registers, and of arrays that were never kept in them
    uses_fp64: bool
    dpas: int
    loop_instructions: int  # in the innermost loop with the most integer products


def read_assembly(text: str, info: str) -> Assembly:
    lines = [line.partition("//")[0] for line in text.splitlines()]
    opcodes: list[str] = []
    starts: dict[str, int] = {}
    loops = []
    for line in lines:
        if label := re.fullmatch(r"(\w+):\s*", line):
            starts[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.match(line):
            opcodes.append(instruction[1])
            loops += (range(starts[word], len(opcodes)) for word in set(line.split()) if word in starts)
    innermost = [
        a for a in loops if not any(b != a and b.start >= a.start and b.stop <= a.stop for b in loops)
    ]
    busiest = max(innermost, key=lambda loop: sum(opcodes[at] in _PRODUCTS for at in loop), default=range(0))

    # Some binaries also list an empty kernel of the compiler's own, first or last.
    info = re.sub(r"(?s)- name: +Intel_.*?(?=\n  - name:|\n\w|$)", "", info)

    def numbers(key: str) -> list[int]:
        return list(map(int, re.findall(rf"\b{key}:\s+(\d+)", info)))

    # Without fp64 in hardware, the compiler moves pairs of words under that type's name.
    uses_fp64 = any(re.search(r":df\b", line) and not re.search(r"\bmov\b", line) for line in lines)
    spill_bytes = sum(numbers("spill_size") + numbers("private_size"))
    return Assembly(numbers("simd_size")[0], spill_bytes, uses_fp64, opcodes.count("dpas"), len(busiest))
