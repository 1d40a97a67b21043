"""What a machine of a cluster offers a rank."""

from dataclasses import dataclass

from xpu_llm.spec.devices import Gpu


@dataclass(frozen=True)
class RankResources:
    machine: str  # its id in the cluster
    address: str
    available_bytes: int  # on the whole machine, as are the cores
    cores: int
    gpu: Gpu | None = None
    has_server: bool = False
