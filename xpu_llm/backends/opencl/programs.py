"""Builds kernels with the driver's compiler, and keeps the binaries so that a restart is quick."""

import contextlib
import hashlib
import os
import warnings
from ctypes import c_int64
from pathlib import Path
from typing import cast

import pyopencl as cl

from xpu_llm.backends.opencl.device import Device, doing
from xpu_llm.backends.opencl.source import LARGE_BUFFERS, Program
from xpu_llm.backends.selfcheck.autotune_cache import compiling
from xpu_llm.base.sizes import GIB
from xpu_llm.platforms.opencl import is_intel_gpu


class Programs:
    def __init__(self, device: Device, folder: Path, progress: c_int64) -> None:
        self._context, self._device, self._folder, self._progress = (
            device.context,
            device.device,
            folder,
            progress,
        )
        self._built: dict[Program, cl.Program] = {}

    def kernel(self, program: Program) -> cl.Kernel:
        """A new one, whose arguments are its own."""
        if program not in self._built:
            with compiling(self._progress), warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)  # some runtimes log every build
                self._built[program] = self._load(program)
        with doing(f"creating the kernel {program.kernel}"):
            return cl.Kernel(self._built[program], program.kernel)

    def _load(self, program: Program) -> cl.Program:
        device, source, options = self._device, program.source, program.options
        if is_intel_gpu(device) and device.max_mem_alloc_size > 4 * GIB:
            options += f" {LARGE_BUFFERS}"
        if device.type & cl.device_type.CPU:
            options += " -DON_CPU"
        identity = device.name, device.version, device.driver_version, device.platform.version
        path = self._folder / hashlib.sha256(repr((identity, options, source)).encode()).hexdigest()[:32]
        with contextlib.suppress(OSError, cl.Error):
            stored = path.read_bytes()
            digest, binary = stored[:32], stored[32:]
            if hashlib.sha256(binary).digest() == digest:  # a driver may crash on a damaged one
                (loaded := cl.Program(self._context, [device], [binary])).build(options)
                return loaded
        try:
            # A killed engine would leave pyopencl's own cache locked.
            built: cl.Program = cl.Program(self._context, source).build(options, cache_dir=False)  # type: ignore[arg-type]
        except cl.Error as error:
            lines = [line.strip() for line in str(error).splitlines()]
            cause = next((line for line in lines if "error" in line), lines[0])
            raise RuntimeError(f"the driver cannot build the kernel {program.kernel} ({cause})") from None
        with contextlib.suppress(OSError, cl.Error):  # a read-only home costs only the time to build again
            (binary,) = cast(list[bytes], built.get_info(cl.program_info.BINARIES))
            self._folder.mkdir(parents=True, exist_ok=True)
            (partial := path.with_suffix(f".{os.getpid()}")).write_bytes(
                hashlib.sha256(binary).digest() + binary
            )
            partial.replace(path)
        return built
