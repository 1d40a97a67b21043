"""A vision tower without an engine around it."""

from ctypes import c_int64
from dataclasses import replace

import torch

from tests.support.engines import LIMITS
from tests.support.opencl import present_card
from tests.support.vision import tile_of
from xpu_llm.backends.interface import create_backend
from xpu_llm.base.run import ImageLimits
from xpu_llm.base.sizes import GIB, LOAD_SLICE_ELEMENTS
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.checkpoint.vision import find_vision
from xpu_llm.memory.buffers.vision import vision_buffers
from xpu_llm.models.vision import Tower, check_tower
from xpu_llm.quant.formats import RequestedPrecision
from xpu_llm.spec.backends import backend_traits
from xpu_llm.spec.devices import GpuUse


def found_in(model, mmproj=None, **options):
    source = ModelSource(str(model), **options)
    return find_vision(
        source, read_model_spec(source.config_file(), source.overrides), mmproj and str(mmproj)
    )


class LoneTower:
    def __init__(self, model, patches, backend="cpu", format="float32", dtype=None, mmproj=None, **options):
        self.spec = (found := found_in(model, mmproj, **options)).spec
        files = found.files(ModelSource(str(model), **options))
        check_tower(self.spec, *files)
        precision, traits = RequestedPrecision(format, dtype).resolve("float32"), backend_traits(backend)
        limits = replace(LIMITS, images=ImageLimits(1, 0, patches, patches))
        use = GpuUse(present_card(), 4 * GIB, 4 * GIB) if backend == "opencl" else None
        self.backend = create_backend(traits, limits.threads, c_int64(), use)
        self.buffers = list(vision_buffers(self.spec, precision, limits, traits))
        self.tensors = self.backend.allocate([buffer for buffer in self.buffers if buffer.is_engines])
        self.tower = Tower(self.spec, precision, limits, self.backend, self.tensors)
        self.tower.load(*files, torch.empty(4 * LOAD_SLICE_ELEMENTS, dtype=torch.uint8))
        threads = torch.get_num_threads()
        self.backend.finish_loading()
        self.tower.record()
        torch.set_num_threads(threads)

    def encode(self, pixels):
        tokens = self.tower.encode(tile_of(pixels))
        return self.tensors["vision.output"][:tokens].to("cpu", copy=True).float()


def relative_error(observed, expected):
    """Of the worst row."""
    assert observed.shape == expected.shape
    return float(((observed - expected).norm(dim=1) / expected.norm(dim=1)).max())
