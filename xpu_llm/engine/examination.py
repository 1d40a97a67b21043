"""A process that reads a WorkerConfig, tries and times every kernel, and prints the findings."""

import sys
from functools import partial

import msgspec

from xpu_llm.backends.calls import Call, Recorder
from xpu_llm.backends.gpu.backend import GpuBackend
from xpu_llm.backends.interface import Backend
from xpu_llm.backends.opencl.backend import OpenClBackend
from xpu_llm.backends.selfcheck.trials import distinct_trials, seconds_per_run
from xpu_llm.engine.runner import Runner
from xpu_llm.engine.sampler import Sampler
from xpu_llm.ipc.messages import Examined, WorkerConfig
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.spec.findings import Finding


def _only_candidate(runner: Runner, backend: Backend, name: str) -> list[Finding]:
    def run(call: Call, repeats: int = 1) -> None:
        for _ in range(repeats):
            call.run(backend)

    calls: list[Call] = []
    decoder = runner.decoder.on(recorder := Recorder(calls.append))
    decoder.run_layers()
    Sampler(decoder, recorder).run_ops()
    findings = []
    for trial in distinct_trials(backend, calls):
        fault = trial.fault(run, run)
        seconds = None if fault else seconds_per_run(partial(run, trial.call))
        findings.append(Finding(trial.call.label, trial.rows, name, fault, seconds, chosen=True))
    return findings


def main() -> None:
    config = msgspec.json.decode(sys.stdin.buffer.read(), type=WorkerConfig)
    runner = Runner(config, WorkerHealth())
    if isinstance(backend := runner.backend, GpuBackend | OpenClBackend):
        findings = backend.self_check.findings
    else:
        findings = _only_candidate(runner, backend, config.backend)
    print(msgspec.json.encode(Examined(runner.description, findings)).decode())


if __name__ == "__main__":
    main()
