"""The weights of a model as the engine holds them. The memory table and the loader share this list."""

from collections.abc import Iterator
from dataclasses import dataclass

from xpu_llm.spec.formats import Precision, WeightFormat
from xpu_llm.spec.model import ModelSpec


@dataclass(frozen=True)
class Weight:
    """A matrix, or without `format` a float32 vector. Its `parts` are stacked, each with its row count."""

    name: str
    layer: int | None
    parts: dict[str, int]
    columns: int = 1
    format: WeightFormat | None = None

    @property
    def rows(self) -> int:
        return sum(self.parts.values())

    @property
    def buffer_name(self) -> str:
        return self.name if self.layer is None else layer_buffer_name(self.layer, self.name)


def layer_buffer_name(layer: int, name: str) -> str:
    return f"layers.{layer}.{name}"


def model_weights(model: ModelSpec, precision: Precision) -> Iterator[Weight]:
    hidden = model.hidden_size
    yield Weight("embedding", None, {"embedding": model.vocab_size}, hidden, precision.vocabulary)
    for index, (attention, dense) in enumerate(model.dense_attention_layers()):
        for name in ("mixer_norm", "feed_forward_norm"):
            yield Weight(name, index, {name: hidden})
        qkv = {"query": attention.query_width, "key": attention.kv_width, "value": attention.kv_width}
        for name, parts, columns, bias in (
            ("qkv", qkv, hidden, attention.qkv_bias),
            ("output", {"output": hidden}, attention.query_width, attention.output_bias),
            ("gate_up", {"gate": dense.width, "up": dense.width}, hidden, dense.bias),
            ("down", {"down": hidden}, dense.width, dense.bias),
        ):
            yield Weight(name, index, parts, columns, precision.layers)
            if bias:
                yield Weight(f"{name}_bias", index, {f"{part}_bias": rows for part, rows in parts.items()})
    yield Weight("final_norm", None, {"final_norm": hidden})
    if not model.tied_head:
        yield Weight("head", None, {"head": model.vocab_size}, hidden, precision.vocabulary)
