"""A GPU made of host memory, which refuses what the real one refuses and more.

Its tensors are known by their storage. Kernels run in Triton's interpreter. `tests.support.gpus` sets it up.
"""

import contextlib
import json
import os
import sys
import time
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

FOLDER = Path(os.environ["STANDIN_FOLDER"])
SETTINGS = json.loads((FOLDER / "settings.json").read_text())
KIND = SETTINGS["kind"]
MASK = os.environ.get({"xpu": "ZE_AFFINITY_MASK", "cuda": "CUDA_VISIBLE_DEVICES"}[KIND])
GPUS = [gpu for index, gpu in enumerate(SETTINGS["cards"]) if MASK is None or str(index) in MASK.split(",")]
IS_A_SERIES = bool(GPUS) and 8 in GPUS[0]["sub_group_sizes"]
WAITS = {"item", "tolist", "cpu", "__int__", "__float__", "__bool__", "__index__"}


def note(event):
    with (FOLDER / "notes").open("a") as file:
        print(event, file=file)


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


class Gpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.peak, self.cap = {}, 0, None
        self.lost, self.hung, self.capture = False, False, None

    def holds(self, tensor):
        return tensor.untyped_storage()._cdata in self.sizes

    def adopt(self, tensor):
        require(tensor.dtype != torch.float64, "Required aspect fp64 is not supported on the device")
        if self.holds(tensor):
            return False
        storage = tensor.untyped_storage()
        require(
            self.cap is not None or not storage.nbytes(),
            "the allocator has no cap, so an overflow would hang the host",
        )
        require(len(GPUS) == 1, "the process sees more than one GPU")
        if IS_A_SERIES and storage.nbytes() > SETTINGS["max_allocation"]:
            raise RuntimeError("level_zero backend failed with error: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)")
        if sum(self.sizes.values()) + storage.nbytes() > (self.cap or 0):
            raise torch.OutOfMemoryError("XPU out of memory.")
        self.sizes[storage._cdata] = storage.nbytes()
        weakref.finalize(storage, self.sizes.pop, storage._cdata)
        self.peak = max(self.peak, sum(self.sizes.values()))
        return True

    def check_alive(self, device=None):
        """As on a GPU, a kernel that hangs shows only when the host waits for it."""
        if self.hung:
            note("hang")
            time.sleep(1e6)
        if (FOLDER / "lose").exists():
            (FOLDER / "lose").unlink()
            self.lost = True
        require(not self.lost, "level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)")

    def moved(self, tensor, *args, **kwargs):
        """The result of `to` if that names the GPU, or takes a tensor from it by a torch.device."""
        device, dtype, *_ = torch._C._nn._parse_to(*args, **{k: v for k, v in kwargs.items() if k != "copy"})
        if device is None or not (device.type == KIND or self.holds(tensor)) or "cpu" in args[:1]:
            return None
        crosses = (device.type == KIND) != self.holds(tensor)
        if crosses:
            note(f"moved to {device.type}")
        result = tensor.to(dtype or tensor.dtype, copy=crosses or kwargs.get("copy", False))
        if device.type == KIND:
            self.adopt(result)
        return result

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        places = [self.holds(tensor) for tensor in tensors]
        if name == "to" and (moved := self.moved(*args, **kwargs)) is not None:
            return moved
        if name in ("__set__", "_has_compatible_shallow_copy_type"):  # as Module.to swaps a parameter's data
            return func(*args, **kwargs)
        if made_here := str(kwargs.get("device")).startswith(KIND):
            kwargs["device"] = "cpu"
        if not (made_here or any(places)):
            return func(*args, **kwargs)
        if name == "__get__" and func.__self__.__name__ == "device":
            return torch.device(KIND, 0)
        if name == "__get__" and func.__self__.__name__ == "is_cpu":
            return False
        require(name != "numpy", "can't convert a device tensor to numpy")
        leaves = name in WAITS or (name == "to" and "cpu" in args[1:2])
        if leaves or not all(places):
            require(leaves or name in ("copy_", "__setitem__"), f"{name} expected all tensors on one device")
            require(self.capture is None, "the host was involved while a graph was captured")
            self.check_alive()
            note("download" if leaves or not places[0] else "upload")
            result = func(*args, **kwargs)
            return result.clone() if leaves and isinstance(result, torch.Tensor) else result
        if name in OWN_OPS:
            func = OWN_OPS[name](func)
        result = func(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        is_new = any([self.adopt(tensor) for tensor in results])  # noqa: C419 (each must be adopted)
        if self.capture is not None and (is_new or name.endswith("_")):
            again = lambda: func(*args, **kwargs)  # noqa: E731
            self.capture.append((lambda: result.copy_(again())) if is_new else again)
        return result


def int4_product(x, words, group_size, scales, zeros):
    """torch's checks, then what it leaves unchecked and would compute wrongly."""
    require(x.dtype in (torch.float16, torch.bfloat16) and x.is_contiguous() and x.dim() == 2, "bad self")
    require(words.dtype == torch.int32 and words.dim() == 2, "bad mat2")
    require(group_size > 1 and group_size % 32 == 0, "bad qGroupSize")
    require(zeros.dtype == torch.int8, "bad qZeros")
    require(x.shape[1] == 8 * words.shape[1] and x.shape[1] % group_size == 0, "K does not match")
    require(scales.shape == zeros.shape == (x.shape[1] // group_size, len(words)), "wrong scales or zeros")
    require(scales.dtype == x.dtype and all(t.is_contiguous() for t in (words, scales, zeros)), "bad layout")
    note("int4")
    pairs = words.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1).T.float()
    weight = (codes - zeros.repeat_interleave(group_size, 0)) * scales.repeat_interleave(group_size, 0)
    return (x.float() @ weight).to(x.dtype)


def fused_attention(original):
    def attend(*args, **kwargs):
        require(not torch.backends.cuda.math_sdp_enabled(), "unfused attention would hold every score")
        note("fused attention")
        return original(*args, **kwargs)

    return attend


OWN_OPS = {
    "_weight_int4pack_mm_with_scales_and_zeros": lambda original: int4_product,
    "scaled_dot_product_attention": fused_attention,
}
GPU = Gpu()
BUILT = set()


class Graph:
    def replay(self):
        GPU.check_alive()
        note("graph")
        fault = json.loads((FOLDER / "settings.json").read_text())["graphs"]  # it may begin under load
        GPU.hung |= fault == "hang"
        with torch._C.DisableTorchFunction():
            for work in self.work:
                if fault != f"lack {getattr(work, 'kernel', None)}":
                    work()


@contextlib.contextmanager
def capturing(graph, pool):
    require(SETTINGS["graphs"], "this driver cannot record a graph")
    GPU.capture = graph.work = []
    try:
        yield
    finally:
        GPU.capture = None


def set_fraction(fraction, device=None):
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    GPU.cap = fraction * GPUS[0]["total_memory"]
    note(f"GPU {GPUS[0]['uuid']}")
    for name in SETTINGS.get("noted_variables", ()):
        note(f"{name}={os.environ.get(name)}")


def patch_torch(module):
    functions = {
        "is_available": lambda: bool(GPUS),
        "device_count": lambda: len(GPUS),
        "get_device_properties": lambda index: SimpleNamespace(**GPUS[index]),
        "mem_get_info": lambda index: (GPUS[index]["total_memory"],) * 2,
        "set_per_process_memory_fraction": set_fraction,
        "get_per_process_memory_fraction": lambda device: 1.0,
        "memory_reserved": lambda device: sum(GPU.sizes.values()),
        "memory_allocated": lambda device: sum(GPU.sizes.values()),
        "synchronize": GPU.check_alive,
        "empty_cache": lambda: None,
        "max_memory_reserved": lambda: GPU.peak,
        "reset_peak_memory_stats": lambda: setattr(GPU, "peak", sum(GPU.sizes.values())),
        "Event": lambda: SimpleNamespace(record=lambda: None, synchronize=GPU.check_alive),
        {"xpu": "XPUGraph", "cuda": "CUDAGraph"}[KIND]: Graph,
        "graph": capturing,
        "Stream": object,
        "stream": lambda stream: contextlib.nullcontext(),
        "graph_pool_handle": object,
    }
    for name, function in functions.items():
        getattr(getattr(torch, KIND), name)  # only what torch really has
        setattr(getattr(torch, KIND), name, function)
    patch_collectives()
    GPU.__enter__()


def patch_collectives():
    """The GPUs' libraries are gloo under their names, with the faults that the settings give each."""
    dist, faults, chosen = torch.distributed, SETTINGS["collectives"], []
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.is_xccl_available, dist.is_nccl_available = (lambda: "xccl" in faults), (lambda: "nccl" in faults)
    join = dist.init_process_group

    def init_process_group(name, **settings):
        require(name != "ccl" or "oneccl_bindings_for_pytorch" in sys.modules, "Invalid backend: 'ccl'")
        require(faults[name] != "raises", "oneCCL: ze_fd_manager.cpp init_device_fds: EXCEPTION")
        time.sleep(1e6 * (faults[name] == "hangs"))
        chosen.append(name)
        join("gloo", **settings)

    def on_gpu(transfer):
        def run(values, *arguments, **settings):
            require(GPU.holds(values), "No backend type associated with device type cpu")
            require(GPU.capture is None, "a collective was captured in a graph")
            note(chosen[-1])
            with torch._C.DisableTorchFunction():
                transfer(values, *arguments, **settings)
                # As reported: only in large messages, on one rank, and without an error.
                if faults[chosen[-1]] == "corrupts" and len(values) > 1 and dist.get_rank() == 1:
                    values[-1, -1] += 1

        return run

    dist.init_process_group = init_process_group
    dist.all_reduce, dist.send, dist.recv = map(on_gpu, (dist.all_reduce, dist.send, dist.recv))


def patch_interpreter(module):
    launch = module.GridExecutor.__call__

    def checked_launch(self, *operands, **constants):
        name = self.fn.__name__
        fault = SETTINGS["kernel_faults"].get(name, SETTINGS["kernel_faults"].get("*"))

        def work():
            with torch._C.DisableTorchFunction(), module.np.errstate(all="ignore"):
                launch(self, *operands, **constants)
                if fault == "wrong":
                    operands[-1].copy_(operands[-1].roll(1, -1))

        with torch._C.DisableTorchFunction():
            require(
                all(GPU.holds(t) for t in operands if isinstance(t, torch.Tensor)), f"{name} got host memory"
            )
        require(not (IS_A_SERIES and constants.get("MATRIX_UNIT")), "tl.dot")
        GPU.hung |= fault == "hangs"
        if fault == "slow to build" and name not in BUILT:
            time.sleep(SETTINGS["build_seconds"])
        BUILT.add(name)
        work.kernel = name
        require(fault != "unbuildable", "the compiler failed")
        if fault == "fatal":
            os._exit(70)
        work() if GPU.capture is None else GPU.capture.append(work)

    module.GridExecutor.__call__ = checked_launch


def patch_tiles(module):
    """Fewer and larger programs, for the interpreter's sake. The real tiles have their own tests."""
    fast = module.INTERPRETER
    for name in ("NVIDIA", "HOPPER", "INTEL_XE", "INTEL_A_SERIES"):
        tiles = getattr(module, name)
        larger = {"few": replace(tiles.few, rows=1024), "batch": fast.batch, "prompt": fast.prompt}
        if not tiles.matrix_unit:
            larger |= dict.fromkeys(("batch", "prompt"), replace(tiles.batch, rows=1024))
        if tiles.integers:
            larger["integers"] = replace(tiles.integers, rows=1024)
            larger["halves"] = replace(tiles.halves, batch=fast.batch, narrow=fast.prompt)
        setattr(module, name, replace(tiles, **larger, busy_programs=2, search_bits=fast.search_bits))
