"""The ops that read a matrix."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import get_args

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.opencl.lowering.formats import format_defines
from xpu_llm.backends.opencl.lowering.launch import (
    Argument,
    Defines,
    Launch,
    Scaled,
    Scratch,
    Span,
    launch,
    type_name,
)
from xpu_llm.backends.opencl.lowering.prepared import Prepared, prepare, preparing
from xpu_llm.backends.opencl.lowering.step import Step
from xpu_llm.backends.opencl.packing import code_bytes
from xpu_llm.backends.opencl.traits import (
    MOST_SPLIT_TOKENS,
    MOST_TILE_TOKENS,
    expert_places,
    multiplies_bytes,
    padded_columns,
)
from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.selfcheck.trials import PROMPTS
from xpu_llm.base.sizes import ceil_div, round_up
from xpu_llm.layers.kind import Activation
from xpu_llm.quant.formats import BLOCK_COLUMNS, WeightFormat

ACTIVATIONS = {name: number for number, name in enumerate(get_args(Activation))}
_SEGMENTS = 8
_ITEMS = 64
_GATED_ROWS = 2 * BLOCK_COLUMNS
_MOST_ITEMS = _SEGMENTS * _GATED_ROWS


@dataclass(frozen=True)
class Tile:
    """Of a work-group, in the words of product.cl."""

    tokens: int
    rows: int
    height: int = _SEGMENTS
    is_split: bool = True

    @property
    def group_tokens(self) -> int:
        return self.tokens if self.is_split else self.tokens * self.height


def suits_dpas(format: WeightFormat, dtype: torch.dtype) -> bool:
    """It multiplies bytes, or 16-bit floats of one type."""
    if format.group_size is None:
        return dtype.itemsize == 2 and dtype == getattr(torch, format.name)
    return multiplies_bytes(format) or dtype.itemsize == 2


def embed(call: Call, step: Step) -> Iterator[Launch]:
    table = call.operands["table"]
    arguments = {name: call.operands[name] for name in ("token_ids", "first", "scale", "out")}
    arguments |= _matrix_arguments(table) | {"rows": table.rows}
    groups = Scaled(call.count), ceil_div(table.columns, _ITEMS * BLOCK_COLUMNS), 1
    yield launch("embed.cl", "embed", groups, _ITEMS, format_defines(table.format), arguments)


def input_of(call: Call, step: Step) -> Prepared:
    """Of a linear call, at the front of its scratch."""
    x, weight, scratch = (call.operands[name] for name in ("x", "weight", "scratch"))
    prepared = Prepared.for_product(weight, x.dtype, step.size, step.most_rows, Span(scratch, 0))
    assert prepared.size_bytes <= scratch.nbytes, "the plan lacks this scratch"
    return prepared


def linear(
    call: Call,
    step: Step,
    x: Prepared | None = None,
    activation: Call | None = None,
    following: Prepared | None = None,
) -> Iterator[Launch]:
    """With `x`, the input is prepared already. The `activation` takes the two halves of the result."""
    if x is None:
        yield prepare(call.count, call.operands["x"], x := input_of(call, step))
    weight, tile = call.operands["weight"], _linear_tile(call.operands["weight"], x, step)
    arguments = {name: call.operands[name] for name in ("count", "bias", "out", "accumulate")}
    arguments["rows"] = weight.rows
    if activation is not None:
        arguments |= {"rows": weight.rows // 2, "activated": activation.operands["out"]}
        arguments["activation"] = ACTIVATIONS[activation.operands["activation"]]
    yield _product(weight, x, step, tile, Scaled(call.count), arguments, following)


def experts(call: Call, step: Step) -> Iterator[Launch]:
    names = "count", "x", "scores", "spec", "gate_up", "down", "out"
    count, x, scores, spec, gate_up, down, out = (call.operands[name] for name in names)
    tile, hidden = _experts_tile(gate_up, down, x.dtype, step), x.shape[1]
    pairs, places = step.most_rows * spec.active, expert_places(spec, step.most_rows, tile.tokens)
    scratch = Scratch(call.operands["scratch"])
    pair_experts, pair_weights, pair_places = (scratch.take(4 * pairs) for _ in range(3))
    tile_experts, place_count = scratch.take(4 * places), scratch.take(4)
    place_weights = scratch.take(4 * places) if spec.weighs_inputs else None
    result_columns = round_up(max(hidden, 2 * BLOCK_COLUMNS), BLOCK_COLUMNS)  # with room for the inputs
    results = scratch.take(places * result_columns, x.dtype)
    activated = scratch.take(places * spec.width, x.dtype)
    inputs = Prepared.for_product(gate_up, x.dtype, step.size, places, results)
    inner = Prepared.for_product(down, x.dtype, step.size, places, results)
    inner = replace(inner, start=scratch.take(inner.size_bytes))

    routing: dict[str, Argument] = {"active": spec.active, "pair_experts": pair_experts}
    arguments = routing | {name: getattr(spec, name) for name in ("renormalizes", "first_held", "held")}
    arguments |= {"scores": scores, "experts": spec.count, "pair_weights": pair_weights}
    arguments["has_weights"] = spec.routing is not None
    yield launch("experts.cl", "choose", (Scaled(count), 1, 1), 128, {}, arguments)
    arguments = routing | {"count": count, "tile": tile.tokens, "places": pair_places}
    arguments |= {"tile_experts": tile_experts, "place_count": place_count}
    arguments |= {"pair_weights": pair_weights, "place_weights": place_weights}
    yield launch("experts.cl", "place_pairs", (Scaled(None, 0, 1), 1, 1), 256, {"HELD": spec.held}, arguments)
    yield prepare(count, x, inputs, pair_places, spec.active)

    # The host does not know the routing, so it launches for the most tiles that there can be.
    padding = (min(spec.held, pairs) - 1) * (tile.tokens - 1)  # the last expert's is what rounds up
    most_places = Scaled(count, spec.active, padding)
    placed: dict[str, Argument] = {"count": place_count, "tile_experts": tile_experts}
    arguments = placed | {"rows": spec.width, "expert_rows": gate_up.rows // spec.held}
    arguments |= {"activated": activated, "activated_stride": spec.width}
    arguments["activation"] = ACTIVATIONS[call.operands["activation"]]
    arguments |= {"bias": call.operands["gate_up_bias"], "input_weights": place_weights}
    gating: dict[str, object] = {"UNPAIRED": not spec.is_gated, "WEIGHS": spec.weighs_inputs}
    if spec.swiglu:
        gating |= {name.upper(): f"{float(value).hex()}f" for name, value in spec.swiglu._asdict().items()}
    yield _product(gate_up, inputs, step, tile, most_places, arguments, inner, gating)
    arguments = placed | {
        "rows": hidden,
        "expert_rows": down.rows // spec.held,
        "bias": call.operands["down_bias"],
    }
    yield _product(
        down, inner, step, tile, most_places, arguments | {"out": results, "out_stride": hidden}, None
    )
    arguments = {"places": pair_places, "active": spec.active}
    arguments["pair_weights"] = None if spec.weighs_inputs else pair_weights
    arguments |= {"results": results, "columns": hidden, "out": out}
    yield launch("experts.cl", "combine", (Scaled(count), ceil_div(hidden, 256), 1), 256, {}, arguments)


def _uses_dpas(weight: Matrix, dtype: torch.dtype, step: Step) -> bool:
    return step.variant.has_dpas and suits_dpas(weight.format, dtype)


def _linear_tile(weight: Matrix, x: Prepared, step: Step) -> Tile:
    if x.tile == 1:
        return Tile(step.size.least, 16)
    uses_dpas = _uses_dpas(weight, x.dtype, step)
    if step.size is PROMPTS:
        tokens = _unsplit_tokens(uses_dpas, step)
        return Tile(tokens, 64, min(8, 128 // tokens), is_split=False)
    return Tile(8 if not uses_dpas else 16 if step.size.least <= MOST_SPLIT_TOKENS else MOST_TILE_TOKENS, 32)


def _experts_tile(gate_up: Matrix, down: Matrix, dtype: torch.dtype, step: Step) -> Tile:
    """An expert gets few of a step's tokens, so its tiles are narrower."""
    if step.size.least <= MOST_SPLIT_TOKENS:
        return Tile(1 if step.size.least <= 2 else 8, 32)
    uses_dpas = all(_uses_dpas(weight, dtype, step) for weight in (gate_up, down))
    return Tile(_unsplit_tokens(uses_dpas, step) if step.size is PROMPTS else 8, 64, 1, is_split=False)


