"""The flags of `serve` and `plan`, together with those in the file of --config."""

from argparse import Namespace
from collections.abc import Container, Sequence
from inspect import get_annotations

from xpu_llm.base.errors import InputError
from xpu_llm.cli.parser import Parser, args_of
from xpu_llm.launch.settings.args import ServerArgs
from xpu_llm.launch.settings.flag import flags_of
from xpu_llm.launch.several import Listed

_COMMON_ONLY = {
    *get_annotations(ServerArgs).keys() - {"sleep_idle_seconds"},
    *("memory_limit", "gpu_memory_utilization", "host_memory", "allowed_media_domains"),
    "weights_cache_size",
}


def read(
    parser: Parser, words: Sequence[str], leave_out: Container[str] = ()
) -> tuple[Namespace, list[Listed]]:
    """A listed model's own settings come first, then the command line, and then the rest of the file."""
    if (options := parser.parse(words)).config is None:
        return options, _if_on_demand(options)
    from xpu_llm.launch.settings.config_file import read_settings  # `plan` starts sooner without YAML

    flags = {
        name: flag
        for name, flag in flags_of(ServerArgs).items()
        if name != "config" and name not in leave_out
    }
    settings = read_settings(options.config, flags, _COMMON_ONLY)
    options = parser.parse(words, Namespace(**settings.values))
    if settings.entries and (named := options.model or options.low_bit_model_path):
        raise InputError(f"{options.config} lists its models, so add {named} to that list.")
    return options, [
        Listed(args_of(ServerArgs, Namespace(**vars(options) | entry.values)), entry.place)
        for entry in settings.entries
    ] or _if_on_demand(options)


def _if_on_demand(options: Namespace) -> list[Listed]:
    """A single model that may be unloaded is a list of one."""
    args = args_of(ServerArgs, options)
    is_named = args.model or args.low_bit_model_path
    return [Listed(args, "--model")] if is_named and args.sleep_idle_seconds is not None else []
