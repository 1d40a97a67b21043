"""The table's buffers for one step. They follow the token budget and the sampled rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from xpu_llm.memory.buffer import Buffer, Flow, Kind, Place
from xpu_llm.spec.backends import BackendTraits
from xpu_llm.spec.formats import Precision
from xpu_llm.spec.model import Attention, Experts, ModelSpec
from xpu_llm.spec.run import MAX_ALTERNATIVES, Limits
from xpu_llm.spec.shards import Shard


@dataclass(frozen=True)
class _Block:
    """A mixer or a network: per token, `rows` times a projection up and then one down."""

    projected: int
    mixed: int
    rows: int = 1


def _blocks(shard: Shard) -> Iterator[_Block]:
    for layer in shard.layers:
        mixer, network = layer.mixer, layer.feed_forward
        if isinstance(mixer, Attention):
            yield _Block(mixer.qkv_width, mixer.query_width)
        else:
            yield _Block(
                mixer.convolution_channels + mixer.value_width + 2 * mixer.value_heads, mixer.value_width
            )
        if isinstance(network, Experts):
            yield _Block(2 * network.width, network.width, network.most_routed)
            yield _Block(2 * network.shared_width, network.shared_width)
        else:
            yield _Block(2 * network.width, network.width)


def _named(
    prefix: str, dtype: str, flow: Flow | None = None, /, **shapes: tuple[int, ...]
) -> Iterator[Buffer]:
    return (
        Buffer(f"{prefix}.{name}", Kind.ACTIVATIONS, shape, dtype, flow=flow)
        for name, shape in shapes.items()
    )


def step_buffers(model: ModelSpec, shard: Shard, limits: Limits, dtype: str) -> Iterator[Buffer]:
    tokens, sequences, hidden = limits.max_num_batched_tokens, limits.sequences_per_step, model.hidden_size
    yield from _named(
        "batch",
        "int32",
        Flow.IN,
        token_count=(1,),
        token_ids=(tokens,),
        positions=(tokens,),
        slots=(tokens,),
        sequence_count=(1,),
        query_starts=(sequences + 1,),
        block_tables=(sequences, limits.blocks_per_request),
    )
    blocks = list(_blocks(shard))
    yield from _named(
        "step",
        dtype,
        hidden=(tokens, hidden),
        normed=(tokens, hidden),
        # Mixers and networks take turns with these two.
        projected=(tokens, max(block.rows * block.projected for block in blocks)),
        mixed=(tokens, max(block.rows * block.mixed for block in blocks)),
    )
    if limits.split.ranks > 1:  # a rank's partial sums, or what the stage before has sent
        yield from _named("step", dtype, exchanged=(tokens, hidden))
    if experts := [layer.feed_forward for layer in shard.layers if isinstance(layer.feed_forward, Experts)]:
        routed = max(network.most_routed for network in experts)
        yield from _named("experts", dtype, rows=(tokens * routed, hidden))
        yield from _named("experts", "float32", scores=(tokens, max(network.count for network in experts)))
        yield from _named("experts", "int32", routes=(tokens, 3 * max(network.active for network in experts)))
    for index, rope in enumerate(model.ropes):
        yield Buffer(f"rope.{index}", Kind.ACTIVATIONS, (limits.max_model_len, rope.width), "float32")


def head_buffers(model: ModelSpec, shard: Shard, limits: Limits, dtype: str) -> Iterator[Buffer]:
    rows = limits.logit_rows
    each, top = (rows,), (rows, MAX_ALTERNATIVES)
    yield from _named("head", dtype, hidden=(rows, model.hidden_size))
    yield from _named("head", "float32", logits=(rows, model.vocab_size))
    if limits.split.tensor > 1:
        yield from _named("head", "float32", own_logits=(rows, shard.vocab_rows))
    yield from _named("head", "int32", Flow.IN, count=(1,), rows=each)
    yield from _named("head", "int32", Flow.OUT, tokens=each)
    yield from _named(
        "sampling",
        "float32",
        Flow.IN,
        temperature=each,
        top_p=each,
        min_p=each,
        uniform=each,
        repetition_penalty=each,
        presence_penalty=each,
        frequency_penalty=each,
    )
    yield from _named(
        "sampling",
        "int32",
        Flow.IN,
        top_k=each,
        history=(rows, limits.max_model_len),
        history_length=each,
        prompt_length=each,
        given_token=each,
    )
    yield from _named("scores", "int32", Flow.IN, alternatives=each)
    yield from _named("scores", "int32", Flow.OUT, top_tokens=top)
    yield from _named("scores", "float32", Flow.OUT, chosen=each, top_values=top)


def copy_buffers(limits: Limits) -> Iterator[Buffer]:
    """Which blocks are swapped out or in."""
    blocks = (limits.blocks_per_request,)
    lists = _named("copies", "int32", count=(1,), source_blocks=blocks, target_blocks=blocks)
    return (replace(buffer, place=Place.HOST) for buffer in lists)


def op_buffers(
    model: ModelSpec, precision: Precision, shard: Shard, limits: Limits, traits: BackendTraits
) -> Iterator[Buffer]:
    """The scratch that ops are handed, and a bound on what they allocate themselves."""
    tokens, hidden, blocks = limits.max_num_batched_tokens, model.hidden_size, list(_blocks(shard))
    attentions = [layer.mixer for layer in shard.layers if isinstance(layer.mixer, Attention)]
    sizes = [traits.attention_scratch_bytes(attention, limits) for attention in attentions]
    sizes += (
        traits.linear_scratch_bytes(precision.layers, tokens * b.rows, max(hidden, b.mixed)) for b in blocks
    )
    if shard.last:
        sizes.append(traits.sample_scratch_bytes(model.vocab_size, limits))
        sizes.append(
            traits.linear_scratch_bytes(precision.head or precision.vocabulary, limits.logit_rows, hidden)
        )
    yield Buffer("scratch", Kind.ACTIVATIONS, (max(sizes),))
    shapes = (shape for block in blocks for shape in ((block.projected, hidden), (hidden, block.mixed)))
    needs = [traits.zero_point_bytes(precision.layers, *shape) for shape in shapes]
    if shard.last and precision.head is not None:
        needs.append(traits.zero_point_bytes(precision.head, shard.vocab_rows, hidden))
    if zero_points := max(needs):
        yield Buffer("zero_points", Kind.ACTIVATIONS, (zero_points,), "int8")
    widest = max(hidden, *(block.rows * block.projected for block in blocks))
    head_dim = max((attention.head_dim for attention in attentions), default=0)
    yield Buffer("op temporaries", Kind.RESERVE, (traits.temporary_bytes(widest, head_dim, limits),))
