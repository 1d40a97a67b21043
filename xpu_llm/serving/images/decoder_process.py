"""Measures and decodes the images on its standard input, one at a time and under limits.

It is a process of its own because a hostile file may crash a decoder, or take any time or memory.
"""

import json
import resource
import signal
import sys
from typing import Any

from xpu_llm.frontend.images.pixels import BadImageError, Tile, cut, measure
from xpu_llm.spec.images.processing import Layout

MEASURING_SECONDS, DECODING_SECONDS = 2, 15  # of processor time
_OWN_BYTES = 12 << 20  # Python's and Pillow's


def _answer(order: dict[str, Any]) -> tuple[dict[str, Any], list[Tile]]:
    file = sys.stdin.buffer.read(order["bytes"])
    signal.setitimer(signal.ITIMER_PROF, DECODING_SECONDS if "sizes" in order else MEASURING_SECONDS)
    try:
        if "sizes" not in order:
            return {"size": measure(file)}, []
        layout = Layout(tuple(map(tuple, order["sizes"])), tuple(order["tile"]))
        tiles = cut(file, layout, order["resample"])
        return {"digests": [digest.hex() for _, digest in tiles]}, tiles
    except BadImageError as error:
        return {"error": str(error)}, []
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _limit_memory(size_bytes: int) -> None:
    with open("/proc/self/statm") as file:
        mapped = int(file.read().split()[5]) * resource.getpagesize()
    wanted, (_, hard) = mapped + size_bytes - _OWN_BYTES, resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (wanted if hard < 0 else min(wanted, hard), hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def main() -> None:
    _limit_memory(int(sys.argv[1]))
    output = sys.stdout.buffer
    while line := sys.stdin.buffer.readline():
        answer, tiles = _answer(json.loads(line))
        output.write(json.dumps(answer).encode() + b"\n")
        while tiles:
            output.write(tiles.pop(0)[0])
        output.flush()


if __name__ == "__main__":
    main()
