"""From a float checkpoint to a low-bit model that is calibrated, measured and saved."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.reader import SafetensorsCheckpoint
from xpu_llm.checkpoint.stamps import unchanged
from xpu_llm.engine.batch_writer import write_sequence
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner, save_model
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.models.loader import shard_parts
from xpu_llm.quantizer.calibration import Calibration
from xpu_llm.quantizer.calibration_floats import FloatWeights, float_decoder
from xpu_llm.quantizer.divergence import final_states, mean_divergences
from xpu_llm.quantizer.sequences import continued
from xpu_llm.quantizer.task import Saved, Task


class Quantizer:
    """It starts with the rounded model in memory, and calibration overwrites that matrix by matrix."""

    def __init__(self, task: Task, on_progress: Callable[[str, float], None]) -> None:
        self._task, self._on_progress = task, on_progress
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
        hidden = self._embedded(sequences)
        write_sequence(self._decoder, sequences[0])  # the layers read only its length and positions
        Calibration(self._decoder, self._backend, self._floats, hidden).run(self._stage("Calibrating"))

    def _embedded(self, sequences: list[list[int]]) -> Tensor:
        model, tokens = self._decoder.model, torch.tensor(sequences, dtype=torch.int32)
        hidden = torch.empty(*tokens.shape, model.hidden_size)
        count = torch.tensor([tokens.numel()], dtype=torch.int32)
        self._decoder.embed(count, tokens.flatten(), hidden.flatten(0, 1))
        return hidden
