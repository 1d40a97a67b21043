"""The table's buffers for a vision tower. They follow the largest tile that a run admits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

from xpu_llm.base.run import ImageLimits, Limits
from xpu_llm.base.sizes import DTYPE_BYTES, LOAD_SLICE_ELEMENTS, ceil_div, round_up
from xpu_llm.memory.buffer import Buffer, Flow, Kind, Lifetime, Place
from xpu_llm.quant.formats import Precision
from xpu_llm.spec.backends import BackendTraits, default_temporary_bytes
from xpu_llm.spec.vision import VisionSpec
from xpu_llm.spec.vision.weights import TowerPrecision, tower_weights

BLOCK_SIZE = 16  # of the tower's cache
_OPS = (
    *("linear", "norm", "layer_norm", "activate", "gated_activation", "clamp"),
    *("rope_store", "attention", "pool_rows", "gather_rows"),
)
# While the host prepares a tile: copies of a strip, with torch's code for them; and each patch's place,
# taps and span. A tile of 8,192 patches was measured at 9.6 MiB.
_STRIP_BYTES = 12 * 4 * LOAD_SLICE_ELEMENTS
_PATCH_BYTES = 160


def vision_buffers(
    spec: VisionSpec, precision: Precision, limits: Limits, traits: BackendTraits
) -> Iterator[Buffer]:
    assert limits.images is not None
    return iter(_buffers(spec, precision, limits.images, limits.threads, traits))


@lru_cache(maxsize=64)
def _buffers(
    spec: VisionSpec, precision: Precision, images: ImageLimits, threads: int, traits: BackendTraits
) -> list[Buffer]:
    own = TowerPrecision.beside(spec, precision, traits)
    tokens = ceil_div(images.tile_patches, spec.token_patches)
    patches = tokens * spec.token_patches
    # To the ops, a tile is one request that is computed in one step.
    limits = Limits(threads, patches, patches, 1, BLOCK_SIZE, ceil_div(patches, BLOCK_SIZE))
    output = tokens, (1 + spec.deepstack) * spec.output_width
    preparing = (_STRIP_BYTES + _PATCH_BYTES * patches,)
    return [
        *_weights(spec, own, patches, traits),
        *_inputs(spec, tokens, limits),
        *_activations(spec, own, tokens, limits, traits),
        *_op_buffers(spec, own, tokens, limits, traits),
        Buffer("vision.output", Kind.ACTIVATIONS, output, traits.activation_dtype(precision)),
        Buffer("vision.preparing", Kind.RESERVE, preparing, lifetime=Lifetime.SERVE, place=Place.HOST),
    ]


def _weights(
    spec: VisionSpec, precision: TowerPrecision, patches: int, traits: BackendTraits
) -> Iterator[Buffer]:
    for group in tower_weights(spec, precision):
        for weight in group.weights:
            if weight.format is None:
                size, dtype = 4 * weight.rows, "float32"
            else:
                size, dtype = traits.matrix_bytes(weight.format, weight.rows, weight.columns), "uint8"
            shape = group.copies, round_up(size, traits.alignment_bytes) // DTYPE_BYTES[dtype]
            yield Buffer(group.buffer_name(weight), Kind.WEIGHTS, shape, dtype)
    if spec.positions:
        # No side of a tile is longer than one with a single row of tokens.
        longest = min(spec.position_side, patches // spec.merge)
        rows = 2 * longest if spec.positions == "axes" else spec.position_side**2
        yield Buffer("vision.position_table", Kind.WEIGHTS, (rows, spec.width), "float32", place=Place.HOST)


def _inputs(spec: VisionSpec, tokens: int, limits: Limits) -> Iterator[Buffer]:
    patches = limits.max_model_len
    shapes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("patch_count", "token_count", "sequence_count"), (1,)),
        **dict.fromkeys(("positions", "slots"), (patches,)),
        "query_starts": (2,),
        "block_table": (1, limits.kv_blocks),
        "spans": (patches, 2),
    }
    if spec.window:
        shapes |= {"window_spans": (patches, 2), "reading_order": (tokens,)}
    if spec.projector.pools:
        shapes |= dict.fromkeys(("pool_starts", "pool_ends"), (tokens,))
    for name, shape in shapes.items():
        yield Buffer(f"vision.{name}", Kind.ACTIVATIONS, shape, "int32", flow=Flow.IN)


def _activations(
    spec: VisionSpec, precision: TowerPrecision, tokens: int, limits: Limits, traits: BackendTraits
) -> Iterator[Buffer]:
    attention, patches = spec.attention(), limits.max_model_len
    entry = partial(Buffer, kind=Kind.ACTIVATIONS, dtype=precision.dtype)
    yield entry("vision.hidden", shape=(patches, spec.width))
    # Blocks use these by patch, and projectors by token.
    widths = {
        "normed": max(spec.width, attention.query_width),
        "projected": max(spec.width, attention.qkv_width, spec.inner_width, spec.patch_columns),
    }
    for name, width in widths.items():
        yield entry(f"vision.{name}", shape=(max(patches * width, tokens * spec.projector.inner_width),))
    if spec.is_gated:
        yield entry("vision.gated", shape=(patches * max(spec.inner_width, spec.width),))
    yield entry("vision.rope", shape=(patches, attention.rope.table_width), dtype="float32")
    ((shape, dtype),) = attention.cache_buffers(limits, precision.floats.name, precision.dtype, traits)
    yield entry("vision.cache", shape=shape, dtype=dtype)


def _op_buffers(
    spec: VisionSpec, precision: TowerPrecision, tokens: int, limits: Limits, traits: BackendTraits
) -> Iterator[Buffer]:
    attention, patches = spec.attention(), limits.max_model_len
    sizes = (
        traits.linear_scratch_bytes(
            weight.format, patches if group.name in ("input", "blocks") else tokens, weight.columns
        )
        for group in tower_weights(spec, precision)
        for weight in group.weights
        if weight.format is not None
    )
    size = max(traits.attention_scratch_bytes(attention, limits), *sizes)
    yield Buffer("vision.scratch", Kind.ACTIVATIONS, (size,))
    needed = traits.temporary_bytes(max(attention.qkv_width, spec.inner_width), spec.head_dim, limits)
    if not all(traits.supports(op, attention) for op in _OPS):
        needed = max(needed, default_temporary_bytes(spec.head_dim, limits))
    # The tower and the decoder take turns, and the decoder's reserve has at least this much.
    shared = traits.temporary_bytes(0, 0, replace(limits, max_model_len=0, max_num_batched_tokens=0))
    if needed > shared:
        yield Buffer("vision.op temporaries", Kind.RESERVE, (needed - shared,))
