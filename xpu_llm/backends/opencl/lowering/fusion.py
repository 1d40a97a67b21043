"""Computes neighbouring calls in fewer launches. Every buffer ends up as it would without that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.opencl.lowering import attention, products, rows
from xpu_llm.backends.opencl.lowering.launch import Launch
from xpu_llm.backends.opencl.lowering.prepared import Prepared, share_input
from xpu_llm.backends.opencl.lowering.step import Step
from xpu_llm.backends.opencl.tensor import same_view
from xpu_llm.backends.opencl.traits import SCRATCH_ALIGNMENT_BYTES

_Group = Sequence[Call]  # a call, with those that its kernels absorb
_LONGEST_GROUP = 5


class Chain(Call):
    """Groups of which each leaves the input of the next one's product prepared."""

    def __init__(self, groups: Sequence[_Group]) -> None:
        super().__init__("fused", {"groups": groups})

    @property
    def calls(self) -> list[Call]:
        return [call for group in self.operands["groups"] for call in group]

    @cached_property
    def count(self) -> Tensor:
        return self.calls[0].count

    @cached_property
    def capacity(self) -> int:
        return self.calls[0].capacity

    @cached_property
    def label(self) -> str:
        return "fused " + " + ".join(call.label for call in self.calls)


def chained(calls: Sequence[Call]) -> Iterator[Call]:
    """The calls, with a `Chain` in place of each run that can be fused. None may be the host's."""
    chains: list[list[_Group]] = []
    first = 0
    while first < len(calls):
        group = _group(calls[first : first + _LONGEST_GROUP])
        if not (chains and _feeds(chains[-1][-1], group[0])):
            chains.append([])
        chains[-1].append(group)
        first += len(group)
    for groups in chains:
        yield Chain(groups) if sum(map(len, groups)) > 1 else groups[0][0]


def lower_chain(chain: Chain, step_of: Callable[[Call], Step]) -> Iterator[Launch]:
    groups: Sequence[_Group] = chain.operands["groups"]
    x: Prepared | None = None
    for group, fed in zip(groups, [*(group[0] for group in groups[1:]), None], strict=True):
        following = products.input_of(fed, step_of(fed)) if fed else None
        first, *absorbed = group
        if first.op == "linear":
            step = step_of(first)
            if absorbed:  # its input lies at the front
                following = _behind(following, products.input_of(first, step).size_bytes)
                x = None if x is None or x.start.offset_bytes else x
                yield from products.linear(first, step, x, absorbed[0], following)
            else:
                yield from products.linear(first, step, x)
                following = x or products.input_of(first, step)
        elif attend := next((call for call in group if call.op == "attention"), None):
            at, parts = group.index(attend), attention.parts_of(attend, step_of(attend))
            following = _behind(following, parts.taken_bytes if parts else 0)
            gate = group[-1] if group[-1] is not attend else None
            yield from attention.rope_store(group[at - 1], step_of(group[at - 1]), group[: at - 1], parts)
            yield from attention.attention(attend, step_of(attend), True, gate, following)
        else:
            yield from rows.norm(first, step_of(first), next(iter(absorbed), None), following)
        x = following


def _behind(prepared: Prepared | None, taken_bytes: int) -> Prepared | None:
    """Past what the kernel that writes it has in the scratch, if there is room."""
    offset_bytes = taken_bytes + -taken_bytes % SCRATCH_ALIGNMENT_BYTES
    if prepared is None or offset_bytes + prepared.size_bytes > prepared.start.tensor.nbytes:
        return None
    return replace(prepared, start=prepared.start._replace(offset_bytes=offset_bytes))


def _group(calls: Sequence[Call]) -> _Group:
    """The first call, with as many of the next as its kernels can absorb."""
    ops = [call.op if call.count is calls[0].count else None for call in calls]
    at = 2 if ops[:3] == ["norm", "norm", "rope_store"] and _norm_heads(calls[:2], calls[2]) else 0
    if ops[at : at + 2] == ["rope_store", "attention"]:
        is_gated = ops[at + 2 : at + 3] == ["gated_activation"] and _gates(calls[at + 2], calls[at + 1])
        return calls[: at + 2 + is_gated]
    if ops[:2] == ["norm", "norm"] and _norms_again(*calls[:2]):
        return calls[:2]
    if ops[:2] == ["linear", "gated_activation"] and _takes_halves(calls[1], calls[0]):
        return calls[:2]
    return calls[:1]


def _norm_heads(norms: Sequence[Call], store: Call) -> bool:
    spec, qkv = store.operands["spec"], store.operands["qkv"]
    heads = qkv[:, : spec.query_width], qkv[:, spec.query_width :][:, : spec.kv_width]
    return norms[0].operands["epsilon"] == norms[1].operands["epsilon"] and all(
        same_view(norm.operands["x"], own)
        and same_view(norm.operands["out"], own)
        and len(norm.operands["weight"]) == spec.head_dim
        and not norm.operands["accumulate"]
        for norm, own in zip(norms, heads, strict=True)
    )


def _gates(activation: Call, attend: Call) -> bool:
    qkv, out = attend.operands["qkv"], attend.operands["out"]
    return (
        activation.operands["activation"] == "sigmoid"
        and same_view(activation.operands["gate"], qkv[:, -out.shape[1] :])
        and all(same_view(activation.operands[name], out) for name in ("up", "out"))
    )


def _norms_whole_rows(call: Call) -> bool:
    return call.op == "norm" and len(call.operands["weight"]) == call.operands["x"].shape[1]


def _norms_again(first: Call, second: Call) -> bool:
    return (
        all(map(_norms_whole_rows, (first, second)))
        and same_view(first.operands["out"], second.operands["x"])
        and first.operands["epsilon"] == second.operands["epsilon"]
        and not second.operands["accumulate"]
    )


def _takes_halves(activation: Call, linear: Call) -> bool:
    halves = linear.operands["out"].tensor_split(2, dim=1)
    return not linear.operands["accumulate"] and all(
        same_view(activation.operands[name], half) for name, half in zip(("gate", "up"), halves, strict=True)
    )


def _feeds(group: _Group, call: Call) -> bool:
    last = group[-1]
    if call.op != "linear" or call.count is not last.count:
        return False
    if last.op == "linear":  # two products may share their input
        is_alike = share_input(last.operands["weight"], call.operands["weight"])
        return is_alike and same_view(last.operands["x"], call.operands["x"])
    if attend := next((other for other in group if other.op == "attention"), None):
        can_prepare = attention.can_prepare(attend, call.operands["weight"].format)
    else:
        can_prepare = group[0].op == "linear" or _norms_whole_rows(last)
    return can_prepare and same_view(last.operands["out"], call.operands["x"])
