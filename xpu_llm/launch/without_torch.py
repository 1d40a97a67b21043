"""For a command's own process, which only handles text."""

import os
import sys


def keep_torch_out() -> None:
    """transformers would import torch for its tokenizers, which costs this process seconds and 150 MiB."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the engine
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would only take memory
