"""Streamed experts arrive in the CPU's layout. Each GPU backend must make its own of that, to the bit."""

from ctypes import c_int64
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support.opencl import present_card
from tests.support.ops import STORED_FORMATS, THREADS, every_format, matrix
from xpu_llm.backends.gpu.backend import GpuBackend
from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.backends.interface import create_backend
from xpu_llm.backends.opencl.device import open_device
from xpu_llm.backends.opencl.traits import OPENCL
from xpu_llm.base.sizes import GIB
from xpu_llm.quant.formats import FORMATS
from xpu_llm.spec.devices import GpuUse

CPU = create_backend(OPENCL.host, THREADS, c_int64())
every_width = pytest.mark.parametrize("columns", [72, 768])


@pytest.fixture(scope="module")
def opencl():
    return create_backend(OPENCL, THREADS, c_int64(), GpuUse(present_card(), GIB, GIB))


@pytest.mark.slow
@every_format
@every_width
def test_opencl(opencl, format, columns):
    weight, device = torch.randn(96, columns), open_device(present_card())
    source, expected = (matrix(backend, format, weight) for backend in (CPU, opencl))
    arrived, packed = (device.allocate(m.storage.nbytes) for m in (source, expected))
    packed.copy_(torch.full_like(expected.storage, 0xFF))
    opencl.upload_aside(source.storage, arrived)
    opencl.repacker((replace(source, storage=arrived), target := replace(expected, storage=packed)))()
    assert torch.equal(opencl.unpack(target), opencl.unpack(expected))
    assert torch.equal(packed.to("cpu", copy=True), expected.storage)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [3, 4, 5, 6])
@pytest.mark.parametrize("columns", [40, 320, 640])
def test_rotated_formats_on_opencl(opencl, bits, columns):
    test_opencl(opencl, FORMATS[f"rot{bits}"].at_width(columns), columns)


@every_format
@every_width
def test_triton(format, columns):
    """It repacks with torch alone, which does the same in the host's memory."""
    gpu, weight = object.__new__(GpuBackend), torch.randn(96, columns)
    gpu.traits, gpu._api = GPU, SimpleNamespace(synchronize=lambda: None)
    source, expected = (matrix(backend, format, weight) for backend in (CPU, gpu))
    gpu.repacker((source, target := replace(expected, storage=torch.full_like(expected.storage, 0xFF))))()
    assert torch.equal(gpu.unpack(target), gpu.unpack(expected))


@pytest.mark.parametrize("format", STORED_FORMATS, ids=lambda format: f"{format.name}-{format.group_size}")
@pytest.mark.parametrize("backend", ["triton", pytest.param("opencl", marks=pytest.mark.slow)])
def test_super_blocks(request, backend, format):
    test_triton(format, 768) if backend == "triton" else test_opencl(
        request.getfixturevalue(backend), format, 768
    )