def _unsplit_tokens(uses_dpas: bool, step: Step) -> int:
    """Each has two sums, and more would not fit in the registers."""
    return 2 * step.variant.lanes if uses_dpas else 8


def _gated_tile(tile: Tile, column_rows: int, following: Prepared | None) -> tuple[Tile, int]:
    """With the columns that a work-group activates, which include all that are prepared together."""
    columns = _GATED_ROWS // column_rows
    if following is not None:
        columns = padded_columns(following.weight.format, columns)
    if tile.is_split:  # its levels leave no room for more rows, so it takes passes
        return replace(tile, rows=_GATED_ROWS), columns
    rows = columns * column_rows
    return replace(tile, rows=rows, height=min(tile.height, _MOST_ITEMS // rows)), columns


def _product(
    weight: Matrix,
    x: Prepared,
    step: Step,
    tile: Tile,
    tokens: Scaled,
    arguments: Mapping[str, Argument],
    following: Prepared | None,
    gating: Defines | None = None,
) -> Launch:
    is_gated, variant, rows = "activated" in arguments, step.variant, arguments["rows"]
    assert isinstance(rows, int)
    gating, uses_dpas = gating or {"UNPAIRED": False, "WEIGHS": False}, _uses_dpas(weight, x.dtype, step)
    written = tile.rows
    if is_gated:
        tile, written = _gated_tile(tile, 1 if gating["UNPAIRED"] else 2, following)
    # Wider sub-groups halve the instructions per weight, where the registers allow them.
    is_wide = (
        variant.lanes
        and not variant.has_dpas
        and tile.tokens == 1
        and weight.format.bits == 4
        and (weight.format.is_integer or weight.format.is_rotated)
    )
    defines, next_arguments = preparing(following)
    defines = {
        **defines,
        **format_defines(weight.format),
        "TOKENS": tile.tokens,
        "ROWS": tile.rows,
        "HEIGHT": tile.height,
        "SPLIT": tile.is_split,
        "GATED": is_gated,
        **gating,
        "DPAS": uses_dpas,
        "DP4A": x.is_rounded and variant.lanes > 0 and not (uses_dpas or variant.is_emulated),
        "EMULATED": uses_dpas and variant.is_emulated,
        "OPERAND": type_name(torch.float16 if x.is_rounded else x.dtype),
    }
    arguments = {**arguments, **next_arguments, **x.arguments("x"), **_matrix_arguments(weight)}
    tiles = replace(tokens, plus=tokens.plus + tile.group_tokens - 1, over=tile.group_tokens)
    return launch(
        "product.cl",
        "product",
        (tiles, ceil_div(rows, written), 1),
        tile.rows * tile.height,
        defines,
        arguments,
        16 if is_wide else variant.lanes,
    )


def _matrix_arguments(matrix: Matrix) -> dict[str, Argument]:
    storage: Tensor = matrix.storage
    return {"words": storage, "headers": Span(storage, code_bytes(matrix)), "columns": matrix.columns}
