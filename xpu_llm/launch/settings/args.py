"""The settings of a run, under vLLM's and ipex-llm's names. Each class is a section of --help.

They generate few methods: `plan` would wait for more, and a repr would show the API key.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.base.run import DEFAULT_QUEUED_REQUESTS, ParallelConfig
from xpu_llm.checkpoint.adapter import ADAPTER_WEIGHTS_FILE, base_of
from xpu_llm.checkpoint.file_names import CONFIG_FILE
from xpu_llm.checkpoint.hub import Hub
from xpu_llm.checkpoint.quantized.config import METHOD_ALIASES, METHODS
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.frontend.parsing.registry import NO_PARSER, REASONING_FORMATS, TOOL_FORMATS
from xpu_llm.launch.settings.checks import (
    among,
    json_object,
    listed,
    media_limits,
    number,
    one_of,
    size,
    whole_number,
)
from xpu_llm.launch.settings.flag import flag, flags_of, spelled
from xpu_llm.launch.settings.speculative_config import SpeculativeConfig, speculative_config
from xpu_llm.quant.format_names import FLOAT_NAMES, LOW_BIT_NAMES, NARROW_CACHE_NAMES, low_bit_name
from xpu_llm.quant.formats import AUTO, FORMATS, GROUP_SIZES
from xpu_llm.spec.devices import GPU_KINDS, Runtime

WEIGHTS_CACHE_GIB = 50
_COUNT, _RANKS = whole_number(1), whole_number(1, 1024)
_QUANTIZATIONS = {name: name for name in (*METHODS, "gguf", *LOW_BIT_NAMES)} | METHOD_ALIASES
_RUNNERS = ("auto", "generate", "pooling")
_POOLING_TASKS = ("embed", "embedding", "score", "classify")
_PARSERS = {"tool_call_parser": tuple(TOOL_FORMATS), "reasoning_parser": (*REASONING_FORMATS, NO_PARSER)}
_TOOLS, _REASONING = (f"{', '.join(names)} (default: the template's)" for names in _PARSERS.values())


@dataclass(frozen=True, eq=False, repr=False)
class FileArgs:
    """files"""

    model: str | None = flag("a hub id, a folder or a GGUF file")
    tokenizer: str | None = flag("where the tokenizer is, if not with the model")
    revision: str | None = flag("a branch, tag or commit on the hub")
    download_dir: str | None = flag("for files from the hub (default: its usual cache)", metavar="FOLDER")
    load_format: str | None = flag("dummy: random weights", among("auto", "safetensors", "gguf", "dummy"))
    trust_remote_code: bool = flag("let the tokenizer run the model's own code", default=False)
    hf_overrides: dict[str, Any] | None = flag("keys that replace config.json's", json_object, "JSON")
    overwrite: bool = flag("when saving, remove the model that the folder holds", default=False)

    def source(self, name: str, revision: str | None = None, is_model: bool = False) -> ModelSource:
        """Each is made once, so that all parts of a run see the same files."""
        hub, made = self._sources
        if (key := (name, revision, is_model)) not in made:
            # These two are for the model, not for a tokenizer or a draft model.
            settings = (self.load_format, self.hf_overrides or {}) if is_model else ()
            made[key] = ModelSource(name, revision, *settings, hub=hub)
        return made[key]

    def named_tokenizer(self) -> ModelSource | None:
        """It shares --revision only with the same repository."""
        revision = self.revision if self.tokenizer == self.model else None
        return self.source(self.tokenizer, revision) if self.tokenizer else None

    @cached_property
    def _sources(self) -> tuple[Hub, dict[tuple[str, str | None, bool], ModelSource]]:
        return Hub(self.download_dir), {}


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ModelArgs:
    """model and precision"""

    served_model_name: list[str] | None = flag(
        "in the API (default: --model)", str, "NAME", takes_several=True
    )
    low_bit_model_path: str | None = flag("take the weights from this saved low-bit model", metavar="FOLDER")
    low_bit_save_path: str | None = flag("save the low-bit model there, then serve it", metavar="FOLDER")
    dtype: str | None = flag("of float weights and the KV cache", one_of({"auto": None, **FLOAT_NAMES}))
    load_in_low_bit: str | None = flag(", ".join((AUTO, *FORMATS)), low_bit_name, "FORMAT")
    quantization: str | None = flag("the checkpoint's method, or a low-bit format", one_of(_QUANTIZATIONS))
    group_size: int | None = flag("weights per scale", one_of({str(size): size for size in GROUP_SIZES}))
    kv_cache_dtype: str | None = flag(
        "int8 or fp8 halve it (default: --dtype, or float16 with low-bit weights)",
        one_of({"auto": None, **FLOAT_NAMES, **NARROW_CACHE_NAMES}),
    )
    runner: str | None = flag(
        "pooling: embeddings or scores (default: by the model's files)", among(*_RUNNERS)
    )
    task: str | None = flag("", among("auto", "generate", *_POOLING_TASKS))
    convert: str | None = flag("", among("auto", "none", *_POOLING_TASKS))
    enable_lora: bool = flag("serve the adapters of --lora-modules", default=False, can_be_negated=True)
    lora_modules: list[str] | None = flag("PEFT adapters", str, "NAME=PATH", takes_several=True)
    max_lora_rank: int | None = flag("refuse an adapter above it (default: any)", _COUNT, "RANK")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ImageArgs:
    """images"""

    language_model_only: bool = flag("leave the vision tower out", default=False, can_be_negated=True)
    limit_mm_per_prompt: dict[str, Any] | None = flag('as {"image": 2}', media_limits, "JSON")
    mm_processor_kwargs: dict[str, Any] | None = flag('as {"max_pixels": 500000}', json_object, "JSON")
    mmproj: str | None = flag("a GGUF model's vision file (default: the one beside it)", metavar="FILE")
    allowed_media_domains: list[str] | None = flag(
        "from which images' URLs are fetched (default: none)", str.lower, "NAME", takes_several=True
    )


@dataclass(frozen=True, init=False, eq=False, repr=False)
class DeviceArgs:
    """devices"""

    device: str | None = flag(
        "auto, cpu, xpu or cuda; GPUs by name, as in arc-b580,arc-a770-16gb; for `plan` also a .json file"
    )
    backend: str | None = flag(
        "instead of the device's own: opencl, triton, reference, a plug-in", str.lower, "NAME"
    )
    card_memory: int | None = flag("of a GPU to plan for, or for --backend opencl on the CPU", size, "SIZE")
    enforce_eager: bool = flag("capture no graphs on a GPU", default=False)
    threads: int | None = flag("on each machine (default: the physical cores that may be used)", _RANKS)
    tensor_parallel_size: int = flag("ranks that share each layer", _RANKS, "COUNT", 1, alias="-tp")
    pipeline_parallel_size: int = flag("stages, each with some layers", _RANKS, "COUNT", 1, alias="-pp")
    distributed_executor_backend: str | None = flag("ray: several machines", among("mp", "ray"))
    worker_use_ray: bool = flag("", default=False)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class MemoryArgs:
    """memory"""

    memory_limit: int | None = flag("for all processes together, such as 6GiB", size, "SIZE")
    max_model_len: int | None = flag("prompt plus reply (default: the model's, if it fits)", _COUNT, "TOKENS")
    max_num_batched_tokens: int | None = flag("per step (default: 256; 2048 on a GPU)", _COUNT, "TOKENS")
    max_num_seqs: int | None = flag("requests that run at once (default: 64; 256 on a GPU)", _COUNT, "COUNT")
    block_size: int = flag("default: 16", whole_number(1, 1 << 16), "TOKENS", 16)
    num_gpu_blocks_override: int | None = flag("the exact size of the KV cache", _COUNT, "BLOCKS")
    gpu_memory_utilization: float | None = flag("of each GPU (default: 0.9)", number(0, 1), "SHARE")
    cpu_offload_gb: float | None = flag(
        "of each GPU's weights, for the CPU to compute (default: the experts that do not fit)",
        number(0, 1e6, True),
        "GIB",
    )
    n_cpu_moe: int | None = flag(
        "the first so many layers keep their experts on the CPU", whole_number(0), "LAYERS"
    )
    op_offload: bool = flag(
        "the GPU fetches offloaded experts for long prompts (default: on)", default=True, can_be_negated=True
    )
    preemption_mode: str | None = flag("default: recompute", among("recompute", "swap"))
    swap_space: float | None = flag(
        "per rank (default: the KV cache's, up to 4)", number(0, 1e6, True), "GIB"
    )
    state_snapshots: int | None = flag(
        "recurrent states kept for prefix reuse (default: twice --max-num-seqs, at least 4)", whole_number(0)
    )
    kv_offloading_size: float | None = flag(
        "main memory for the prefix cache's second tier (default: up to 2; up to 8 beside a GPU)",
        number(0, 1e6, True),
        "GIB",
    )
    weights_cache_size: float | None = flag(
        f"disk for converted weights; 0: none (default: {WEIGHTS_CACHE_GIB})", number(0, 1e6, True), "GIB"
    )
    allow_overcommit: bool = flag("start even if the plan does not fit", default=False)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class SchedulingArgs:
    """scheduling"""

    enable_prefix_caching: bool = flag("default: on", default=True, can_be_negated=True)
    async_scheduling: bool = flag("plan a step while the last one runs", default=False, can_be_negated=True)
    speculative_config: SpeculativeConfig | None = flag(
        '{"method": "mtp"}, "ngram" or "none"; or {"model": "A_SMALL_ONE"} (default: mtp and ngram)',
        speculative_config,
        "JSON",
    )
    step_timeout: float = flag("restart an engine that stalls (default: 30)", number(0, 1e9), "SECONDS", 30)
    max_queued_requests: int = flag(
        "beyond --max-num-seqs; more get a 429 (default: %(default)s)",
        whole_number(0),
        "COUNT",
        DEFAULT_QUEUED_REQUESTS,
    )


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ChatArgs:
    """chats and replies"""

    chat_template: str | None = flag("a Jinja template, or a file that holds one")
    enable_auto_tool_choice: bool = flag("always on; accepted as in vLLM", default=False)
    # Any name is accepted, so that command lines with vLLM's other parsers still serve.
    tool_call_parser: str | None = flag(_TOOLS, str.lower, "NAME")
    reasoning_parser: str | None = flag(_REASONING, str.lower, "NAME")
    default_chat_template_kwargs: dict[str, Any] | None = flag("a request's own win", json_object, "JSON")
    generation_config: str = flag(
        "of sampling defaults; auto: the model's; vllm: none", str, "FOLDER", "auto"
    )
    override_generation_config: dict[str, Any] | None = flag('as {"temperature": 0.5}', json_object, "JSON")
    seed: int | None = flag("for requests that bring no seed", whole_number(-(1 << 63), 1 << 64))

    def known_parser(self, name: str) -> str | None:
        return parser if (parser := getattr(self, name)) in _PARSERS[name] else None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class IdleArgs:
    """They tune vLLM's insides, and the replies are the same without them."""

    disable_custom_all_reduce: bool = flag("", default=False)
    disable_async_output_proc: bool = flag("", default=False)
    enable_chunked_prefill: bool = flag("", default=False)
    no_enable_chunked_prefill: bool = flag("", default=False)
    disable_log_stats: bool = flag("", default=False)
    disable_frontend_multiprocessing: bool = flag("", default=False)
    use_v2_block_manager: bool = flag("", default=False)
    num_scheduler_steps: str | None = flag("")
    max_seq_len_to_capture: str | None = flag("")
    max_loras: str | None = flag("")  # every adapter is held, and any may share a step
    max_cpu_loras: str | None = flag("")
    kv_offloading_backend: str | None = flag("")
    tokenizer_mode: str | None = flag("")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class PlanArgs:
    """planning"""

    users: int | None = flag("who must fit at full context; without --device, lists GPUs", _COUNT)
    host_memory: int | None = flag("the main memory of a machine that is not this one", size, "SIZE")
    card_bandwidth: float | None = flag("of the GPU, for the speed estimate", number(0, 1e6), "GB/S")


