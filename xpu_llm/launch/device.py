"""From --device and --backend to a GPU, or to the CPU."""

import sys
from dataclasses import replace

from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.base.errors import InputError
from xpu_llm.launch.args import EngineArgs
from xpu_llm.platforms.present_gpus import usable_gpus
from xpu_llm.platforms.torch_build import torch_build
from xpu_llm.spec.backends import BackendTraits, backend_traits
from xpu_llm.spec.devices import GPU_KINDS, Gpu, catalogue, find_gpu


def chosen_gpus(args: EngineArgs, count: int) -> tuple[list[Gpu], bool]:
    """Each rank's GPU if there are any, and whether the run is on this machine."""
    name, is_here = (args.device or "auto").lower(), False
    if name == "auto" and args.backend is not None:
        name = args.backend if args.backend in GPU_KINDS else "cpu"
    if args.card_memory and name in ("auto", *GPU_KINDS):
        gpus = [Gpu("the described GPU", "xpu" if name == "auto" else name, args.card_memory)] * count
    elif name in ("auto", "cpu"):
        if args.card_memory or args.card_bandwidth:
            raise InputError(
                "--card-memory and --card-bandwidth describe a GPU. On the CPU, use --memory-limit."
            )
        return _automatic_gpus(count) if name == "auto" else [], True
    elif is_here := name in GPU_KINDS:
        gpus = _named_gpus(name, count)
    else:
        gpus = [find_gpu(args.device or name)] * count
    return [_amended(gpu, args) for gpu in gpus], is_here


def _amended(gpu: Gpu, args: EngineArgs) -> Gpu:
    speed = args.card_bandwidth * 1e9 if args.card_bandwidth else gpu.bytes_per_second
    return replace(gpu, memory_bytes=args.card_memory or gpu.memory_bytes, bytes_per_second=speed)


def backend_name(args: EngineArgs, gpu: Gpu | None) -> str:
    """On a GPU, `triton` is the GPU's own backend, which runs those kernels."""
    if gpu is not None and args.backend in (None, "triton"):
        return gpu.kind
    return str(args.backend or "cpu")


def chosen_traits(args: EngineArgs, gpu: Gpu | None) -> BackendTraits:
    name = backend_name(args, gpu)
    traits = GPU if gpu is not None and name == gpu.kind else backend_traits(name)
    if traits.on_gpu != (gpu is not None) or (gpu is not None and name in GPU_KINDS and name != gpu.kind):
        raise InputError(f"--backend {name} does not run on --device {args.device}.")
    return traits


def _named_gpus(kind: str, count: int) -> list[Gpu]:
    from xpu_llm.platforms.hardware import obstacles  # slow to import

    if len(gpus := usable_gpus(kind)) >= count:
        return gpus[:count]
    example = next(key for key, gpu in catalogue().items() if gpu.kind == kind)
    lines = [
        f"torch sees {len(gpus)} {kind} devices here, and the run needs {count}.",
        *([] if gpus else obstacles(kind)),
    ]
    raise InputError(
        "\n".join([*lines, f"To plan for a GPU that is not present: xpu-llm plan --device {example}."])
    )


def _automatic_gpus(count: int) -> list[Gpu]:
    from xpu_llm.platforms.hardware import may_have_gpu, obstacles, pci_gpus

    if not may_have_gpu():  # asking torch takes seconds
        return []
    gpus, kind = [], torch_build()
    if kind in GPU_KINDS:
        try:
            gpus = usable_gpus(kind)
        except InputError as error:
            print(error, file=sys.stderr)
    if len(gpus) >= count:
        return gpus[:count]
    if gpus:
        print(
            f"Using the CPU, since torch sees {len(gpus)} of the {count} GPUs that the run needs.",
            file=sys.stderr,
        )
    for gpu in {gpu.kind: gpu for gpu in pci_gpus() if not (gpu.integrated or gpus)}.values():
        print(
            f"Using the CPU, since torch cannot use the {gpu.name}.",
            *obstacles(gpu.kind),
            sep="\n",
            file=sys.stderr,
        )
    return []
