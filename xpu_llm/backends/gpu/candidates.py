"""Which implementations may compute which call."""

import logging
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int64
from dataclasses import dataclass

from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.gpu.library_ops import FusedAttention, Ipex, OneDnnInt4
from xpu_llm.backends.gpu.plane_ops import PlaneOps
from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.backends.ops import Ops
from xpu_llm.backends.selfcheck.candidate import Candidate
from xpu_llm.backends.selfcheck.trials import PROMPTS, Size
from xpu_llm.backends.torch_ops import HostView
from xpu_llm.backends.triton.tiles import Tiles
from xpu_llm.platforms.torch_build import ipex_is_usable

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TorchCandidate(Candidate):
    ops: Ops
    # Whether it reads nothing on the host, and may compute padded rows, so that a graph can hold it.
    capturable: bool
    run_together: Callable[[Sequence[Call]], None] | None = None  # a graph's faster way through some calls


def last_resort(view: HostView) -> TorchCandidate:
    return TorchCandidate("plain torch", lambda call, size: True, PlaneOps(view), capturable=False)


def candidates(
    kind: str, tiles: Tiles, view: HostView, zero_points: Tensor | None, progress: c_int64
) -> Iterator[TorchCandidate]:
    def suits_triton(call: Call, size: Size) -> bool:
        is_slow = not tiles.matrix_unit and size is PROMPTS and call.op in ("linear", "attention")
        return GPU.supports(call.op, call.operands.get("spec")) and not is_slow

    def suits_matmul(call: Call, size: Size) -> bool:
        """Expanding weights can pay only where it is the way to the matrix unit, or for a prompt."""
        may_expand = size is PROMPTS or (not tiles.matrix_unit and size.least > tiles.few.tokens)
        return call.op == "linear" and (may_expand or call.operands["weight"].format.group_size is None)

    def suits_onednn(call: Call, size: Size) -> bool:
        return call.op == "linear" and OneDnnInt4.takes(call.operands["x"], call.operands["weight"])

    def is_prompt_attention(call: Call, size: Size) -> bool:
        spec = call.operands.get("spec")
        return (
            call.op == "attention"
            and size is PROMPTS
            and not (spec is None or spec.score_cap or spec.has_sinks)
        )

    decoding = None
    try:
        from xpu_llm.backends.gpu.compiled_ops import CompiledOps
    except ImportError as error:
        _log.warning("Warning: Triton cannot be imported (%s), so the server will be slow.", error)
    else:
        compiled = CompiledOps(view, tiles, progress)
        decoding = compiled.attend_decoding
        yield TorchCandidate(
            "Triton", suits_triton, compiled, capturable=True, run_together=compiled.run_together
        )
    yield TorchCandidate("matmul", suits_matmul, PlaneOps(view), capturable=True)
    if kind == "xpu":
        yield TorchCandidate(
            "fused attention", is_prompt_attention, FusedAttention(view, decoding), capturable=False
        )
        if zero_points is not None:
            yield TorchCandidate("oneDNN int4", suits_onednn, OneDnnInt4(view, zero_points), capturable=True)
        if ipex_is_usable():
            fused = ("norm", "gated_activation")
            yield TorchCandidate("IPEX", lambda call, size: call.op in fused, Ipex(view), capturable=False)
