"""The page's "What fits?". It plans from shapes that the server knows: no request names a file or host."""

import asyncio
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field
from starlette.types import Receive, Scope, Send

from xpu_llm.base.errors import UserError
from xpu_llm.checkpoint.popular_models import popular_models
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import Oversight
from xpu_llm.frontend.protocol.body import ModelRequest
from xpu_llm.launch.run_config import read_run_config
from xpu_llm.launch.settings.args import ServerArgs
from xpu_llm.memory import sizing
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.planner import plan
from xpu_llm.memory.suggestions import suggestions
from xpu_llm.reports import report
from xpu_llm.reports.details import details
from xpu_llm.reports.page import Charts, memory_bar
from xpu_llm.serving.models import Models
from xpu_llm.serving.renderer import Json
from xpu_llm.serving.reply import JsonReply, Reply, until_the_client_leaves
from xpu_llm.serving.reply_budget import Account
from xpu_llm.spec.devices import catalogue


class PlanRequest(ModelRequest):
    name: Annotated[str, Field(max_length=4096)]
    is_served: bool = False
    card: Annotated[str, Field(max_length=100)]
    cards: Annotated[int, Field(ge=1, le=8)] = 1
    format: Literal["best", "rot4", "sym_int4", "sym_int8", "stored"] = "best"
    context: Annotated[int, Field(ge=1, le=1 << 24)] | None = None
    users: Annotated[int, Field(ge=1, le=4096)] | None = None


def choices(models: Models) -> Json:
    return {
        "served": [model.served.names[0] for model in models],
        "popular": list(popular_models()),
        "cards": [
            {"id": key, "name": gpu.name, "memory_bytes": gpu.memory_bytes}
            for key, gpu in catalogue().items()
        ],
    }


class PlanReply(Reply):
    """It is worked out in short steps on the thread that prepares requests, so others pass between them."""

    def __init__(self, models: Models, request: PlanRequest, turn: asyncio.Lock) -> None:
        self._models, self._request, self._turn = models, request, turn
        self._value: Json = {}

    async def send(
        self, scope: Scope, receive: Receive, send: Send, account: Account, oversight: Oversight
    ) -> None:
        await until_the_client_leaves(self._work_out(oversight), receive)
        await JsonReply(self._value).send(scope, receive, send, account, oversight)

    async def _work_out(self, oversight: Oversight) -> None:
        steps = self._steps()
        async with self._turn:
            try:
                while not self._value:
                    await oversight.run_slowly(lambda: next(steps, None))
            except UserError as error:
                raise ApiError(str(error)) from None

    def _steps(self) -> Iterator[None]:
        source, config = self._run()
        best = None
        if self._request.format == "best" and config.model.takes_low_bit:
            best, config = sizing.in_best_format(config), self._run("rot4")[1]  # or else the smallest
        yield
        planned = best or plan(config)
        yield
        found = [] if planned.fits else suggestions(planned)
        charts = Charts(planned)
        yield from charts.work_out()
        self._value = {
            "fits": planned.fits,
            "verdict": report.verdict(planned, source),
            "details": "\n".join(details(planned, found, None)),
            "command": self._command(planned, source) if planned.fits else None,
            "context": planned.limits.max_model_len,
            **memory_bar(planned),
            "step_chart": charts.by_step_size(),
            "frontier_chart": charts.users_by_context(),
        }

    def _run(self, low_bit: str | None = None) -> tuple[str, RunConfig]:
        """With what --model is for it."""
        request = self._request
        if request.card not in catalogue():
            raise ApiError(f"The catalogue has no card {request.card!r}.", param="card")
        args = ServerArgs(
            device=request.card,
            tensor_parallel_size=request.cards,
            load_in_low_bit=low_bit or (None if request.format in ("best", "stored") else request.format),
            max_model_len=request.context,
            users=request.users,
        )
        if request.is_served:
            served = self._models.by_name[self._models.known_name(request.name)]
            own = served.plan.config
            shape = replace(own.model.without_mtp, vision=None)
            config = read_run_config(args, shape, has_files=False)
            return served.served.source, replace(config, pooling=own.pooling)
        if (known := popular_models().get(request.name)) is None:
            raise ApiError(f"The page cannot plan {request.name!r}. Use `xpu-llm plan`.", param="name")
        return request.name, read_run_config(args, known, has_files=False)

    def _command(self, planned: Plan, source: str) -> str:
        request = self._request
        given = {
            "--model": source,
            "--device": catalogue()[request.card].kind,
            "--load-in-low-bit": planned.config.precision.low_bit,
            "--max-model-len": request.context,
            "--tensor-parallel-size": request.cards > 1 and request.cards,
        }
        words = (str(word) for flag, value in given.items() if value for word in (flag, value))
        return shlex.join(["xpu-llm", "serve", *words, *report.chosen_flags(planned)])
