"""Chooses for each call and size the fastest candidate that agrees with the reference on this GPU."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic

from xpu_llm.backends.calls import Call
from xpu_llm.backends.faults import is_device_lost, is_out_of_memory
from xpu_llm.backends.selfcheck.autotune_cache import AutotuneCache
from xpu_llm.backends.selfcheck.candidate import AnyCandidate
from xpu_llm.backends.selfcheck.trials import Size, Trial, seconds_per_run, size_of
from xpu_llm.base.errors import UserError
from xpu_llm.spec.findings import Finding

_FATAL_OPS_TO_GIVE_UP = 2  # on a candidate altogether

_log = logging.getLogger(__name__)


class SelfCheck(Generic[AnyCandidate]):
    def __init__(
        self,
        candidates: Sequence[AnyCandidate],
        last_resort: AnyCandidate,
        run: Callable[[AnyCandidate, Call, int], None],
        autotune_cache: AutotuneCache,
        thorough: bool,
        seconds: Callable[[AnyCandidate, Call], float | None] = lambda candidate, call: None,
    ) -> None:
        """`run` computes a call so many times and waits. `thorough` forgets the past and times all.

        `seconds` may time a call better than repeating `run` does.
        """
        self.findings: list[Finding] = []
        self._candidates = candidates
        self._last_resort = last_resort
        self._run, self._seconds = run, seconds
        self._autotune_cache = autotune_cache
        self._thorough = thorough
        self._chosen: dict[tuple[str, Size], AnyCandidate] = {}
        self._warned: set[tuple[str, str]] = set()
        if thorough:
            autotune_cache.forget()

    def chosen(self, call: Call, rows: int) -> AnyCandidate:
        return self._chosen[call.label, size_of(rows)]

    def decide(self, trial: Trial) -> None:
        if (trial.call.label, trial.size) in self._chosen:
            return
        key = f"{trial.call.label} at {trial.rows}"
        suitable = [candidate for candidate in self._candidates if candidate.supports(trial.call, trial.size)]
        # An earlier winner is not timed again. It is compared, since it may be compiled for other sizes.
        known = [
            candidate for candidate in suitable if candidate.name == self._autotune_cache.winners.get(key)
        ]
        others = [candidate for candidate in suitable if candidate not in known]
        tiers = [[c for c in others if c.tier == tier] for tier in sorted({c.tier for c in others})]
        for group in (known, *tiers, [self._last_resort]):
            findings = [
                self._try(candidate, trial, key, self._thorough or len(group) > 1) for candidate in group
            ]
            self.findings += findings
            if correct := [pair for pair in zip(findings, group, strict=True) if pair[0].fault is None]:
                finding, winner = min(correct, key=lambda pair: pair[0].seconds or 0)
                finding.chosen = True
                self._chosen[trial.call.label, trial.size] = winner
                self._autotune_cache.winners[key] = winner.name
                self._autotune_cache.save()
                return
        raise UserError(
            f"This GPU does not compute {key} rows correctly, even in {self._last_resort.name}: "
            f"{self.findings[-1].fault}. Update its driver, or use --device cpu."
        )

    def _try(self, candidate: AnyCandidate, trial: Trial, key: str, timed: bool) -> Finding:
        finding = Finding(trial.call.label, trial.rows, candidate.name)
        if trial.call.op == "linear":
            finding.weight_bytes = trial.call.operands["weight"].storage.nbytes
        # By op and not by size: what took the process down once must not get a try for each size.
        risk = f"{trial.call.op} on {candidate.name}"
        fatal = [other for other in self._autotune_cache.fatal if other.endswith(f" on {candidate.name}")]
        if (risk in fatal or len(fatal) >= _FATAL_OPS_TO_GIVE_UP) and candidate is not self._last_resort:
            finding.fault = "an earlier start crashed or hung in it (`xpu-llm doctor` tries it again)"
        else:
            with self._autotune_cache.risking(risk):
                try:
                    finding.fault = trial.fault(
                        lambda call: self._run(candidate, call, 1),
                        lambda call: self._run(self._last_resort, call, 1),
                    )
                    if timed and finding.fault is None:
                        finding.seconds = self._seconds(candidate, trial.call) or seconds_per_run(
                            partial(self._run, candidate, trial.call)
                        )
                except Exception as error:  # compilers and drivers have no common type of error
                    if is_device_lost(error) or (candidate is self._last_resort and is_out_of_memory(error)):
                        raise
                    finding.fault = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
        if finding.fault is not None and (trial.call.op, candidate.name) not in self._warned:
            self._warned.add((trial.call.op, candidate.name))
            _log.warning(
                "Warning: %s failed the self-check for %s rows, and is replaced: %s.",
                candidate.name,
                key,
                finding.fault,
            )
        return finding
