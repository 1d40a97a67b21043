"""How a model that does not generate turns its final hidden states into a vector or a score."""

from dataclasses import dataclass
from typing import Literal

Mode = Literal["first", "mean", "last"]
Activation = Literal["identity", "tanh", "sigmoid", "relu", "gelu"]


@dataclass(frozen=True)
class Dense:
    module: str  # its tensors are this with .weight and, if there is one, .bias
    inputs: int
    outputs: int
    activation: Activation = "identity"
    file: str | None = None  # None: it is among the model's weights


@dataclass(frozen=True)
class LogitScore:
    """One token's logit, less another's. Each is an id or the token's text."""

    yes: int | str
    no: int | str | None
    is_tied: bool  # so the embedding has the rows, if the checkpoint has no head


@dataclass(frozen=True)
class Normalize:
    pass


Step = Dense | LogitScore | Normalize


@dataclass(frozen=True)
class PoolingSpec:
    mode: Mode
    steps: tuple[Step, ...] = ()  # what follows the pooling, in order
    score_activation: Activation | None = None  # only a cross-encoder has one
    is_encoder: bool = True  # it takes a pair as two texts, while a decoder needs a prompt around them
    max_tokens: int | None = None  # the model's own limit
    lowers_case: bool = False
    prompt: str = ""  # before every text, or as the instruction in a template
    uses_template: bool | None = None  # its chat template, around every input; None: its files do not say
    template_variables: str = "{}"  # as JSON
    dimensions: tuple[int, ...] = ()  # the only widths to which its vectors may be cut; none: any

    @property
    def is_cross_encoder(self) -> bool:
        """It scores pairs of texts, and has no embeddings."""
        return self.score_activation is not None

    def width(self, hidden_size: int) -> int:
        """Of its result."""
        if self.is_cross_encoder:
            return 1
        return next((step.outputs for step in reversed(self.steps) if isinstance(step, Dense)), hidden_size)
