"""The server's side of the decoding process. There is one at most, and only while a request needs it."""

import asyncio
import json
import os
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.images.pictures import PlacedPicture
from xpu_llm.frontend.images.pixels import BadImageError, Tile
from xpu_llm.memory.images import DECODING_BYTES
from xpu_llm.serving.images import decoder_process
from xpu_llm.spec.images.processing import Size

_PIECE_BYTES = 256 << 10
_SECONDS = 120  # its processor time has a far lower limit
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class Decoder:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()  # for one image, so that a request with many does not hold up another
        self._process: Process | None = None
        self._is_usable = False
        self._users = 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._end()

    async def measure(self, file: bytearray) -> Size:
        answer, _ = await self._ask(file, {}, 0)
        return answer["size"][0], answer["size"][1]

    async def cut(self, placed: PlacedPicture) -> list[Tile]:
        file = placed.picture.source
        assert isinstance(file, bytearray)
        order = placed.layout._asdict() | {"resample": placed.resample}
        return (await self._ask(file, order, placed.layout.tile_bytes))[1]

    async def _ask(
        self, file: bytearray, order: dict[str, Any], tile_bytes: int
    ) -> tuple[dict[str, Any], list[Tile]]:
        with self.in_use():
            async with self._turn:
                try:
                    async with asyncio.timeout(_SECONDS):
                        answer, tiles = await _exchange(await self._running(), file, order, tile_bytes)
                except BaseException as error:
                    self._end()  # it may be amid an image
                    if isinstance(error, OSError):
                        raise ApiError(f"An image could not be decoded: {error!r}.", status=503) from None
                    raise
        if "error" in answer:
            raise BadImageError(answer["error"])
        return answer, tiles

    async def _running(self) -> Process:
        if self._process and self._is_usable and self._process.returncode is None:
            return self._process
        if self._process:
            await self._process.communicate()  # the plan has room for one
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", decoder_process.__name__, str(DECODING_BYTES)),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            # With a fixed threshold, malloc gives each large block back.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MALLOC_MMAP_THRESHOLD_": "131072"},
        )
        self._is_usable = True
        return self._process

    def _end(self) -> None:
        if self._process and self._is_usable and self._process.returncode is None:
            with suppress(ProcessLookupError):
                self._process.kill()
        self._is_usable = False


async def _exchange(
    process: Process, file: bytearray, order: dict[str, Any], tile_bytes: int
) -> tuple[dict[str, Any], list[Tile]]:
    assert process.stdin is not None
    assert process.stdout is not None
    with suppress(ConnectionError, asyncio.IncompleteReadError):
        process.stdin.write(json.dumps(order | {"bytes": len(file)}).encode() + b"\n")
        for start in range(0, len(file), _PIECE_BYTES):
            process.stdin.write(file[start : start + _PIECE_BYTES])
            await process.stdin.drain()
        answer = json.loads(await process.stdout.readuntil())
        digests = map(bytes.fromhex, answer.get("digests", ()))
        return answer, [(await process.stdout.readexactly(tile_bytes), digest) for digest in digests]
    if (status := await process.wait()) == -signal.SIGPROF:
        raise BadImageError("takes too long to decode. Save it again, or make it smaller")
    if -status in _CRASHES:
        raise BadImageError("is damaged: it crashed the decoder")
    raise ApiError(f"The process that decodes images ended with status {status}. Try again.", status=503)
