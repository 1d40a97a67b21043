"""The native backend, with the faults that `tests.support.faults.Faults` orders through files."""

import ctypes
import os
import time
from pathlib import Path

import torch

from xpu_llm.backends.cpu.backend import CpuBackend

FAULTS = {
    "crash": lambda: ctypes.string_at(0),
    "hang": lambda: time.sleep(1e6),
    "raise": lambda: 1 / 0,
    "exhaust": lambda: torch.empty(1 << 60, dtype=torch.uint8),
}


class FaultyBackend(CpuBackend):
    def __init__(self, threads, progress):
        super().__init__(threads, progress)
        self._folder = Path(os.environ["FAULTS_FOLDER"])
        self._tensors = {}
        self._runs_layers = False

    def allocate(self, buffers):
        self._tensors |= (tensors := super().allocate(buffers))
        self._tensors.pop("load.slice", None)
        return tensors

    def embed(self, *operands):
        self._runs_layers = True
        super().embed(*operands)

    def copy_blocks(self, *operands):
        self._copies = True
        super().copy_blocks(*operands)

    def record(self, ops):
        self._runs_layers = self._copies = False
        replay = super().record(ops)
        before = self._before_step if self._runs_layers else self._before_copy if self._copies else None
        return replay if before is None else lambda: (before(), replay())

    def _before_copy(self):
        self._note("copies", int(self._tensors["copies.count"]))

    def _before_step(self):
        token_ids = self._tensors["batch.token_ids"][: self._tensors["batch.token_count"]].tolist()
        self._note("steps", int(self._tensors["batch.sequence_count"]))
        for order in self._folder.glob("order.*"):
            _, fault, times, token = order.name.split(".")
            if token == "any" or int(token) in token_ids:
                if times == "once":
                    order.unlink()
                FAULTS[fault]()

    def _note(self, name, count):
        with (self._folder / name).open("a") as file:
            print(count, file=file)
