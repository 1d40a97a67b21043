"""Several models in one budget. The server holds their tokenizers and queues, and engines take turns."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from xpu_llm.memory import reserves
from xpu_llm.memory.budget import Budget
from xpu_llm.memory.buffer import Lifetime
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.planner import LONG_CONTEXT, USEFUL_CONTEXT, plan, smallest_plan, useful_plan
from xpu_llm.spec.devices import Gpu

HOST = "main memory"
# Of a server's reserves, those that all models share, and those that go with the engine.
_COMMON = {
    *("server process", "spare connections", "request bodies", "preparing a request"),
    *("image files", "decoding an image", "bodies of batches", "the page's planner"),
}
_OF_ENGINE = {"vocabulary for grammars", "grammars", "block bookkeeping", "open requests"}
_CONTEXT_KEPT = 0.8  # of a model's longest. The rest may go to small models that stay loaded beside it
# Of the room that a model is offered. A larger plan also holds more while the model is not loaded.
_SHARES_TRIED = (1, 0.95, 0.8, 0.5, 0.2)


@dataclass(frozen=True)
class Member:
    plan: Plan

    @cached_property
    def common(self) -> Counter[str]:
        return Counter(
            {buffer.name: buffer.bytes for buffer in self.plan.server_buffers if buffer.name in _COMMON}
        )

    @cached_property
    def unloaded_bytes(self) -> int:
        own = (buffer for buffer in self.plan.server_buffers if buffer.name not in _COMMON | _OF_ENGINE)
        held = sum(buffer.bytes for buffer in own if buffer.lifetime is not Lifetime.LOAD)
        return held + reserves.waiting_bytes(self.plan.limits)

    @cached_property
    def engine_bytes(self) -> Counter[str]:
        """By memory. Its tokenizer is loaded at the start, in the place of any engine."""
        plan, ranks = self.plan, self.plan.limits.parallel.ranks
        engine = plan.ranks_with([buffer for buffer in plan.server_buffers if buffer.name in _OF_ENGINE])
        loading = sum(buffer.bytes for buffer in plan.server_buffers if buffer.lifetime is Lifetime.LOAD)
        sizes = Counter({HOST: max(engine.peak_bytes, loading)})
        for rank, gpu in enumerate(_gpus(plan.config.budget, ranks)):
            sizes[_name(gpu)] = max(sizes[_name(gpu)], plan.of_rank(rank).peak_bytes)
        return sizes

    @cached_property
    def offers(self) -> dict[str, int]:
        """By memory, but for a host that is unknown."""
        budget = replace(self.plan.config.budget, taken_bytes=0, taken_gpu_bytes=0)
        host_bytes = budget.device_bytes if budget.is_one_memory else budget.host_bytes
        gpus = _gpus(budget, self.plan.limits.parallel.ranks)
        offers = {_name(gpu): replace(budget, gpu=gpu).device_bytes for gpu in gpus}
        return offers if host_bytes is None else {HOST: host_bytes} | offers


@dataclass(frozen=True)
class Together:
    members: Sequence[Member]

    @cached_property
    def offers(self) -> dict[str, int]:
        offers: dict[str, int] = {}
        for memory, size in (pair for member in self.members for pair in member.offers.items()):
            offers[memory] = min(size, offers.get(memory, size))
        return offers

    @cached_property
    def server_bytes(self) -> int:
        """With no model loaded."""
        common: Counter[str] = Counter()
        for member in self.members:
            common |= member.common
        return common.total() + sum(member.unloaded_bytes for member in self.members)

    def peak_bytes(self, loaded: Collection[int]) -> Counter[str]:
        return sum((self.members[index].engine_bytes for index in loaded), Counter({HOST: self.server_bytes}))

    def holds(self, loaded: Collection[int]) -> bool:
        return all(size >= 0 for size in self._spare_bytes(loaded).values())

    def holds_alone(self, index: int) -> bool:
        return self.members[index].plan.fits and self.holds([index])

    @cached_property
    def refused(self) -> list[int]:
        """A model that is too large even for a server of its own may leave no room for blameless ones."""
        indices = range(len(self.members))
        too_large = [index for index in indices if not self.members[index].plan.fits]
        return too_large or [index for index in indices if not self.holds_alone(index)]

    @property
    def most_host_bytes(self) -> int:
        """Whichever models are loaded."""
        everything = self.peak_bytes(range(len(self.members)))[HOST]
        return min(everything, self.offers.get(HOST, everything))

    @cached_property
    def groups(self) -> list[tuple[int, ...]]:
        """Each model with as many others as fit beside it, the smallest first. Other groups may fit too."""
        indices = range(len(self.members))
        groups, by_size = [], sorted(indices, key=self._share)
        for index in filter(self.holds_alone, indices):
            group = {index}
            for other in by_size:
                group |= {other} if self.holds({*group, other}) else set()
            groups.append(tuple(sorted(group)))
        return list(dict.fromkeys(groups))

    def alone(self, index: int) -> RunConfig:
        """Its run, in what the server's other models leave when none of them is loaded."""
        own = self.members[index].plan
        return _within(own, Counter(self._spare_bytes([index])))

    def with_plan(self, index: int, planned: Plan) -> "Together":
        return Together([*self.members[:index], Member(planned), *self.members[index + 1 :]])

    def grown(self, index: int, groups: Sequence[tuple[int, ...]]) -> "Together":
        """It shares what its groups have to spare with their later members, and every group still fits."""
        offered: dict[str, int] = {}
        for group in (group for group in groups if index in group):
            for memory, size in self._spare_bytes(group).items():
                takers = sum(other >= index and memory in self.members[other].engine_bytes for other in group)
                offered[memory] = min(size // max(1, takers), offered.get(memory, size))
        for share in _SHARES_TRIED:
            more = Counter({memory: int(share * size) for memory, size in offered.items()})
            other = self.with_plan(index, planned := plan(_within(self.members[index].plan, more)))
            if planned.fits and all(map(other.holds, groups)):
                return other
        return self

    def _spare_bytes(self, loaded: Collection[int]) -> dict[str, int]:
        peaks = self.peak_bytes(loaded)
        return {memory: size - peaks[memory] for memory, size in self.offers.items()}

    def _share(self, index: int) -> float:
        sizes = self.members[index].engine_bytes
        return max(sizes[memory] / max(1, size) for memory, size in self.offers.items())


def plan_together(configs: Sequence[RunConfig]) -> Together:
    """Open settings give each model a useful context, then let most stay loaded, and then take the rest.

    If a model does not fit alone, all have their smallest plans.
    """
    indices = range(len(configs))
    together = Together([Member(smallest_plan(config.plain)) for config in configs])
    if together.refused:
        return together
    for index in indices:
        others = map(partial(together.with_plan, index), _useful_plans(together.alone(index)))
        together = next((other for other in others if not other.refused), together)
    groups = together.groups
    for index in indices:
        together = together.grown(index, groups)
    return together


def _useful_plans(config: RunConfig) -> Iterator[Plan]:
    """The best first: near to what it would have alone, and then without a long context or optional parts."""
    alone = plan(config)
    context = min(LONG_CONTEXT, int(_CONTEXT_KEPT * alone.limits.max_model_len))
    yield useful_plan(alone.config, max(USEFUL_CONTEXT, context))
    yield from map(useful_plan, (alone.config, config.plain))


def _within(planned: Plan, more: Counter[str]) -> RunConfig:
    """Its run, with a budget that has so much more than the plan takes."""
    budget = replace(planned.config.budget, taken_bytes=0, taken_gpu_bytes=0)
    own = Member(planned).offers
    gpu_bytes = [
        own[_name(gpu)] - planned.of_rank(rank).peak_bytes - more[_name(gpu)]
        for rank, gpu in enumerate(_gpus(budget, planned.limits.parallel.ranks))
    ]
    host_bytes = own[HOST] - planned.host.peak_bytes - more[HOST] if HOST in own else 0
    budget = replace(budget, taken_bytes=max(0, host_bytes), taken_gpu_bytes=max([0, *gpu_bytes]))
    return replace(planned.config, budget=budget)


def _gpus(budget: Budget, ranks: int) -> list[Gpu]:
    """By rank, unless they are in main memory. Those from the catalogue have no number yet."""
    gpus = [gpu for rank in range(ranks) if (gpu := budget.of_rank(rank, ranks).gpu) and not gpu.integrated]
    return [gpu if gpu.runtime else replace(gpu, index=rank) for rank, gpu in enumerate(gpus)]


def _name(gpu: Gpu) -> str:
    return f"{gpu.name} (GPU {gpu.index})"