@dataclass(frozen=True, eq=False, repr=False)
class EngineArgs(
    FileArgs, ModelArgs, ImageArgs, DeviceArgs, MemoryArgs, SchedulingArgs, ChatArgs, IdleArgs, PlanArgs
):
    @property
    def model_name(self) -> str:
        if not (name := self.model or self.low_bit_model_path):
            raise InputError("Name a model, as in --model HuggingFaceTB/SmolLM2-1.7B-Instruct.")
        return name

    @property
    def named_gpus(self) -> list[str]:
        """Names or files in --device, unless it is a kind of device."""
        if (device := self.device or "auto").lower() in ("auto", "cpu", *GPU_KINDS):
            return []
        return [device] if os.path.isfile(device) else [name.strip() for name in device.split(",")]

    @property
    def parallel(self) -> ParallelConfig:
        """A list of GPUs is a pipeline."""
        tensor, pipeline = self.tensor_parallel_size, self.pipeline_parallel_size
        if (count := len(self.named_gpus)) < 2:
            return ParallelConfig(tensor, pipeline)
        if count % tensor or pipeline not in (1, count // tensor):
            raise InputError(
                f"--device lists {count} GPUs, which do not make stages of --tensor-parallel-size {tensor}"
                + (f" with --pipeline-parallel-size {pipeline}." if pipeline > 1 else ".")
            )
        return ParallelConfig(tensor, count // tensor)

    @property
    def wants_ray(self) -> bool:
        return (self.distributed_executor_backend or ("ray" if self.worker_use_ray else "mp")) == "ray"

    @property
    def asked_runner(self) -> str | None:
        """vLLM has three flags for it."""
        pools = self.convert in _POOLING_TASKS or self.task in _POOLING_TASKS
        return "pooling" if pools else self.runner or ("generate" if self.task == "generate" else None)

    @cached_property
    def adapter_as_model(self) -> ModelSource | None:
        if not self.model or os.path.isfile(path := os.path.expanduser(self.model)):
            return None
        if self.low_bit_model_path and not os.path.isdir(path):  # it is only a name, and need not exist
            return None
        source = self.source(self.model, self.revision, is_model=True)
        return source if source.holds_adapter else None

    def weights_source(self) -> ModelSource:
        if self.low_bit_model_path:
            return self.source(self.low_bit_model_path, is_model=True)
        return self._model_source

    @cached_property
    def _model_source(self) -> ModelSource:
        """For an adapter, that of its base. As in transformers, a model beside the adapter comes first."""
        if (adapter := self.adapter_as_model) is None:
            return self.source(self.model_name, self.revision, is_model=True)
        if adapter.find(CONFIG_FILE) and set(adapter.weight_names()) - {ADAPTER_WEIGHTS_FILE}:
            return replace(adapter, is_adapters_base=True)
        return self.source(*base_of(adapter), is_model=True)

    def tokenizer_source(self) -> ModelSource:
        if named := self.named_tokenizer():
            return named
        if self.low_bit_model_path and (saved := self.weights_source()).find("tokenizer.json"):
            return saved
        if (adapter := self.adapter_as_model) and adapter.find("tokenizer.json"):
            return adapter
        return self._model_source

    def without_effect(self, runtime: Runtime | None = None) -> Iterator[str]:
        idle = [*flags_of(IdleArgs), *(() if runtime == "torch" else ["enforce_eager"])]
        idle += () if runtime else ["gpu_memory_utilization", "cpu_offload_gb", "n_cpu_moe"]
        yield from (spelled(name) for name in idle if getattr(self, name))
        for key in sorted((self.mm_processor_kwargs or {}).keys() - {"max_pixels"}):
            yield f"{key} in --mm-processor-kwargs"
        for medium in sorted((self.limit_mm_per_prompt or {}).keys() - {"image"}):
            yield f"{medium} in --limit-mm-per-prompt (only text and images are served)"
        if self.enable_lora and not self.lora_modules:
            yield "--enable-lora (without --lora-modules)"
        if self.overwrite and self.low_bit_save_path is None:
            yield "--overwrite (without --low-bit-save-path)"
        for name, known in _PARSERS.items():
            if getattr(self, name) and not self.known_parser(name):
                yield f"{spelled(name)} {getattr(self, name)} (supported: {', '.join(known)})"
        if self.kv_offloading_size and not self.enable_prefix_caching:
            yield "--kv-offloading-size (without prefix caching)"
        if self.swap_space is not None and self.preemption_mode != "swap":
            yield "--swap-space (without --preemption-mode swap)"


@dataclass(frozen=True, eq=False, repr=False)
class ServerArgs(EngineArgs):
    """server"""

    config: str | None = flag("YAML with flags by their names, and a list of models", metavar="FILE")
    sleep_idle_seconds: float | None = flag(
        "unload a model that is idle for so long (default: never)", number(0, 1e9, True), "SECONDS"
    )
    host: str = flag("default: 127.0.0.1, which only this machine can reach", default="127.0.0.1")
    port: int = flag("default: 8000; 0 takes a free one", whole_number(0, 65535), default=8000)
    api_key: str | None = flag(
        "default: $XPU_LLM_API_KEY, or none", default=os.environ.get("XPU_LLM_API_KEY")
    )
    allowed_origins: str | None = flag(
        "web pages that may call it (default: none)",
        listed(r"[a-z][a-z0-9+.-]*://[^/,\s]+", "an origin such as http://localhost:3000"),
        "ORIGINS",
    )
    allowed_hosts: str | None = flag(
        "under which it answers, beside localhost and addresses (default: none on loopback, else any)",
        listed(r"(\*\.)?[\w.-]+(:[0-9]+)?", "a name such as llm.example.org"),
        "NAMES",
    )
    disable_log_requests: bool = flag("log only the requests that fail", default=False)
    shutdown_timeout: float = flag(
        "for open requests after SIGTERM (default: 5)", number(0, 1e9, True), "SECONDS", 5
    )
