"""What `xpu-llm quantize` and its process say to each other, as lines of JSON."""

import msgspec

from xpu_llm.checkpoint.save_folder import SaveOrder
from xpu_llm.ipc.messages import Failed, Message, WorkerConfig


class Task(msgspec.Struct):
    """Sequences that are shorter than the setup's context are openings, which the model continues."""

    config: WorkerConfig
    save: SaveOrder
    calibration: list[list[int]]  # none: the weights are only rounded
    held_out: list[list[int]]
    device: str = "cpu"  # torch's, on which the codes are chosen


class Progress(Message):
    stage: str
    share: float


class Saved(Message):
    divergence: float
    rounded_divergence: float  # before any calibration


FromQuantizer = Progress | Saved | Failed
