"""What a refused run could give up. Each kind is a list of flags' values, the mildest first."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xpu_llm.base.run import ParallelConfig
from xpu_llm.base.sizes import DTYPE_BYTES, GIB, MIB, ceil_div
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.planner import useful_plan
from xpu_llm.memory.splits import Splits
from xpu_llm.quant.format_names import NARROW_CACHE_NAMES
from xpu_llm.quant.formats import FORMATS, GROUP_SIZES, ROT4, SYM_INT8

_MOST_UTILIZATION_PERCENT = 95
_MOST_GPUS = 64
_HOST_GIBIBYTES = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)
# docs/quantizing.md and docs/memory.md have the measurements behind these words.
_LOSS_BY_NAME = {
    "bfloat16": "no loss",
    "float16": "no loss",
    SYM_INT8.name: "almost no loss",
    "int8": "almost no loss",
    "fp8": "a slight loss",
    ROT4.name: "some loss",
}


@dataclass(frozen=True)
class Change:
    """A flag, and the field of the config that it sets."""

    flag: str
    text: object
    cost: str
    part: str | None  # None: the config itself
    field: str
    value: Any

    def apply(self, config: RunConfig) -> RunConfig:
        if self.part is None:
            return replace(config, **{self.field: self.value})
        return replace(config, **{self.part: replace(getattr(config, self.part), **{self.field: self.value})})


class _LookingUp(Change):
    def apply(self, config: RunConfig) -> RunConfig:
        return replace(super().apply(config), may_draft=True).plain


Ladder = Sequence[Change]


def on_same_hardware(refused: Plan, shortest: int) -> list[Ladder]:
    """The cheapest kind first."""
    builders = (
        _higher_limit,
        _higher_utilization,
        _smaller_swap,
        _smaller_second_tier,
        _no_draft_model,
        _other_cache,
        _fewer_snapshots,
        _lower("max_num_batched_tokens", 16, "smaller steps (slower prompts)"),
        _lower("max_num_seqs", 1, "fewer requests at once"),
        _lower("max_model_len", shortest, "shorter context"),
        _lower("users", 1, "fewer users"),
        _narrower_cache,
        fewer_bits,
    )
    return [ladder for build in builders if (ladder := list(build(refused)))]


def _round_values_below(value: int | None, least: int) -> Iterator[int]:
    """Four to an octave, the largest first: 8192, 7168, 6144, 5120, 4096, 3584 and so on."""
    values = {(eighths << shift) >> 3 for shift in range(32) for eighths in (5, 6, 7, 8)}
    return iter(
        sorted((candidate for candidate in values if least <= candidate < (value or 0)), reverse=True)
    )


def _lower(field: str, least: int, cost: str) -> Callable[[Plan], Iterator[Change]]:
    """Only for a setting that the user gave: the planner has already lowered the open ones."""

    def ladder(refused: Plan) -> Iterator[Change]:
        floor = max(least, refused.config.limits.users or 1) if field == "max_num_seqs" else least
        for value in _round_values_below(getattr(refused.config.limits, field), floor):
            yield Change(f"--{field.replace('_', '-')}", value, cost, "limits", field, value)

    return ladder


def _higher_limit(refused: Plan) -> Iterator[Change]:
    if (limit := refused.config.budget.limit_bytes) is not None:
        for plan in (refused, useful_plan(refused.config)):
            size = ceil_div(plan.host.peak_bytes, MIB)
            if limit < size * MIB:
                yield Change(
                    "--memory-limit", f"{size}MiB", "more memory", "budget", "limit_bytes", size * MIB
                )


def _higher_utilization(refused: Plan) -> Iterator[Change]:
    budget = refused.config.budget
    if budget.gpu is not None:
        for percent in range(int(budget.utilization * 100) + 1, _MOST_UTILIZATION_PERCENT + 1):
            share = percent / 100
            yield Change(
                "--gpu-memory-utilization", share, "less room for others", "budget", "utilization", share
            )


def _smaller_swap(refused: Plan) -> Iterator[Change]:
    if refused.host.by_kind[Kind.SWAP] and not refused.fits_host:
        per_rank = ceil_div(refused.host.by_kind[Kind.SWAP], refused.limits.parallel.ranks * GIB)
        for size in (*_round_values_below(per_rank, 1), 0):
            yield Change("--swap-space", size, "more recomputation", "limits", "swap_bytes", size * GIB)


def _smaller_second_tier(refused: Plan) -> Iterator[Change]:
    if given := refused.config.limits.second_tier_bytes:
        for size in (*_round_values_below(ceil_div(given, GIB), 1), 0):
            yield Change(
                "--kv-offloading-size", size, "less prefix reuse", "limits", "second_tier_bytes", size * GIB
            )


def _fewer_snapshots(refused: Plan) -> Iterator[Change]:
    if refused.device.by_kind[Kind.STATE] and (snapshots := refused.limits.state_snapshots):
        for count in (*_round_values_below(snapshots, 1), 0):
            yield Change("--state-snapshots", count, "less prefix reuse", "limits", "state_snapshots", count)


def _no_draft_model(refused: Plan) -> Iterator[Change]:
    if refused.config.draft or refused.config.model.mtp_layers:
        cost = f"no {'draft model' if refused.config.draft else 'MTP head'} (slower)"
        yield _LookingUp("--speculative-config", '{"method":"ngram"}', cost, None, "draft", None)


def _other_cache(refused: Plan) -> Iterator[Change]:
    asked = refused.config.limits
    needed = refused.limits.blocks_per_request * (asked.users or 1)
    if asked.kv_blocks not in (None, needed):
        for blocks in (*_round_values_below(asked.kv_blocks, needed + 1), needed):
            cost = "a smaller KV cache" if blocks < refused.limits.kv_blocks else "a larger KV cache"
            yield Change("--num-gpu-blocks-override", blocks, cost, "limits", "kv_blocks", blocks)


def _narrower_cache(refused: Plan) -> Iterator[Change]:
    # fp8 is less exact than int8, and smaller only by int8's scales.
    for name in ("float16", "int8", "fp8"):
        if DTYPE_BYTES[dtype := NARROW_CACHE_NAMES.get(name, name)] < DTYPE_BYTES[refused.precision.kv_dtype]:
            cost = f"{8 * DTYPE_BYTES[dtype]}-bit KV cache ({_LOSS_BY_NAME[name]} of quality)"
            yield Change("--kv-cache-dtype", name, cost, "precision", "kv_dtype", dtype)


def fewer_bits(refused: Plan) -> Iterator[Change]:
    if (model := refused.config.model).takes_low_bit:
        precision = refused.precision
        present = precision.rest or FORMATS[precision.dtype] if model.stored else precision.layers
        for format in () if precision.chosen else (FORMATS["bfloat16"], SYM_INT8, ROT4):
            if format.row_bytes(GROUP_SIZES[-1]) < present.row_bytes(GROUP_SIZES[-1]):
                cost = f"{format.bits}-bit weights ({_LOSS_BY_NAME[format.name]} of quality)"
                yield Change("--load-in-low-bit", format.name, cost, "precision", "low_bit", format.name)


def more_offload(refused: Plan) -> Iterator[Change]:
    """Where the planner may not choose the split. It starts at none, for a user who gave too much."""
    splits = Splits(refused.config)
    if not splits.is_possible or splits.is_open:
        return
    cost = (
        "experts on the CPU (slower)"
        if any(refused.config.model.experts)
        else "layers on the CPU (much slower)"
    )
    if refused.config.limits.cpu_moe_layers is not None:
        for layers in range(len(refused.config.model.layers) + 1):
            yield Change("--n-cpu-moe", layers, cost, "limits", "cpu_moe_layers", layers)
        return
    for quarters in range(ceil_div(4 * max(splits.bytes_by_stage(splits.most)), GIB) + 1):
        yield Change(
            "--cpu-offload-gb", f"{quarters / 4:g}", cost, "limits", "offload_bytes", quarters * GIB // 4
        )


def more_gpus(refused: Plan) -> Iterator[Change]:
    parallel, budget = refused.limits.parallel, refused.config.budget
    if not (budget.is_one_memory or budget.are_gpus_listed) and (parallel.offload or not refused.fits_device):
        most = min(refused.config.model.fewest_heads, _MOST_GPUS // parallel.pipeline)
        for size in range(parallel.tensor + 1, most + 1):
            wider = ParallelConfig(size, parallel.pipeline)
            yield Change("--tensor-parallel-size", size, f"{wider.ranks} GPUs", "limits", "parallel", wider)


def more_main_memory(refused: Plan) -> Iterator[Change]:
    """For a machine that is only planned for. That of an integrated GPU sets the GPU's size too."""
    budget = refused.config.budget
    had = budget.available_bytes or budget.local_bytes
    is_planned = budget.is_host_described or budget.local_bytes is not None
    may_help = not refused.fits_host or Splits(refused.config).is_open
    if is_planned and had and may_help and not (budget.gpu and budget.gpu.integrated):
        for size in (size for size in _HOST_GIBIBYTES if size * GIB > had):
            yield Change(
                "--host-memory", f"{size}GiB", "more main memory", "budget", "available_bytes", size * GIB
            )
