"""A plug-in for engine_cost.py. The server process imports this, so it has no torch."""

from xpu_llm.backends.cpu.traits import CpuTraits


class IdleTraits(CpuTraits):
    implementation = "idle_backend:IdleBackend"


TRAITS = IdleTraits()
