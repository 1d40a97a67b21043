"""xpu-llm serve: plan, then download, then load, then answer."""

import asyncio
import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from xpu_llm.cli import settings
from xpu_llm.cli.log import logging_to_stderr
from xpu_llm.cli.parser import Parser, args_of
from xpu_llm.cli.startup_display import StartupDisplay
from xpu_llm.frontend.lean_loading import return_freed_memory
from xpu_llm.ipc.messages import Failed
from xpu_llm.launch.frontend import served_model
from xpu_llm.launch.pooling import pooling_model
from xpu_llm.launch.settings.args import PlanArgs, ServerArgs
from xpu_llm.launch.settings.flag import flags_of
from xpu_llm.launch.several import Listed, naming
from xpu_llm.launch.start import checked_plan, start_engine
from xpu_llm.launch.start_several import check_models, downloaded_models, switched_model
from xpu_llm.launch.without_torch import keep_torch_out
from xpu_llm.reports import together_report
from xpu_llm.serving.app import create_app, create_starting_app
from xpu_llm.serving.http import server
from xpu_llm.serving.http.guards import host_names
from xpu_llm.serving.models import Model, Models
from xpu_llm.supervisor.switcher import Switcher


def run(words: Sequence[str]) -> int:
    parser = Parser(prog="xpu-llm serve", description="Serves models through OpenAI's and other APIs.")
    parser.add_flags(ServerArgs, leave_out=flags_of(PlanArgs))
    options, listed = settings.read(parser, words, leave_out=flags_of(PlanArgs))
    args = args_of(ServerArgs, options)
    keep_torch_out()

    with closing(server.bind(args.host, args.port)) as listener, ExitStack() as stack:
        hosts = host_names(listener, args.host, args.allowed_hosts.split(",") if args.allowed_hosts else None)
        prepare = _prepare_several(listed, stack) if listed else _prepare_one(args, stack)
        stack.enter_context(logging_to_stderr(log_requests=not args.disable_log_requests))
        with server.serving_meanwhile(create_starting_app(hosts), listener):
            models = prepare()
        origins = args.allowed_origins.split(",") if args.allowed_origins else ()
        app = create_app(models, hosts, args.api_key or None, origins)
        gc.collect()
        return_freed_memory()  # what the start has left, for which the plan has no room later
        first = next(iter(models))
        display = StartupDisplay(
            listener, first.served.names[0], bool(args.api_key), first.plan.config.pooling
        )
        stack.enter_context(closing(display))
        engines = [model.served.engine for model in models]
        stop = (models.switcher or engines[0]).stop
        failure = asyncio.run(
            server.serve(app, listener, engines, _run(models, display), stop, args.shutdown_timeout)
        )
    if failure is None:
        return 0
    print(failure.reason, file=sys.stderr)
    return failure.exit_status


def _prepare_one(args: ServerArgs, stack: ExitStack) -> Callable[[], Models]:
    """It plans now, and leaves what takes long to its result."""
    checked = checked_plan(args)
    print(*checked.summary, sep="\n", flush=True)

    def prepare() -> Models:
        served = served_model(args, checked.plan, stack.enter_context(closing(start_engine(args, checked))))
        return Models([Model(served, pooling_model(args, checked.plan, served), checked.plan)])

    return prepare


def _prepare_several(listed: Sequence[Listed], stack: ExitStack) -> Callable[[], Models]:
    check_models(listed)

    def prepare() -> Models:
        together, models = downloaded_models(listed), []
        print(*together_report.summary(together, [one.name for one in listed]), sep="\n", flush=True)
        for one, member in zip(listed, together.members, strict=True):
            with naming(one):
                switched = switched_model(one, member.plan)
                served = served_model(one.args, member.plan, stack.enter_context(closing(switched.engine)))
                served = replace(
                    served, planned_bytes={**served.planned_bytes, "host": together.most_host_bytes}
                )
                models.append(
                    Model(served, pooling_model(one.args, member.plan, served), member.plan, switched)
                )
        return Models(
            models, Switcher([model.switched for model in models if model.switched], together.holds)
        )

    return prepare


async def _run(models: Models, display: StartupDisplay) -> Failed | None:
    if models.switcher is None:
        return await next(iter(models)).served.engine.run(display.loading, display.ready)
    display.ready("a model is loaded at its first request")
    await models.switcher.run()
    return None
