"""Whether a model pools, and how, from its config and its sentence-transformers files."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import cast, get_args

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.file_names import WEIGHTS_FILE
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.spec.pooling import Activation, Dense, LogitScore, Mode, Normalize, PoolingSpec, Step

_MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))
_ENCODERS = ("bert", "roberta", "xlm-roberta")
_CLASSIFIER = "ForSequenceClassification"
_POOLING_DECODERS = ("Qwen3Model", f"Qwen3{_CLASSIFIER}")
_OTHER_TASKS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
_MODES: dict[str, Mode] = {"cls": "first", "mean": "mean", "lasttoken": "last"}
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


def read_pooling(source: ModelSource, runner: str | None) -> PoolingSpec | None:
    """None for a model that generates."""
    if source.is_gguf:
        return PoolingSpec("last", (Normalize(),), is_encoder=False) if runner == "pooling" else None
    source.config_file()
    config = source.config()
    architecture, is_encoder = _architecture(config), config.values.get("model_type") in _ENCODERS
    has_no_head = is_encoder or architecture.endswith((_CLASSIFIER, "Model"))
    if runner == "generate":
        if has_no_head:
            raise InputError(f"{source.name} is a {architecture}, which cannot generate. Leave --runner out.")
        return None
    # A chat model's start asks the hub nothing more, so there the name must give a reason to look.
    name = source.name.rstrip("/").rpartition("/")[2].lower()
    must_pool = is_encoder or runner == "pooling" or architecture in _POOLING_DECODERS
    may_look = must_pool or "embed" in name or "rerank" in name or source.is_here(_MODULES_FILE)
    modules = _modules(source) if may_look else []
    is_reranker = "classifier_from_token" in config or (
        architecture == "Qwen3ForCausalLM" and "rerank" in name
    )
    if not (must_pool or modules or is_reranker):
        return None
    if architecture.endswith(_OTHER_TASKS):
        raise InputError(
            f"{source.name} is a {architecture}. This version only embeds texts and scores pairs."
        )

    spec = PoolingSpec("mean" if is_encoder else "last", is_encoder=is_encoder)
    if "classifier_from_token" in config or (is_reranker and not modules):
        spec = replace(spec, steps=(_named_logits(config),), score_activation="sigmoid")
    elif architecture.endswith(_CLASSIFIER) and len(modules) <= 1:
        mode: Mode = "first" if is_encoder else "last"
        spec = replace(spec, mode=mode, steps=_classifier(config), score_activation="sigmoid")
    elif modules:
        spec = _with_modules(spec, source, config, modules)
    elif not is_encoder:
        spec = replace(spec, steps=(Normalize(),))
    spec = _with_settings(spec, source, config, has_modules=bool(modules))
    for module in (module for module in modules if spec.prompt and module.text("type").endswith(".Pooling")):
        if not (fields := _module_config(source, module)).flag("include_prompt", True):
            raise _lacks(fields, "a default prompt with include_prompt false")
    return spec


def _architecture(config: Fields) -> str:
    names = config.values.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _optional(source: ModelSource, *names: str) -> Fields:
    """The first of the files that exists."""
    return next((Fields.read(path) for name in names if (path := source.find(name))), Fields({}, names[0]))


def _modules(source: ModelSource) -> list[Fields]:
    if (path := source.find(_MODULES_FILE)) is None:
        return []
    with suppress(OSError, ValueError, RecursionError):
        entries = json.loads(path.read_bytes())
        if isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries):
            return [Fields(entry, str(path)) for entry in entries]
    raise InputError(f"{path} must hold a JSON list of modules.")


def _module_config(source: ModelSource, module: Fields) -> Fields:
    return Fields.read(source.require(f"{module.text('path').strip('/')}/config.json"))


def _classifier(config: Fields) -> tuple[Step, ...]:
    labels = len(config.section("id2label").values) or config.count("num_labels", 2)
    if labels != 1:
        raise InputError(
            f"{config.origin}: this classifier has {labels} labels, and a reranker has one. "
            "This version does not classify."
        )
    width, kind = config.count("hidden_size"), config.text("model_type")
    if kind not in _ENCODERS:
        return (Dense("score", width, 1),)
    first, last = (
        ("pooler.dense", "classifier") if kind == "bert" else ("classifier.dense", "classifier.out_proj")
    )
    return Dense(first, width, width, "tanh"), Dense(last, width, 1)


def _named_logits(config: Fields) -> LogitScore:
    """vLLM's override names the two tokens, with the one for "no" first."""
    tokens = config.values.get("classifier_from_token", ["no", "yes"])
    if not (isinstance(tokens, list) and len(tokens) in (1, 2) and all(isinstance(t, str) for t in tokens)):
        raise config.invalid("classifier_from_token", 'one or two tokens, as in ["no", "yes"]')
    is_tied = config.flag("tie_word_embeddings", False)
    return LogitScore(tokens[-1], tokens[0] if len(tokens) == 2 else None, is_tied)


