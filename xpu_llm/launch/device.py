"""From --device and --backend to a GPU, or to the CPU."""

import sys
from dataclasses import replace

from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.backends.opencl.traits import OPENCL
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import GIB
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.platforms.hardware import may_have_gpu, obstacles, pci_gpus
from xpu_llm.platforms.present_gpus import usable_gpus
from xpu_llm.platforms.torch_build import torch_build
from xpu_llm.spec.backends import BackendTraits, backend_traits
from xpu_llm.spec.devices import GPU_KINDS, Gpu, Runtime, catalogue, find_gpu

_CARD_MEMORY_ON_CPU_BYTES = 4 * GIB


def is_opencl_on_cpu(args: EngineArgs) -> bool:
    return (args.device or "").lower() == "cpu" and args.backend == "opencl"


def described_gpus(args: EngineArgs, count: int) -> list[Gpu]:
    """Each rank's GPU, if the flags describe any without regard to this machine."""
    kind = _kind(args)
    if names := args.named_gpus:
        gpus = [find_gpu(name, args.host_memory) for name in names]
        if len({gpu.kind for gpu in gpus}) > 1:
            raise InputError(
                f"--device {args.device} mixes Intel's and NVIDIA's GPUs, and a run takes one kind."
            )
        if len(gpus) > 1 and any(gpu.integrated for gpu in gpus):
            raise InputError(f"--device {args.device} lists an integrated GPU, which only runs alone.")
        return [_amended(gpu, args) for gpu in gpus] * (count // len(gpus))
    if args.card_memory and kind != "cpu":
        return [
            _amended(Gpu("the described GPU", "xpu" if kind == "auto" else kind, args.card_memory), args)
        ] * count
    return []


def present_gpus(args: EngineArgs, count: int) -> list[Gpu]:
    """Each rank's GPU in this machine; none for a run on the CPU."""
    kind = _kind(args)
    if is_opencl_on_cpu(args):
        return _cards_on_cpu(args, count)
    if args.named_gpus:
        return _by_name(described_gpus(args, count), args)
    if kind in GPU_KINDS:
        return [_amended(gpu, args) for gpu in _of_kind(kind, runtimes_for(kind, args.backend), count)]
    if args.card_memory or args.card_bandwidth:
        raise InputError("--card-memory and --card-bandwidth describe a GPU. On the CPU, use --memory-limit.")
    gpus = _automatic_gpus(args, count) if kind == "auto" else []
    return gpus or (_cards_on_cpu(args, count) if args.backend == "opencl" else [])


def _kind(args: EngineArgs) -> str:
    name = (args.device or "auto").lower()
    if name == "auto" and args.backend not in (None, "opencl", "triton"):
        return args.backend if args.backend in GPU_KINDS else "cpu"
    return name


def runtimes_for(kind: str, backend: str | None) -> list[Runtime]:
    """Those through which to look for a GPU, the preferred first."""
    if backend is not None:
        return ["OpenCL" if backend == "opencl" else "torch"]
    if kind != "xpu":
        return ["torch"]
    return ["OpenCL", "torch"] if torch_build() == "xpu" else ["OpenCL"]


def backend_name(args: EngineArgs, gpu: Gpu | None) -> str:
    """On a GPU, `triton` is the backend that is named after the GPU's kind."""
    if gpu is None or args.backend not in (None, "triton"):
        return str(args.backend or "cpu")
    return "opencl" if args.backend is None and gpu.kind == "xpu" and gpu.runtime != "torch" else gpu.kind


def chosen_traits(args: EngineArgs, gpu: Gpu | None) -> BackendTraits:
    name = backend_name(args, gpu)
    traits = OPENCL if name == "opencl" else GPU if name in GPU_KINDS else backend_traits(name)
    if traits.on_gpu != (gpu is not None) or (gpu is not None and name in GPU_KINDS and name != gpu.kind):
        raise InputError(f"--backend {name} does not run on --device {args.device}.")
    return traits


def _amended(gpu: Gpu, args: EngineArgs) -> Gpu:
    speed = args.card_bandwidth * 1e9 if args.card_bandwidth else gpu.bytes_per_second
    return replace(gpu, memory_bytes=args.card_memory or gpu.memory_bytes, bytes_per_second=speed)


def _cards_on_cpu(args: EngineArgs, count: int) -> list[Gpu]:
    """Each rank has one of its own."""
    if not (found := usable_gpus("cpu", "OpenCL")):
        raise InputError("\n".join(["OpenCL has no runtime for this CPU.", *obstacles("cpu", "OpenCL")]))
    card = replace(found[0], memory_bytes=_CARD_MEMORY_ON_CPU_BYTES, integrated=False)
    return [_amended(card, args)] * count


def _first_found(kind: str, runtimes: list[Runtime]) -> list[Gpu]:
    for runtime in runtimes:
        if gpus := usable_gpus(kind, runtime):
            if runtime != runtimes[0]:
                warning = f"Using --backend triton, since {runtimes[0]} does not see the {gpus[0].name}."
                print(warning, *obstacles(kind, runtimes[0]), sep="\n", file=sys.stderr)
            return gpus
    return []


def _by_name(wanted: list[Gpu], args: EngineArgs) -> list[Gpu]:
    """In the order of the names."""
    kind = wanted[0].kind
    present = _first_found(kind, runtimes_for(kind, args.backend))
    left, chosen = list(present), []
    for gpu in wanted:
        alike = [other for other in left if gpu.catalogue_name and other.catalogue_name == gpu.catalogue_name]
        if not alike:
            seen = ", ".join(other.name for other in present) or "none"
            raise InputError(
                f"--device {args.device} can only be planned here: the run needs one {gpu.name} more than "
                f"this machine has. Its {kind} devices: {seen}. "
                "To serve on what it has, use auto, cpu, xpu or cuda."
            )
        left.remove(alike[0])
        chosen.append(alike[0])
    return chosen


def _of_kind(kind: str, runtimes: list[Runtime], count: int) -> list[Gpu]:
    if len(gpus := _first_found(kind, runtimes)) >= count:
        return gpus[:count]
    example = next(key for key, gpu in catalogue().items() if gpu.kind == kind)
    runtime = gpus[0].runtime if gpus else runtimes[0]
    lines = [
        f"{runtime} sees {len(gpus)} {kind} devices here, and the run needs {count}.",
        *([] if gpus else obstacles(kind, runtimes[0])),
    ]
    raise InputError(
        "\n".join([*lines, f"To plan for a GPU that is not present: xpu-llm plan --device {example}."])
    )


def _is_worth_using(gpu: Gpu, args: EngineArgs) -> bool:
    """An integrated GPU from before Arc is slower than its processor, unless the user has prepared for it."""
    return not gpu.integrated or "Arc" in gpu.name or args.backend is not None or torch_build() == "xpu"


def _automatic_gpus(args: EngineArgs, count: int) -> list[Gpu]:
    if not may_have_gpu():  # asking a runtime takes seconds
        return []
    gpus: list[Gpu] = []
    for kind in ("cuda", "xpu"):
        runtimes = [r for r in runtimes_for(kind, args.backend) if r != "torch" or torch_build() == kind]
        try:
            gpus = gpus or [gpu for gpu in _first_found(kind, runtimes) if _is_worth_using(gpu, args)]
        except InputError as error:
            print(error, file=sys.stderr)
    if len(gpus) >= count:
        return gpus[:count]
    if gpus:
        print(
            f"Using the CPU, since there are {len(gpus)} of the {count} GPUs that the run needs.",
            file=sys.stderr,
        )
    for gpu in {gpu.kind: gpu for gpu in pci_gpus() if not (gpu.integrated or gpus)}.values():
        runtime = runtimes_for(gpu.kind, args.backend)[0]
        warning = f"Using the CPU, since {runtime} cannot use the {gpu.name}."
        print(warning, *obstacles(gpu.kind, runtime), sep="\n", file=sys.stderr)
    return []
