"""The durations in Ollama's replies."""

import asyncio
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from xpu_llm.frontend.choice import Choice, Delta
from xpu_llm.frontend.generation import Meter
from xpu_llm.serving.models import Model
from xpu_llm.serving.renderer import Json

CHECK_SECONDS = 0.02


def timestamp(from_now_seconds: float = 0) -> str:
    moment = datetime.fromtimestamp(time.time() + from_now_seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Stopwatch:
    """Tokens are timed as they come from the engine, so a client that reads slowly changes only the total."""

    def __init__(self) -> None:
        self._arrived = self._loaded = self._first_token = self._last_token = 0.0

    def start(self, arrived: float) -> None:
        self._arrived, self._loaded = arrived, time.monotonic()

    async def follow_loading(self, model: Model) -> None:
        while not self._first_token and (model.state != "loaded" or model.served.engine.requests.is_held):
            self._loaded = time.monotonic()
            await asyncio.sleep(CHECK_SECONDS)

    def note_tokens(self) -> None:
        self._first_token = self._first_token or time.monotonic()
        self._last_token = time.monotonic()

    def totals(self) -> Json:
        return {
            "total_duration": _nanoseconds(time.monotonic() - self._arrived),
            "load_duration": _nanoseconds(self._loaded - self._arrived),
        }

    def of_reply(self, choice: Choice) -> Json:
        return self.totals() | {
            "prompt_eval_count": len(choice.request.prompt),
            "prompt_eval_duration": _nanoseconds(self._first_token - self._loaded - choice.queued_seconds),
            "eval_count": choice.generated,
            "eval_duration": _nanoseconds(self._last_token - self._first_token),
        }


@dataclass(frozen=True)
class TimingMeter:
    meter: Meter
    stopwatch: Stopwatch

    def advance(self, choice: Choice, delta: Delta) -> None:
        self.stopwatch.note_tokens()
        self.meter.advance(choice, delta)

    def end(self, reason: str) -> None:
        self.meter.end(reason)


def _nanoseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e9))
