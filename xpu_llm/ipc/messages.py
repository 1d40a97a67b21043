"""What the server and the engine process say to each other, and how it is framed."""

import struct
import sys
from array import array
from collections.abc import Sequence
from operator import add
from typing import Literal

import msgspec
from msgspec.structs import astuple

from xpu_llm.base.run import Limits
from xpu_llm.base.sampling import Sampling
from xpu_llm.checkpoint.save_folder import SaveOrder
from xpu_llm.checkpoint.stamps import Stamp
from xpu_llm.quant.formats import Precision
from xpu_llm.scheduler.request import FinishReason
from xpu_llm.spec.adapters import AdapterSpec
from xpu_llm.spec.devices import GpuUse
from xpu_llm.spec.findings import Finding
from xpu_llm.spec.speculation import Speculation
from xpu_llm.spec.vision import VisionSpec

FRAME_HEADER = struct.Struct("<I")  # the length of the message that follows


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Mishap(msgspec.Struct, array_like=True, frozen=True):
    """A rank crashed or hung in something that its next start can do without."""

    risk: bytes  # as its `Activity` showed it
    is_hang: bool


class MtpConfig(msgspec.Struct, array_like=True, frozen=True):
    """Where the MTP head is, as a `WorkerConfig` says that of the model."""

    config_path: str
    weight_paths: list[str] | None
    overrides: str = "{}"
    packed: tuple[str, ...] = ()  # its modules that are quantized
    is_optional: bool = False  # then the model runs without one that proves faulty


class VisionConfig(msgspec.Struct, array_like=True, frozen=True):
    spec: VisionSpec
    config_path: str
    weight_paths: list[str] | None
    is_optional: bool = False  # then one that proves faulty does not stop the start


class WorkerConfig(Message):
    """The first message. From it the engine derives the same buffer table as the planner did."""

    config_path: str
    weight_paths: list[str] | None  # None: random weights
    backend: str
    precision: Precision
    limits: Limits
    reuse_prefixes: bool = True
    overlap: bool = False
    gpu_use: GpuUse | None = None
    environment: dict[str, str] = msgspec.field(default_factory=dict)  # added for the process
    overrides: str = "{}"  # of the config, as JSON
    stamps: dict[str, Stamp] = {}  # of its files when the run began
    sample_tokens: list[int] = []  # for a rotated format's statistics; without any, random ones serve
    save: SaveOrder | None = None  # once the weights are loaded
    rank: int = 0
    address: str = "127.0.0.1"  # on which it listens for the other ranks
    collectives: str = "auto"  # the library between GPUs; gloo goes through the host
    mishap: Mishap | None = None  # of this rank's last process, to be recorded on its machine
    speculation: Speculation | None = None
    draft: "WorkerConfig | None" = None  # of the model that drafts
    mtp: MtpConfig | None = None
    vision: VisionConfig | None = None
    pools: bool = False
    adapters: tuple[tuple[AdapterSpec, str], ...] = ()  # each with its file
    second_tier_file: int | None = None  # a descriptor, if the second tier outlives this process
    weights_cache_bytes: int = sys.maxsize  # on disk, for all models together
    caches_all_formats: bool = False  # or only the rotated ones


class Vocabulary(Message):
    """For grammars. An engine gets it when it is ready, before any request."""

    tokens: bytes  # each one's bytes in a MessagePack list, which takes a fifth of a Python list's memory
    special_tokens: list[int]  # they are no text, and only `<[id]>` matches them


class ImageTile(msgspec.Struct, array_like=True, frozen=True):
    """One pass through the vision tower. Its rows go, in order, to the image tokens from `start` to `end`."""

    start: int
    end: int  # after the last of them
    width: int
    height: int
    pixels: bytes  # RGB, row by row
    digest: bytes  # of those three


class EngineRequest(msgspec.Struct, array_like=True):
    """One reply to generate. The sender has checked that it fits the context and the vocabulary."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    top_logprobs: int | None = None  # top log-probabilities per token; None: no scores at all
    scores_prompt: bool = False
    logit_bias: dict[int, float] = {}  # at most MAX_BIASES entries
    min_tokens: int = 0  # no stop token is sampled before the reply has so many
    repeat_last_n: int | None = None  # the penalties see only so many of the latest tokens
    grammar: str | None = None  # in Lark; the reply stops when it is complete
    grammar_after: int | None = None  # the grammar binds only after this token; until then nothing stops it
    cache_salt: bytes = b""  # requests share a prefix only if theirs are equal
    parent: int | None = None  # the same for the choices of one request, which then make way for others
    images: tuple[ImageTile, ...] = ()  # in the prompt's order
    adapter: int | None = None  # its place among the run's
    # With `max_tokens` 0, the output has the prompt's final hidden states, pooled in this way.
    pooling: Literal["first", "mean", "last"] | None = None
    second_text: int | None = None  # for an encoder: the position from which tokens have type 1


class Submit(Message):
    request_id: int
    request: EngineRequest
    # What an earlier engine process has delivered already.
    reply: Sequence[int] = ()
    scored: int = 0


class Abort(Message):
    request_id: int


class Ping(Message):
    """Makes an idle engine show progress."""


class Listening(Message):
    """From rank 0, by way of the server, to the others."""

    address: str
    port: int


class Loading(Message):
    share: float


class Ready(Message):
    description: str


class Examined(Message):
    description: str
    findings: list[Finding]


class Failed(Message):
    reason: str
    exit_status: int
    from_outside: bool = False  # someone killed or stopped the process
    is_consequence: bool = False  # it lost its link to another rank


class Token(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    id: int
    logprob: float | None = None
    top_logprobs: Sequence[tuple[int, float]] = ()
    pooled: bytes = b""  # in its place, from a model that does not generate


class EngineOutput(msgspec.Struct, array_like=True, gc=False):
    """A step's result for one request, with at most one new token. The last has a reason or an error."""

    request_id: int
    scored: Sequence[Token] = ()  # the next prompt tokens, from the second one on
    generated: Sequence[Token] = ()
    reused_tokens: int = 0  # this and `queued_seconds` come with the first output
    finish_reason: FinishReason | None = None
    error: str | None = None
    queued_seconds: float = 0.0  # from its submission to its first step
    pooled: bytes = b""  # float32, with the last output


class Counts(msgspec.Struct, array_like=True, frozen=True):
    """What only goes up."""

    preemptions: int = 0
    drafts: int = 0  # rows with drafted tokens
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(add, astuple(self), astuple(other)))


class Stats(msgspec.Struct, array_like=True, frozen=True):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # the share of the fullest cache that running requests hold
    counts: Counts = Counts()
    gpu_peak_bytes: int | None = None  # of the allocator on the first rank's GPU


class Step(Message):
    outputs: list[EngineOutput]
    stats: Stats = Stats()


ToEngine = WorkerConfig | Vocabulary | Submit | Abort | Ping | Listening
FromEngine = Loading | Ready | Failed | Step | Listening


def _to_plain(value: "array[int] | range") -> list[int]:
    return [value.start, value.stop] if isinstance(value, range) else value.tolist()


def from_plain(kind: type, value: list[int]) -> range:
    assert kind is range
    return range(*value)


def frame(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message, enc_hook=_to_plain)
    return FRAME_HEADER.pack(len(body)) + body
