"""What Ollama's requests do beside their reply: they set their model's idle time, and may load it."""

import asyncio
from dataclasses import replace

from starlette.types import Receive, Scope, Send

from xpu_llm.frontend.generation import Oversight, check_open
from xpu_llm.serving.models import Model
from xpu_llm.serving.ollama.stopwatch import CHECK_SECONDS, Stopwatch, TimingMeter
from xpu_llm.serving.renderer import Json
from xpu_llm.serving.reply import JsonReply, Reply, until_the_client_leaves
from xpu_llm.serving.reply_budget import Account
from xpu_llm.supervisor.switcher import SwitchedModel


class TimedReply(Reply):
    def __init__(self, reply: Reply, model: Model, keep_alive: float | None, stopwatch: Stopwatch) -> None:
        self._reply, self._model, self._keep_alive, self._stopwatch = reply, model, keep_alive, stopwatch
        self.held_bytes, self.known_bytes = reply.held_bytes, reply.known_bytes
        self.with_images = reply.with_images

    async def send(
        self, scope: Scope, receive: Receive, send: Send, account: Account, oversight: Oversight
    ) -> None:
        if self._model.switched:
            self._model.switched.keep_alive(self._keep_alive)
        self._stopwatch.start(self.arrived)
        timing = replace(oversight, meter=lambda: TimingMeter(oversight.meter(), self._stopwatch))
        following = asyncio.create_task(self._stopwatch.follow_loading(self._model))
        try:
            await self._reply.send(scope, receive, send, account, timing)
        finally:
            following.cancel()


class EmptyReply(JsonReply):
    """It is sent once its model is loaded or, if `keep_alive` is 0, unloaded."""

    def __init__(self, value: Json, model: Model, keep_alive: float | None) -> None:
        super().__init__(value)
        self._switched, self._keep_alive = model.switched, keep_alive

    async def send(
        self, scope: Scope, receive: Receive, send: Send, account: Account, oversight: Oversight
    ) -> None:
        if model := self._switched:
            work = _unload(model) if self._keep_alive == 0 else _load(model, self._keep_alive)
            await until_the_client_leaves(work, receive)
        await super().send(scope, receive, send, account, oversight)


async def _load(model: SwitchedModel, keep_alive: float | None) -> None:
    model.keep_alive(keep_alive)
    await model.load()
    check_open(model.engine)


async def _unload(model: SwitchedModel) -> None:
    """One that has requests leaves after them, and that is not waited for."""
    if model.task or model.is_wanted:
        model.keep_alive(0)
    while model.task and model.seconds_left <= 0 and not (model.is_wanted or model.engine.refusal):
        await asyncio.sleep(CHECK_SECONDS)
