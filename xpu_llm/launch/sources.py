"""A run's sources of files. Each is made once, so that all parts of the run see the same files."""

from argparse import Namespace
from dataclasses import dataclass, field

from xpu_llm.checkpoint.file_names import GENERATION_CONFIG_FILE
from xpu_llm.checkpoint.hub import Hub
from xpu_llm.checkpoint.source import ModelSource


@dataclass
class _Sources:
    hub: Hub
    made: dict[tuple[str, str | None, bool], ModelSource] = field(default_factory=dict)


def source_named(
    options: Namespace, name: str, revision: str | None = None, is_model: bool = False
) -> ModelSource:
    """--load-format and --hf-overrides are for the model, not for a tokenizer or a draft model."""
    if "sources" not in options:
        options.sources = _Sources(Hub(options.download_dir))
    sources: _Sources = options.sources
    if (key := (name, revision, is_model)) not in sources.made:
        settings = (options.load_format, options.hf_overrides or {}) if is_model else ()
        sources.made[key] = ModelSource(name, revision, *settings, hub=sources.hub)
    return sources.made[key]


def tokenizer_named(options: Namespace) -> ModelSource:
    """By --tokenizer, which shares --revision only with the same repository."""
    revision = options.revision if options.tokenizer == options.model else None
    return source_named(options, options.tokenizer, revision)


def side_files(model: ModelSource, tokenizer: ModelSource) -> dict[str, str]:
    """What goes with the config and the weights, by name.

    Fetch them before the weights: without the hub, a cache that has those is taken to be complete.
    """
    model.reject_adapter()
    files = {} if tokenizer.tokenizer_gguf_file() else tokenizer.tokenizer_files()
    if not model.gguf_file() and (path := model.find(GENERATION_CONFIG_FILE)):
        files[GENERATION_CONFIG_FILE] = path
    return {name: str(path.absolute()) for name, path in files.items()}
