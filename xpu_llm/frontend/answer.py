"""From a reply's text to the parts that its client gets."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from xpu_llm.frontend.chat.style import Reading
from xpu_llm.frontend.parsing.json_text import as_json
from xpu_llm.frontend.parsing.parts import Arguments, Call, Content, Part, Reasoning, merged
from xpu_llm.frontend.parsing.tools import Schema
from xpu_llm.frontend.text_stream import StopScanner
from xpu_llm.scheduler.request import FinishReason


class Answer:
    """Stop strings apply to the content: in the thinking or in a call they would leave the client nothing."""

    def __init__(self, reading: Reading, stops: Sequence[str], includes_stop: bool) -> None:
        self.parser = reading.parser()
        self.scanner = StopScanner(stops, includes_stop)
        self.has_ended = False  # before the model has
        self._reading = reading
        self._calls = 0
        # From the first part on that must pass a check, all wait for the end: a client would act on them.
        self._held: list[Part] | None = None if reading.constraint.answer_check is None else []

    def push(self, text: str, may_stop: bool) -> list[Part]:
        return self._released(list(self._filtered(self.parser.push(text), may_stop)))

    def finish(self) -> list[Part]:
        parts = [] if self.has_ended else list(self._filtered(self.parser.finish(), True))
        parts = self._released([*parts, Content(self.scanner.flush())])
        return merged([*parts, *(self._held or ())])

    def unchecked(self, reason: FinishReason) -> list[tuple[Schema, str]]:
        """After `finish`: each JSON text that must still be checked, behind its schema."""
        constraint, parts = self._reading.constraint, merged(self._held or ())
        is_cut_off = reason == "length" or self.scanner.stopped
        if is_cut_off and parts and isinstance(parts[-1], Arguments) and as_json(parts[-1].text) is None:
            parts.pop()  # it is no JSON, so no client will run it
        pairs = [
            (constraint.call_checks[call.name], arguments.text)
            for call, arguments in pairwise(parts)
            if isinstance(call, Call)
            and isinstance(arguments, Arguments)
            and call.name in constraint.call_checks
        ]
        if constraint.answer_check is not None and not (self._calls or is_cut_off):
            pairs.append((constraint.answer_check, "".join(p.text for p in parts if isinstance(p, Content))))
        return pairs

    def _filtered(self, parts: list[Part], may_stop: bool) -> Iterator[Part]:
        for part in parts:
            if isinstance(part, Content):
                part = Content(self.scanner.push(part.text, may_stop))
            elif isinstance(part, Call):
                yield Content(self.scanner.flush())
                self._calls += 1
                if self._reading.one_call and self._calls > 1:
                    self.has_ended = True
                    return
            if self._reading.shows_thinking or not isinstance(part, Reasoning):
                yield part
            if self.scanner.stopped:
                self.has_ended = True
                return

    def _released(self, parts: list[Part]) -> list[Part]:
        if self._held is None and not self._reading.constraint.call_checks:
            return parts
        released = []
        for part in parts:
            if (
                self._held is None
                and isinstance(part, Call)
                and part.name in self._reading.constraint.call_checks
            ):
                self._held = []
            if self._held is None or isinstance(part, Reasoning):
                released.append(part)
            else:
                self._held[-1:] = merged([*self._held[-1:], part])
        return released
