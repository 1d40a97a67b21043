"""What the planner reads of the faulty backend. The server process imports it, so it has no torch."""

from xpu_llm.backends.cpu.traits import CpuTraits


class FaultyTraits(CpuTraits):
    implementation = "tests.support.faulty_backend:FaultyBackend"


TRAITS = FaultyTraits()
