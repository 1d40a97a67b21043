"""From settings to the front end, for `serve` and `LLM` alike."""

import logging
from random import Random

from xpu_llm.base.config_file import Fields
from xpu_llm.base.run import ParallelConfig
from xpu_llm.frontend.chat.style import ChatStyle
from xpu_llm.frontend.defaults import read_defaults
from xpu_llm.frontend.images.prompts import ImagePrompts, missing_token
from xpu_llm.frontend.images.urls import Fetcher
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.frontend.structured_output.grammars import vocabulary_of
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.table import kv_bytes_per_token, weight_bytes_per_token
from xpu_llm.spec.shards import shard_shapes
from xpu_llm.supervisor.supervisor import Supervisor


def served_model(args: EngineArgs, planned: Plan, engine: Supervisor) -> ServedModel:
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
    tokenizer = Tokenizer(args.tokenizer_source(), args.chat_template, args.trust_remote_code)
    if not model.pools:
        engine.vocabulary = vocabulary_of(tokenizer, model.vocab_size)
    images, why_no_images = _images(args, planned, tokenizer)
    return ServedModel(
        names=args.served_model_name or [args.model_name],
        vocab_size=model.vocab_size,
        weight_bytes_per_token=weight_bytes_per_token(model, planned.precision, read),
        kv_bytes_per_token=kv_bytes_per_token(planned.precision, read),
        gpu=planned.config.budget.gpu,
        planned_bytes=planned_bytes,
        tokenizer=tokenizer,
        style=ChatStyle(
            tokenizer,
            args.known_parser("tool_call_parser"),
            args.known_parser("reasoning_parser"),
            args.default_chat_template_kwargs,
            planned.config.images.placeholder if planned.config.images else None,
        ),
        defaults=read_defaults(
            args.weights_source(), _generation_config(args), args.override_generation_config
        ),
        engine=engine,
        seeds=Random(None if args.seed == -1 else args.seed),
        adapters=[adapter.name for adapter in planned.config.adapters],
        images=images,
        why_no_images=why_no_images,
        source=args.model_name,
    )


def _images(args: EngineArgs, planned: Plan, tokenizer: Tokenizer) -> tuple[ImagePrompts | None, str | None]:
    """Or else why there are none."""
    processing, limits = planned.config.images, planned.limits.images
    if processing is None or limits is None:
        return None, planned.config.why_no_images
    if token := missing_token(processing, tokenizer):
        reason = f"the tokenizer has no token {token}"
        logging.getLogger(__name__).warning("Warning: images are refused, since %s.", reason)
        return None, reason
    fetcher = Fetcher(args.allowed_media_domains or ())
    return ImagePrompts(processing, limits, tokenizer, planned.config.model.vocab_size, fetcher), None


def _generation_config(args: EngineArgs) -> Fields | None:
    """None for the model's own."""
    if (name := args.generation_config) in ("auto", "vllm"):
        return None if name == "auto" else Fields({}, "--generation-config vllm")
    return Fields.read(args.source(name).require("generation_config.json"))
