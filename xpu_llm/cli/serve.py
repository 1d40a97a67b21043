"""xpu-llm serve: plan, then download, then load, then answer."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing

from xpu_llm.cli import flags
from xpu_llm.cli.log import logging_to_stderr
from xpu_llm.cli.parser import Parser
from xpu_llm.cli.startup_display import StartupDisplay
from xpu_llm.launch.frontend import served_model
from xpu_llm.launch.start import checked_plan, start_engine
from xpu_llm.launch.without_torch import keep_torch_out
from xpu_llm.serving.app import create_app, create_starting_app
from xpu_llm.serving.http import server
from xpu_llm.serving.http.guards import host_names


def run(words: Sequence[str]) -> int:
    parser = Parser(prog="xpu-llm serve", description="Serves a model through the OpenAI API.")
    flags.add_run_flags(parser)
    options = parser.parse(words)
    keep_torch_out()

    with closing(server.bind(options.host, options.port)) as listener, ExitStack() as stack:
        checked = checked_plan(options)
        print(*checked.summary, sep="\n", flush=True)
        stack.enter_context(logging_to_stderr(log_requests=not options.disable_log_requests))
        hosts = host_names(listener, options.host, options.allowed_hosts and options.allowed_hosts.split(","))
        with server.serving_meanwhile(create_starting_app(hosts), listener):
            engine = stack.enter_context(closing(start_engine(options, checked)))
            model = served_model(options, checked.plan, engine)
        origins = options.allowed_origins.split(",") if options.allowed_origins else ()
        app = create_app(model, hosts, options.api_key or None, origins)
        display = stack.enter_context(
            closing(StartupDisplay(listener, model.names[0], bool(options.api_key)))
        )
        failure = asyncio.run(
            server.serve(app, listener, engine, options.shutdown_timeout, display.loading, display.ready)
        )
    if failure is None:
        return 0
    print(failure.reason, file=sys.stderr)
    return failure.exit_status
