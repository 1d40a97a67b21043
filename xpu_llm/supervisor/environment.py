"""The environment of a process that runs a model."""

import os
from collections.abc import Mapping

from xpu_llm.ipc.messages import WorkerConfig
from xpu_llm.platforms.oneapi import without_oneapi
from xpu_llm.platforms.torch_build import installed_versions


def engine_environment(config: WorkerConfig) -> dict[str, str]:
    """Call it on the machine where the process starts."""
    environment = os.environ | config.environment
    if config.backend != "xpu":
        return environment
    return without_oneapi(environment) | {"TRITON_CACHE_DIR": _triton_cache(environment)}


def _triton_cache(environment: Mapping[str, str]) -> str:
    """Launchers built against another torch fail to load (intel/intel-xpu-backend-for-triton#7337)."""
    home = environment.get("TRITON_HOME") or os.path.expanduser("~")
    folder = environment.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")
    return os.path.join(folder, "_".join(map("-".join, installed_versions().items())))