def _with_modules(
    spec: PoolingSpec, source: ModelSource, config: Fields, modules: list[Fields]
) -> PoolingSpec:
    steps: list[Step] = []
    width, mode, scores = config.count("hidden_size"), None, False
    for index, module in enumerate(modules):
        library, _, kind = (name := module.text("type")).rpartition(".")
        folder = module.text("path", "").strip("/")
        if not library.startswith("sentence_transformers") or (kind == "Transformer") != (index == 0):
            raise _lacks(module, f"the module {name}")
        if ".." in folder.split("/") or (index == 0 and folder not in ("", ".")):
            raise _lacks(module, f"a {kind} module in the folder {folder}")
        if kind in ("Transformer", "Dropout"):
            continue
        if kind == "Pooling" and mode is None:
            mode = _mode(_module_config(source, module))
        elif kind == "LogitScore" and mode is None:
            fields = _module_config(source, module)
            no = fields.count("false_token_id", least=0) if "false_token_id" in fields else None
            is_tied = config.flag("tie_word_embeddings", False)
            steps.append(LogitScore(fields.count("true_token_id", least=0), no, is_tied))
            width, mode, scores = 1, "last", True
        elif kind == "Normalize" and mode is not None:
            steps.append(Normalize())
        elif kind == "Dense" and mode is not None:
            fields = _module_config(source, module)
            steps.append(dense := _dense(fields, width, f"{folder}/{WEIGHTS_FILE}"))
            width, scores = dense.outputs, fields.text("module_output_name", "") == "scores"
        else:
            raise _lacks(module, f"the module {name}" + (" before any pooling" if mode is None else ""))
    if mode is None:
        raise InputError(
            f"{modules[0].origin} has no Pooling module, so the model gives no vector for a text."
        )
    if scores and width != 1:
        raise InputError(f"{modules[0].origin}: the model gives {width} scores, and a reranker gives one.")
    return replace(spec, mode=mode, steps=tuple(steps), score_activation="sigmoid" if scores else None)


def _mode(fields: Fields) -> Mode:
    """Older versions have a flag for each mode."""
    flagged = [
        key.removeprefix("pooling_mode_")
        for key, on in fields.values.items()
        if "_mode_" in key and on is True
    ]
    named = fields.values.get("pooling_mode") or [_OLD_MODES.get(name, name) for name in flagged] or "mean"
    name = " with ".join(map(str, named)) if isinstance(named, list) else str(named)
    if name not in _MODES:
        raise _lacks(fields, f"the pooling mode {name} (supported: {', '.join(_MODES)})")
    return _MODES[name]


def _dense(fields: Fields, width: int, file: str) -> Dense:
    if fields.count("in_features") != width:
        raise fields.invalid("in_features", f"{width}, the width of what comes before it")
    if fields.flag("use_residual", False):
        raise _lacks(fields, "use_residual")
    activation = _activation(fields, "activation_function") or "tanh"
    return Dense("linear", width, fields.count("out_features"), activation, file)


def _activation(fields: Fields, key: str) -> Activation | None:
    if key not in fields:
        return None
    library, _, name = (path := fields.text(key)).lower().rpartition(".")
    if not library.startswith("torch.") or name not in get_args(Activation):
        raise _lacks(fields, f"the activation {path} (supported: {', '.join(get_args(Activation))})")
    return cast(Activation, name)


def _with_settings(spec: PoolingSpec, source: ModelSource, config: Fields, has_modules: bool) -> PoolingSpec:
    # As in sentence-transformers, its other files count only beside the list of modules.
    model = _optional(source, _MODEL_FILE) if has_modules else Fields({}, _MODEL_FILE)
    transformer = _optional(source, *_TRANSFORMER_FILES) if has_modules else model
    if spec.is_cross_encoder:
        named = (
            _activation(model, "activation_fn")
            or _activation(config.section("sentence_transformers"), "activation_fn")
            or _activation(config, "sbert_ce_default_activation_function")
        )
        spec = replace(spec, score_activation=named or spec.score_activation)
    modalities = transformer.section("modality_config")
    if (form := modalities.section("message").text("format", "flat")) not in ("flat", "auto"):
        raise _lacks(modalities, f"messages in the format {form}")
    default_prompt = model.text("default_prompt_name", "")
    return replace(
        spec,
        max_tokens=_max_tokens(source, config, transformer),
        lowers_case=transformer.flag("do_lower_case", False),
        prompt=model.section("prompts").text(default_prompt, "") if default_prompt else "",
        uses_template="message" in modalities if modalities.values else None,
        template_variables=json.dumps(
            transformer.section("processing_kwargs").section("chat_template").values
        ),
        dimensions=_dimensions(config),
    )


def _max_tokens(source: ModelSource, config: Fields, transformer: Fields) -> int | None:
    limits = []
    if "max_position_embeddings" in config:
        # RoBERTa's positions start after its padding token's.
        is_shifted = config.text("model_type", "").endswith("roberta")
        unused = config.count("pad_token_id", 1, least=0) + 1 if is_shifted else 0
        limits.append(config.count("max_position_embeddings") - unused)
    if "max_seq_length" in transformer:
        limits.append(transformer.count("max_seq_length"))
    else:
        with suppress(InputError):  # a tokenizer without a limit has a huge number there
            limits.append(_optional(source, "tokenizer_config.json").count("model_max_length"))
    return min(limits, default=None)


def _dimensions(config: Fields) -> tuple[int, ...]:
    widths = config.values.get("matryoshka_dimensions", [])
    if not (isinstance(widths, list) and all(type(width) is int for width in widths)):
        raise config.invalid("matryoshka_dimensions", "a list of whole numbers")
    return tuple(widths)


def _lacks(fields: Fields, what: str) -> InputError:
    return InputError(f"{fields.origin}: this version does not support {what}.")
