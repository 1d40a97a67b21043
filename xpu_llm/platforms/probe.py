"""`python -m xpu_llm.platforms.probe xpu|cuda` prints the visible GPUs as JSON.

It is a process of its own, so that the one that plans holds neither torch nor a device context.
"""

import json
import sys
from typing import Any

import torch


def describe(api: Any, index: int) -> dict[str, Any]:
    properties = api.get_device_properties(index)
    try:
        free_bytes = api.mem_get_info(index)[0]
    except RuntimeError:  # some Intel drivers cannot tell
        free_bytes = None
    return {
        "name": properties.name,
        "index": index,
        "uuid": str(getattr(properties, "uuid", "")),
        "driver": getattr(properties, "driver_version", None),
        "device_id": getattr(properties, "device_id", None),
        "memory_bytes": properties.total_memory,
        "free_bytes": free_bytes,
        "integrated": bool(
            getattr(properties, "is_integrated_gpu", getattr(properties, "is_integrated", False))
        ),
    }


if __name__ == "__main__":
    api = getattr(torch, sys.argv[1])
    print(json.dumps([describe(api, index) for index in range(api.device_count())]))
