"""The way in for every route that needs the tokenizer or the engine."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from xpu_llm.serving.errors import ApiError
from xpu_llm.serving.generation import Generation, check_open, queue_full
from xpu_llm.serving.metrics import Metrics
from xpu_llm.serving.protocol import ChatRequest, CompletionRequest
from xpu_llm.serving.served_model import ServedModel

T = TypeVar("T")


class Gate:
    def __init__(self, model: ServedModel, metrics: Metrics) -> None:
        self.model = model
        self._metrics = metrics
        # Off the event loop, so that a long prompt stalls no stream; one thread, so that memory is bounded.
        self._thread = ThreadPoolExecutor(1, "tokenizer")
        self._being_prepared = 0

    async def prepared(self, model_name: str | None, work: Callable[[], T]) -> T:
        engine, names = self.model.engine, self.model.names
        check_open(engine)
        if model_name and model_name not in names:
            message = f"The model {model_name!r} does not exist. This server has {names[0]!r}."
            raise ApiError(message, status=404, param="model", code="model_not_found")
        if self._being_prepared >= engine.jobs.free_places:
            raise queue_full(engine)
        self._being_prepared += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        finally:
            self._being_prepared -= 1

    async def chat(self, request: ChatRequest, cut_to_fit: bool = False) -> Generation:
        """With `cut_to_fit`, a max_tokens beyond the context is no error."""
        return await self._started(request.model, partial(self.model.chat, request, cut_to_fit))

    async def completion(self, request: CompletionRequest) -> Generation:
        return await self._started(request.model, partial(self.model.completion, request))

    async def _started(self, model_name: str | None, prepare: Callable[[], Generation]) -> Generation:
        arrived = time.monotonic()
        generation = await self.prepared(model_name, prepare)
        generation.start(partial(self._metrics.meter, arrived))
        return generation
