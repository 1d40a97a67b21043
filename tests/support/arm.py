"""The Arm kernels as CMake builds them, in qemu-user, as a backend for the conformance suite."""

import ctypes
import functools
import os
import shutil
import struct
import subprocess

import pytest
import torch

from tests.support import REPOSITORY
from xpu_llm.backends.cpu import packing
from xpu_llm.backends.cpu.arguments import KERNELS
from xpu_llm.backends.cpu.arguments import arguments as arguments_for
from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.backends.interface import Backend
from xpu_llm.backends.ops import Matrix
from xpu_llm.quant.super_blocks import grid_on

COMPILER = "aarch64-linux-gnu-g++"


@functools.cache
def built():
    if not all(map(shutil.which, (COMPILER, "qemu-aarch64", "cmake"))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "apt install g++-aarch64-linux-gnu qemu-user cmake"
        )
    folder = REPOSITORY / "build/arm" / os.environ.get("PYTEST_XDIST_WORKER", "gw0")
    system = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
    for command in (
        ["cmake", "-S", REPOSITORY, "-B", folder, *system, f"-DCMAKE_CXX_COMPILER={COMPILER}"],
        ["cmake", "--build", folder, "-j2"],
        [COMPILER, REPOSITORY / "tests/backends/emulation/arm_host.cpp", "-ldl", "-o", folder / "host"],
    ):
        subprocess.run(command, check=True)
    return folder


def host_command(processor, instruction_set, *words):
    library = built() / f"libkernels_{instruction_set}.so"
    return [
        "qemu-aarch64",
        "-cpu",
        processor,
        "-L",
        "/usr/aarch64-linux-gnu",
        built() / "host",
        library,
        *words,
    ]


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif hasattr(value, "__dataclass_fields__"):
        for field in vars(value).values():
            yield from tensors_in(field)
        if isinstance(value, Matrix) and value.format.group_size:
            yield packing._levels(value.format)
        if isinstance(value, Matrix) and value.format.grid_columns:
            yield grid_on(value.format)


def pointers_in(structure, start=0):
    for name, kind in structure._fields_:
        offset, value = start + getattr(type(structure), name).offset, getattr(structure, name)
        if isinstance(value, ctypes.Structure):
            yield from pointers_in(value, offset)
        elif kind is ctypes.c_void_p and value:
            yield offset, value


def numbers(*values):
    return struct.pack(f"<{len(values)}q", *values)


class ArmBackend(CpuBackend):
    """Sends each op there with the whole storage of its operands, and takes that back."""

    record = Backend.record

    def __init__(self, threads):
        super().__init__(threads, ctypes.c_int64())
        command = host_command("neoverse-n1", "neon", "threads", str(threads))
        self._host = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def receive(self, call):
        if call.op not in KERNELS:
            return super().receive(call)
        op, operands, arguments = call.op, call.operands, arguments_for(call, self._kernels)
        storages = (tensor.untyped_storage() for value in operands.values() for tensor in tensors_in(value))
        spans = sorted({(storage.data_ptr(), storage.nbytes()) for storage in storages})
        pieces = [f"xl_{op}".encode(), bytes(arguments), *(ctypes.string_at(*span) for span in spans)]
        name, *pieces = (numbers(len(piece)) + piece for piece in pieces)
        pointers = []
        for field, address in pointers_in(arguments):
            index, start = max(
                (index, start) for index, (start, _) in enumerate(spans, 1) if start <= address
            )
            pointers.append(numbers(field, index, address - start))
        self._host.stdin.writelines([name, numbers(len(pieces)), *pieces, numbers(len(pointers)), *pointers])
        self._host.stdin.flush()
        (self.progress.value,) = struct.unpack("<q", self._host.stdout.read(8))
        for start, size in spans:
            content = self._host.stdout.read(size)
            assert len(content) == size, "the op crashed"
            ctypes.memmove(start, content, size)
