"""xpu-llm serve: plan, then download, then load, then answer."""

import asyncio
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from random import Random

from xpu_llm.cli import flags
from xpu_llm.cli.engine_setup import first_setup, restart_setup
from xpu_llm.cli.log import logging_to_stderr
from xpu_llm.cli.parser import Parser
from xpu_llm.cli.startup_display import StartupDisplay
from xpu_llm.cli.wish import model_name, read_wish
from xpu_llm.engine.supervisor import Supervisor
from xpu_llm.memory import report
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.planner import plan
from xpu_llm.memory.suggestions import suggestions
from xpu_llm.memory.table import weight_bytes_per_token
from xpu_llm.serving import server
from xpu_llm.serving.app import create_app, create_starting_app
from xpu_llm.serving.defaults import read_defaults
from xpu_llm.serving.generation import ServedModel
from xpu_llm.serving.tokenizer import Tokenizer
from xpu_llm.spec.devices import GPU_KINDS
from xpu_llm.spec.errors import InputError, RefusedError
from xpu_llm.spec.model_config import read_model_spec
from xpu_llm.spec.source import ModelSource


def run(words: Sequence[str]) -> int:
    parser = Parser(prog="xpu-llm serve", description="Serves a model through the OpenAI API.")
    flags.add_run_flags(parser)
    options = parser.parse(words)
    _keep_torch_out()

    source = ModelSource(model_name(options), options.revision)
    with closing(server.bind(options.host, options.port)) as listener, ExitStack() as stack:
        planned = _plan(options, source)
        stack.enter_context(logging_to_stderr(log_requests=not options.disable_log_requests))
        with server.serving_meanwhile(create_starting_app(), listener):
            weights = None if options.load_format == "dummy" else source.weight_files()
            setup = first_setup(options, planned, source.require("config.json"), weights)
            next_setup = partial(restart_setup, options, setup, planned, source.name)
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
    if (options.device or "auto").lower() not in ("auto", "cpu", *GPU_KINDS):
        raise InputError(
            f"--device {options.device} can only be planned. To serve, use auto, cpu, xpu or cuda."
        )
    planned = plan(read_wish(options, read_model_spec(source.require("config.json"))))
    if idle := list(flags.flags_without_effect(options, on_card=planned.wish.budget.card is not None)):
        print(f"These flags have no effect here: {', '.join(idle)}.", file=sys.stderr)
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


def _served_model(options: Namespace, source: ModelSource, planned: Plan, engine: Supervisor) -> ServedModel:
    model = planned.wish.model
    tokenizer_source = ModelSource(options.tokenizer) if options.tokenizer else source
    return ServedModel(
        names=options.served_model_name or [source.name],
        vocab_size=model.vocab_size,
        weight_bytes_per_token=weight_bytes_per_token(model, planned.precision, planned.fullest_shard),
        kv_bytes_per_token=planned.kv_bytes_per_token,
        card=planned.wish.budget.card,
        tokenizer=Tokenizer(tokenizer_source, options.chat_template, options.trust_remote_code),
        defaults=read_defaults(source),
        engine=engine,
        seeds=Random(options.seed),
    )
