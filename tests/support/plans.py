"""Plans from command lines, on the published shapes of real models."""

import functools
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.support import REPOSITORY
from xpu_llm.base.sizes import GIB
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.popular_models import popular_models
from xpu_llm.cli.parser import Parser, args_of
from xpu_llm.launch.run_config import read_run_config
from xpu_llm.launch.settings.args import ServerArgs
from xpu_llm.memory.planner import plan

# The shape fields of each model's config.json on the Hugging Face hub.
SHAPES = json.loads((REPOSITORY / "tests/memory/data/shapes.json").read_text())
CASE_E = (
    "--device arc-a770-16gb --gpu-memory-utilization 0.8 --dtype float16 --enforce-eager "
    "--load-in-low-bit sym_int4 --max-model-len 9408 --max-num-batched-tokens 9408"
)


def write_config(folder, config):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(SHAPES[config] if isinstance(config, str) else config))
    return path


def spec_of(config):
    if isinstance(config, str) and "/" in config:
        return popular_models()[config]
    with tempfile.TemporaryDirectory() as folder:
        return read_model_spec(write_config(folder, config))


named_spec = functools.cache(spec_of)


def parse(words):
    parser = Parser()
    parser.add_flags(ServerArgs)
    return args_of(ServerArgs, parser.parse(words.split()))


def run_config_for(model, words="", available=64 * GIB):
    config = read_run_config(
        parse(words), named_spec(model) if isinstance(model, str) else model, has_files=False
    )
    if config.budget.is_host_described:
        return config
    field = "local_bytes" if config.budget.available_bytes is None else "available_bytes"
    return replace(config, budget=replace(config.budget, **{field: available}))


def planned(model, words="", available=64 * GIB):
    return plan(run_config_for(model, words, available))
