"""Adds the MTP head to a rank's model."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.mtp import read_mtp_layers
from xpu_llm.checkpoint.opening import open_mtp
from xpu_llm.ipc.messages import MtpConfig
from xpu_llm.models.loader import Part, shard_parts
from xpu_llm.spec.shards import ModelShard

_log = logging.getLogger(__name__)


def with_mtp(shard: ModelShard, config: MtpConfig | None) -> tuple[ModelShard, list[Part]]:
    """And the head's parts in its checkpoint."""
    if config is None:
        return shard, []
    config_path, overrides = Path(config.config_path), json.loads(config.overrides)
    files = None if config.weight_paths is None else [Path(path) for path in config.weight_paths]
    try:
        layers = read_mtp_layers(shard.model, config_path, overrides, config.packed)
        model = replace(shard.model, mtp_layers=layers)
        checkpoint = open_mtp(model, config_path, files, overrides)
        if shard.parallel.ranks > 1:  # all must come to the same verdict
            list(shard_parts(ModelShard(model, shard.precision), checkpoint, of_mtp=True))
        drafting = replace(shard, model=model)
        return drafting, list(shard_parts(drafting, checkpoint, of_mtp=True))
    except InputError as error:
        if not config.is_optional:
            raise InputError(f"The MTP head cannot be used: {error}") from None
        if shard.rank == 0:
            _log.warning("Warning: the model runs without its MTP head, and so more slowly: %s", error)
        return shard, []
