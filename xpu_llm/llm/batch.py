"""Runs any number of prompts through an engine whose queue is bounded."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xpu_llm.base.errors import UserError
from xpu_llm.frontend.choice import Choice, Delta
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import Generation
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.frontend.structured_output.grammars import check_replies
from xpu_llm.frontend.tokenizer import Prompt, Tokenizer
from xpu_llm.ipc.messages import Token
from xpu_llm.llm.outputs import CompletionOutput, Logprob, RequestOutput
from xpu_llm.llm.sampling_params import SamplingParams

_RETRY_SECONDS = 0.05  # when another thread's prompts fill the queue


@dataclass(frozen=True)
class Order:
    request_id: str
    prompt: Prompt
    params: SamplingParams
    generation: Generation


async def run_orders(
    model: ServedModel, orders: Sequence[Order], on_done: Callable[[RequestOutput], None]
) -> list[RequestOutput]:
    tasks: list[asyncio.Task[RequestOutput]] = []
    unfinished: set[asyncio.Task[RequestOutput]] = set()

    async def collect(timeout: float | None) -> None:
        done, _ = await asyncio.wait(unfinished, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        unfinished.difference_update(done)
        for task in done:
            on_done(task.result())

    try:
        for order in orders:
            while not model.engine.requests.has_room_for(
                [choice.request for choice in order.generation.choices]
            ):
                await (collect(_RETRY_SECONDS) if unfinished else asyncio.sleep(_RETRY_SECONDS))
            order.generation.start()
            tasks.append(asyncio.create_task(_finish(order, model.tokenizer)))
            unfinished.add(tasks[-1])
        while unfinished:
            await collect(None)
        return [task.result() for task in tasks]
    except ApiError as error:
        raise UserError(str(error)) from None
    finally:
        for order in orders:
            order.generation.close()
        for task in tasks:
            if not task.cancel():
                task.exception()  # or asyncio would print it


async def _finish(order: Order, tokenizer: Tokenizer) -> RequestOutput:
    choices, params = order.generation.choices, order.params
    replies = [Delta(choice.index) for choice in choices]
    for reply, deltas in zip(replies, await order.generation.whole(), strict=True):
        for delta in deltas:
            reply.extend(delta)
        # A grammar cannot enforce every schema.
        if reply.finish_reason and (pairs := choices[reply.index].answer.unchecked(reply.finish_reason)):
            await asyncio.to_thread(check_replies, pairs)
    scores: list[dict[int, Logprob] | None] | None = None
    if (count := params.prompt_logprobs) is not None:
        scores = [None, *(_scores(token, count, tokenizer) for token in choices[0].scored_prompt)]
    outputs = [_output(*pair, params, tokenizer) for pair in zip(choices, replies, strict=True)]
    return RequestOutput(order.request_id, order.prompt.text, list(order.prompt.token_ids), scores, outputs)


def _output(choice: Choice, reply: Delta, params: SamplingParams, tokenizer: Tokenizer) -> CompletionOutput:
    total, scores = None, None
    if params.logprobs is not None:
        total = sum(token.logprob or 0.0 for token, _ in reply.tokens)
        scores = [_scores(token, params.logprobs, tokenizer) for token, _ in reply.tokens]
    stop_token = next(
        (token for token in reply.generated_ids[-1:] if token in (params.stop_token_ids or ())), None
    )
    return CompletionOutput(
        choice.index,
        reply.text,
        reply.generated_ids,
        total,
        scores,
        reply.finish_reason,
        choice.stop_string or stop_token,
    )


def _scores(token: Token, count: int, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """The token itself first."""
    assert token.logprob is not None
    ranks = {id: rank for rank, (id, _) in enumerate(token.top_logprobs, 1)}
    values = {token.id: token.logprob} | dict(token.top_logprobs[:count])
    return {id: Logprob(value, ranks.get(id), tokenizer.token_text(id)) for id, value in values.items()}
