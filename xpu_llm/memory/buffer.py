"""One entry of the buffer table."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from xpu_llm.base.sizes import DTYPE_BYTES
from xpu_llm.layers.weight import layer_buffer_name


class Kind(StrEnum):
    WEIGHTS = "weights"
    KV_CACHE = "KV cache"
    STATE = "recurrent state"
    ACTIVATIONS = "activations"
    SWAP = "swap space"
    SECOND_TIER = "second tier"  # of the prefix cache; the server holds it, so that it outlives an engine
    RESERVE = "reserve"  # counted, but allocated by someone else


class Lifetime(StrEnum):
    RUN = "run"  # from before loading to the end
    LOAD = "load"
    SERVE = "serve"  # only once loading is over


class Place(StrEnum):
    DEVICE = "device"
    HOST = "host"


class Flow(StrEnum):
    """Of a buffer that the host writes before each step, or reads after it. With a GPU it exists twice."""

    IN = "in"
    OUT = "out"


@dataclass(frozen=True)
class Buffer:
    name: str
    kind: Kind
    shape: tuple[int, ...]
    dtype: str = "uint8"
    lifetime: Lifetime = Lifetime.RUN
    place: Place = Place.DEVICE
    layers: tuple[int, ...] = ()  # if any, each of them has a buffer like this; it keeps the table short
    flow: Flow | None = None

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]

    @property
    def is_engines(self) -> bool:
        """To allocate."""
        return self.kind not in (Kind.SECOND_TIER, Kind.RESERVE)

    def each(self) -> Iterator["Buffer"]:
        """The single buffers that this entry stands for."""
        if not self.layers:
            yield self
        for layer in self.layers:
            yield replace(self, name=layer_buffer_name(layer, self.name), layers=())
