"""What an MTP head has before its first layer and after its last.

It drafts the token after the next, from the model's final hidden state and the next token's embedding.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from xpu_llm.layers.cuts import ColumnCuts, RowCuts
from xpu_llm.layers.kind import Context, LayerKind, StepBuffer, TokenRows
from xpu_llm.layers.weight import Weight, constant_weight, vector_weight
from xpu_llm.quant.formats import WeightFormat

# Only a norm writes into columns. With this weight, and its square as the epsilon, it just copies.
_COPYING = 2.0**30
_INPUT_NORMS = ("mtp_embedding_norm", "mtp_hidden_norm")


@dataclass(frozen=True)
class _End(LayerKind):
    model_width: int

    ops = ("linear", "norm")

    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]:
        return self, {}, {}


@dataclass(frozen=True)
class MtpInput(_End):
    has_norms: bool = True

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        for name in _INPUT_NORMS:
            width = self.model_width
            yield vector_weight(name, width) if self.has_norms else constant_weight(name, width, _COPYING)
        yield Weight("mtp_input", {"mtp_input": hidden}, 2 * self.model_width, format)

    def buffers(self) -> dict[str, StepBuffer]:
        return {"projected": StepBuffer(2 * self.model_width)}

    def take(self, context: Context, rows: TokenRows, is_embedding: bool) -> None:
        half = context.buffers(self)[0].chunk(2, dim=1)[not is_embedding]
        epsilon = None if self.has_norms else _COPYING**2
        context.norm(_INPUT_NORMS[not is_embedding], rows, half, epsilon=epsilon)

    def forward(self, context: Context, post_norm: str | None) -> None:
        """Once it has taken both inputs. It replaces the hidden states."""
        context.linear("mtp_input", context.buffers(self)[0], context.hidden)


@dataclass(frozen=True)
class MtpOutput(_End):
    vocab_size: int = 0  # if it is narrower than the model, and so has a table of its own for the logits

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        yield vector_weight("mtp_norm", hidden)
        if self.vocab_size:
            yield Weight("mtp_output", {"mtp_output": self.model_width}, hidden, format)
            yield Weight("mtp_vocabulary", {"mtp_vocabulary": self.vocab_size}, hidden, format)

    def buffers(self) -> dict[str, StepBuffer]:
        return {}

    def forward(self, context: Context, post_norm: str | None) -> None:
        """The result stands in for the model's final hidden state, when the next token is drafted."""
        context.norm("mtp_norm", context.hidden, context.normed if self.vocab_size else context.hidden)
        if self.vocab_size:
            context.linear("mtp_output", context.normed, context.tensors["step.hidden"])
