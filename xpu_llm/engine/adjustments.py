"""What a request's settings and its grammar do to the logits of its next tokens."""

from array import array
from collections.abc import Iterator, Sequence

from xpu_llm.engine.grammar import Grammar
from xpu_llm.engine.sampler import LogitsAdjustments
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.scheduler.request import Request


def adjustments_after(
    request: Request, settings: EngineRequest, drafts: Sequence[int], grammar: Grammar | None
) -> Iterator[LogitsAdjustments]:
    """After its known tokens, and after each of the draft tokens, to which the grammar has looked ahead."""
    history: Sequence[int] = request.tokens if settings.sampling.has_penalty else ()
    if history and drafts:
        history = array("i", history) + array("i", drafts)
    for count in range(len(drafts) + 1):
        mask = grammar.masks[count] if grammar else b""
        is_short = len(request.tokens) + count - request.prompt_length < settings.min_tokens
        # Without a mask, a grammar still waits for the token after which it binds.
        barred = settings.stop_tokens if not mask and (grammar or is_short) else frozenset[int]()
        yield LogitsAdjustments(
            history, request.prompt_length, settings.logit_bias, mask, barred, settings.repeat_last_n
        )
