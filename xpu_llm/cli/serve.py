"""xpu-llm serve: plan, then download, then load, then answer."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing

from xpu_llm.cli.log import logging_to_stderr
from xpu_llm.cli.parser import Parser, args_of
from xpu_llm.cli.startup_display import StartupDisplay
from xpu_llm.launch.args import PlanArgs, ServerArgs
from xpu_llm.launch.flag import flags_of
from xpu_llm.launch.frontend import served_model
from xpu_llm.launch.pooling import pooling_model
from xpu_llm.launch.start import checked_plan, start_engine
from xpu_llm.launch.without_torch import keep_torch_out
from xpu_llm.serving.app import create_app, create_starting_app
from xpu_llm.serving.http import server
from xpu_llm.serving.http.guards import host_names


def run(words: Sequence[str]) -> int:
    parser = Parser(prog="xpu-llm serve", description="Serves a model through the OpenAI API.")
    parser.add_flags(ServerArgs, leave_out=flags_of(PlanArgs))
    args = args_of(ServerArgs, parser.parse(words))
    keep_torch_out()

    with closing(server.bind(args.host, args.port)) as listener, ExitStack() as stack:
        checked = checked_plan(args)
        print(*checked.summary, sep="\n", flush=True)
        stack.enter_context(logging_to_stderr(log_requests=not args.disable_log_requests))
        hosts = host_names(listener, args.host, args.allowed_hosts.split(",") if args.allowed_hosts else None)
        with server.serving_meanwhile(create_starting_app(hosts), listener):
            engine = stack.enter_context(closing(start_engine(args, checked)))
            model = served_model(args, checked.plan, engine)
            pooling = pooling_model(args, checked.plan, model)
        origins = args.allowed_origins.split(",") if args.allowed_origins else ()
        app = create_app(model, pooling, hosts, args.api_key or None, origins)
        display = StartupDisplay(listener, model.names[0], bool(args.api_key), checked.plan.config.pooling)
        stack.enter_context(closing(display))
        failure = asyncio.run(
            server.serve(app, listener, engine, args.shutdown_timeout, display.loading, display.ready)
        )
    if failure is None:
        return 0
    print(failure.reason, file=sys.stderr)
    return failure.exit_status
