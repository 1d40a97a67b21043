"""From flags to what turns requests into requests, for `serve` and `LLM` alike."""

from argparse import Namespace
from random import Random

from xpu_llm.base.config_file import Fields
from xpu_llm.base.run import ParallelConfig
from xpu_llm.cli.parser_flags import named_parsers
from xpu_llm.frontend.chat.style import ChatStyle
from xpu_llm.frontend.defaults import read_defaults
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.frontend.structured_output.grammars import vocabulary_of
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.launch.run_config import model_name, tokenizer_source, weights_source
from xpu_llm.launch.sources import source_named
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.table import kv_bytes_per_token, weight_bytes_per_token
from xpu_llm.spec.shards import shard_shapes
from xpu_llm.supervisor.supervisor import Supervisor


def served_model(options: Namespace, planned: Plan, engine: Supervisor) -> ServedModel:
    model = planned.config.model
    # Ranks on one machine's processor share its memory, so there a token reads what all of them hold.
    read = (
        planned.fullest_shard
        if planned.config.budget.gpu
        else shard_shapes(model, planned.precision, ParallelConfig())[0]
    )
    planned_bytes = {"host": planned.host.peak_bytes}
    if planned.config.budget.gpu:
        planned_bytes["device"] = planned.device.peak_bytes
    tokenizer = Tokenizer(tokenizer_source(options), options.chat_template, options.trust_remote_code)
    engine.vocabulary = vocabulary_of(tokenizer, model.vocab_size)
    return ServedModel(
        names=options.served_model_name or [model_name(options)],
        vocab_size=model.vocab_size,
        weight_bytes_per_token=weight_bytes_per_token(model, planned.precision, read),
        kv_bytes_per_token=kv_bytes_per_token(planned.precision, read),
        gpu=planned.config.budget.gpu,
        planned_bytes=planned_bytes,
        tokenizer=tokenizer,
        style=ChatStyle(tokenizer, *named_parsers(options), options.default_chat_template_kwargs),
        defaults=read_defaults(
            weights_source(options), _generation_config(options), options.override_generation_config
        ),
        engine=engine,
        seeds=Random(None if options.seed == -1 else options.seed),
    )


def _generation_config(options: Namespace) -> Fields | None:
    """None for the model's own."""
    if (name := options.generation_config) in ("auto", "vllm"):
        return None if name == "auto" else Fields({}, "--generation-config vllm")
    return Fields.read(source_named(options, name).require("generation_config.json"))
