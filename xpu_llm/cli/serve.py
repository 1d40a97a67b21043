"""xpu-llm serve: plan, then download, then load, then answer."""

import asyncio
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from random import Random

from msgspec.structs import replace

from xpu_llm.cli import flags
from xpu_llm.cli.log import logging_to_stderr
from xpu_llm.cli.parser import Parser
from xpu_llm.cli.startup_display import StartupDisplay
from xpu_llm.cli.wish import backend_name, model_name, names_cpu, read_wish
from xpu_llm.engine.messages import Setup
from xpu_llm.engine.supervisor import Supervisor
from xpu_llm.memory import report
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.planner import plan
from xpu_llm.memory.replanning import plan_restart
from xpu_llm.memory.suggestions import suggestions
from xpu_llm.memory.table import weight_bytes_per_token
from xpu_llm.serving import server
from xpu_llm.serving.app import create_app, create_starting_app
from xpu_llm.serving.defaults import read_defaults
from xpu_llm.serving.generation import ServedModel
from xpu_llm.serving.tokenizer import Tokenizer
from xpu_llm.spec.errors import InputError, RefusedError
from xpu_llm.spec.host import available_memory_bytes
from xpu_llm.spec.model_config import read_model_spec
from xpu_llm.spec.source import ModelSource


def run(words: Sequence[str]) -> int:
    parser = Parser(prog="xpu-llm serve", description="Serves a model through the OpenAI API.")
    flags.add_run_flags(parser)
    options = parser.parse(words)
    if idle := list(flags.flags_without_effect(options)):
        print(f"These flags have no effect here: {', '.join(idle)}.", file=sys.stderr)
    _keep_torch_out()

    source = ModelSource(model_name(options), options.revision)
    with closing(server.bind(options.host, options.port)) as listener, ExitStack() as stack:
        planned = _plan(options, source)
        stack.enter_context(logging_to_stderr(log_requests=not options.disable_log_requests))
        with server.serving_meanwhile(create_starting_app(), listener):
            setup = _setup(options, source, planned)
            next_setup = partial(_restart_setup, setup, planned, source.name, options.allow_overcommit)
            engine = stack.enter_context(closing(Supervisor(setup, next_setup, options.step_timeout)))
            model = _served_model(options, source, planned, engine)
        app = create_app(model, options.api_key or None)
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


def _keep_torch_out() -> None:
    """transformers would import torch for its tokenizers, which costs this process seconds and 150 MiB."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the engine
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would only take memory


def _plan(options: Namespace, source: ModelSource) -> Plan:
    if not names_cpu(options):
        raise InputError(f"--device {options.device} is not supported: this version serves on the CPU only.")
    planned = plan(read_wish(options, read_model_spec(source.require("config.json"))))
    lines = [report.verdict(planned, source.name), f"  {report.breakdown(planned.device)}"]
    lacking = [f"This version does not support {gap}." for gap in report.gaps(planned)]
    # Overcommitting may find more memory, but not more blocks than the user fixed.
    if not planned.fits and not (options.allow_overcommit and planned.holds_its_users):
        raise RefusedError("\n".join([*lines, *report.way_out(planned, suggestions(planned)), *lacking]))
    if lacking:
        raise InputError("\n".join(lacking))
    if not planned.fits:
        print(f"Warning: {lines.pop(0).removeprefix('Refused: ')}", file=sys.stderr)
        print("Starting anyway, as --allow-overcommit asks. The system may kill the server.", file=sys.stderr)
    print(*lines, report.capacity(planned), *report.choices(planned), sep="\n", flush=True)
    return planned


def _setup(options: Namespace, source: ModelSource, planned: Plan) -> Setup:
    return Setup(
        config_path=str(source.require("config.json")),
        weight_paths=None
        if options.load_format == "dummy"
        else [str(path) for path in source.weight_files()],
        backend=backend_name(options),
        precision=planned.precision,
        limits=planned.limits,
        reuse_prefixes=options.enable_prefix_caching,
        overlap=options.async_scheduling,
    )


def _restart_setup(setup: Setup, first: Plan, name: str, overcommit: bool) -> Setup:
    planned = plan_restart(first, available_memory_bytes())
    if not (planned.fits or overcommit):
        raise RefusedError(f"Out of memory: too little is free now. {report.verdict(planned, name)}")
    if planned.limits != first.limits:
        lines = [report.verdict(planned, name), report.capacity(planned)]
        logging.getLogger(__name__).warning(
            "Less memory is free now, so the run is planned again. %s %s", *lines
        )
    return replace(setup, limits=planned.limits)


def _served_model(options: Namespace, source: ModelSource, planned: Plan, engine: Supervisor) -> ServedModel:
    model = planned.wish.model
    tokenizer_source = ModelSource(options.tokenizer) if options.tokenizer else source
    return ServedModel(
        names=options.served_model_name or [source.name],
        vocab_size=model.vocab_size,
        weight_bytes_per_token=weight_bytes_per_token(model, planned.precision, planned.fullest_shard),
        kv_bytes_per_token=planned.kv_bytes_per_token,
        tokenizer=Tokenizer(tokenizer_source, options.chat_template, options.trust_remote_code),
        defaults=read_defaults(source),
        engine=engine,
        seeds=Random(options.seed),
    )
