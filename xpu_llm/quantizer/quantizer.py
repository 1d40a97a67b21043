"""From a float checkpoint to a low-bit model that is calibrated, measured and saved."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from xpu_llm.base.errors import InputError, RefusedError
from xpu_llm.base.sizes import format_bytes
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.reader import SafetensorsCheckpoint
from xpu_llm.checkpoint.stamps import unchanged
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner, save_model
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.models.loader import shard_parts
from xpu_llm.quantizer.calibration import Calibration
from xpu_llm.quantizer.calibration_floats import FloatWeights, float_decoder
from xpu_llm.quantizer.calibration_sizes import fitting_bytes
from xpu_llm.quantizer.divergence import final_states, mean_divergences
from xpu_llm.quantizer.sequences import continued
from xpu_llm.quantizer.task import Saved, Task


class Quantizer:
    """It starts with the rounded model in memory, and calibration overwrites that matrix by matrix."""

    def __init__(self, task: Task, on_progress: Callable[[str, float], None]) -> None:
        self._task, self._on_progress = task, on_progress
        self._device = _checked_device(task)
        self._runner = Runner(task.config, WorkerHealth(), partial(on_progress, "Rounding the weights"))
        self._decoder, self._backend = self._runner.decoder, self._runner.backend
        checkpoint = SafetensorsCheckpoint([Path(path) for path in task.config.weight_paths or ()])
        self._parts = list(shard_parts(self._decoder.shard, checkpoint))
        self._floats = FloatWeights(self._decoder, self._parts)
        torch.set_num_threads(task.config.limits.threads)  # unlike in a server, torch does most of the work

    def run(self) -> Saved:
        with unchanged(self._task.config.stamps):
            return self._run()

    def _run(self) -> Saved:
        original = float_decoder(self._decoder, self._backend, self._floats)
        states = partial(final_states, sequences=self._task.held_out)
        exact = states(original, on_progress=self._stage("Running the float model"))
        low_bit = [states(self._decoder, on_progress=self._stage("Running the rounded model"))]
        if self._task.calibration:
            self._calibrate()
            low_bit.append(states(self._decoder, on_progress=self._stage("Running the calibrated model")))
        divergences = mean_divergences(original, exact, self._decoder, low_bit, self._stage("Comparing"))
        if not math.isfinite(divergences[-1]):
            raise InputError("The model's logits are NaN or infinite. The checkpoint may be damaged.")
        return Saved(divergences[-1], divergences[0])

    def save(self) -> None:
        self._on_progress("Saving", 0)
        save_model(self._task.config, self._task.save, self._parts, self._decoder, self._backend)

    def _stage(self, name: str) -> Callable[[float], None]:
        return partial(self._on_progress, name)

    def _calibrate(self) -> None:
        engine, length = Engine(self._task.config, self._runner), self._decoder.limits.max_model_len
        sequences = continued(engine, self._task.calibration, length, self._stage("Sampling a text"))
        calibration = Calibration(self._decoder, self._backend, self._floats, sequences, self._device)
        calibration.run(self._stage("Calibrating"))


def _checked_device(task: Task) -> torch.device:
    if task.device == "cpu":
        return torch.device("cpu")
    if not (api := getattr(torch, task.device)).is_available():
        raise InputError(
            f"--device {task.device}: this torch finds no such GPU. Leave the flag out to use the CPU."
        )
    model = read_model_spec(Path(task.config.config_path), json.loads(task.config.overrides))
    # Half as much again is for the solver's workspace, and for what the allocator keeps.
    needed, free = fitting_bytes(model, task.config.precision) * 3 // 2, api.mem_get_info()[0]
    if needed > free:
        raise RefusedError(
            f"Refused: calibrating needs {format_bytes(needed)} on the GPU, which has {format_bytes(free)} "
            "free. Leave out --device to use the CPU."
        )
    return torch.device(task.device)
