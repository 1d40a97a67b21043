"""A tower's weights, for the plan and the loader alike."""

from collections.abc import Iterator
from typing import NamedTuple

from xpu_llm.layers.weight import Weight, constant_weight, linear_weights, vector_weight
from xpu_llm.quant.formats import FORMATS, SYM_INT8, Precision, WeightFormat
from xpu_llm.spec.backends import BackendTraits
from xpu_llm.spec.vision import Projector, VisionSpec


class TowerPrecision(NamedTuple):
    dtype: str  # of its activations
    floats: WeightFormat  # of its cache, and of the matrices that stay in floats
    matrices: WeightFormat

    @classmethod
    def beside(cls, spec: VisionSpec, precision: Precision, traits: BackendTraits) -> "TowerPrecision":
        dtype, floats = traits.activation_dtype(precision), FORMATS[precision.dtype]
        if dtype == "float16" and spec.outgrows_float16:
            dtype, floats = "bfloat16", FORMATS["bfloat16"]
        return cls(dtype, floats, floats if precision.layers.group_size is None else SYM_INT8)


ALL_FLOAT32 = TowerPrecision("float32", FORMATS["float32"], FORMATS["float32"])


class Group(NamedTuple):
    """Weights that occur several times. One buffer has all the copies of one, which keeps the table short."""

    name: str
    copies: int
    weights: list[Weight]

    def buffer_name(self, weight: Weight) -> str:
        return f"vision.{self.name}.{weight.name}"


def tower_weights(spec: VisionSpec, precision: TowerPrecision) -> list[Group]:
    """All but the table of positions, which stays on the host."""
    groups = [
        Group("input", 1, list(_input(spec, precision))),
        Group("blocks", spec.depth, list(_block(spec, precision.matrices))),
        Group("deepstack", spec.deepstack, list(_projector(spec, spec.deepstack_projector, precision))),
        Group("projector", 1, list(_projector(spec, spec.projector, precision))),
    ]
    return [group for group in groups if group.copies]


def _matrix(name: str, rows: int, columns: int, format: WeightFormat, bias: bool) -> Iterator[Weight]:
    return linear_weights(name, {name: rows}, columns, format, bias)


def _norm(name: str, width: int, bias: bool) -> Iterator[Weight]:
    yield vector_weight(name, width)
    if bias:
        yield vector_weight(f"{name}_bias", width)


def _input(spec: VisionSpec, precision: TowerPrecision) -> Iterator[Weight]:
    # As exact as the activations, since it may be a sum over frames.
    yield from _matrix("patch", spec.width, spec.patch_columns, FORMATS[precision.dtype], spec.has_patch_bias)
    if spec.norms_input:
        yield from _norm("input_norm", spec.width, spec.has_layer_norms)


def _block(spec: VisionSpec, format: WeightFormat) -> Iterator[Weight]:
    attention, width = spec.attention(), spec.width
    shapes = {
        "query": (attention.query_width, width),
        **dict.fromkeys(("key", "value"), (attention.kv_width, width)),
        "output": (width, attention.query_width),
        **dict.fromkeys(("gate", "up")[not spec.is_gated :], (spec.inner_width, width)),
        "down": (width, spec.inner_width),
    }
    for name, shape in shapes.items():
        yield from _matrix(name, *shape, format, spec.has_bias)
        if spec.is_clipped:
            yield from (vector_weight(f"{name}_{side}_bounds", 2) for side in ("input", "output"))
    for half in ("mixer", "feed_forward"):
        yield from _norm(f"{half}_norm", width, spec.has_layer_norms)
        if spec.has_post_norms:
            yield vector_weight(f"{half}_post_norm", width)
    if spec.norms_heads:
        yield from (vector_weight(f"{name}_norm", spec.head_dim) for name in ("query", "key"))
        yield constant_weight("value_norm", spec.head_dim)


def _projector(spec: VisionSpec, projector: Projector, precision: TowerPrecision) -> Iterator[Weight]:
    width = spec.merged_width(projector)
    if projector.norms_patches:
        yield from _norm("patch_norm", spec.width, spec.has_layer_norms)
    if projector.standardizes:  # a diagonal matrix, since no other op adds a vector to every row
        yield from _matrix("standardize", width, width, precision.floats, True)
    if projector.token_norm == "plain":
        yield constant_weight("token_norm", width)
    elif projector.token_norm:
        yield from _norm("token_norm", width, projector.token_norm == "layer")
    if projector.narrows:
        yield from _matrix("narrow", spec.width, width, precision.floats, False)
        width = spec.width
    if projector.inner_width:
        yield from _matrix("inner", projector.inner_width, width, precision.matrices, projector.has_bias)
    # A lone matrix is small, and its errors reach the decoder undamped.
    format = precision.matrices if projector.inner_width else precision.floats
    yield from _matrix("last", spec.output_width, projector.inner_width or width, format, projector.has_bias)
