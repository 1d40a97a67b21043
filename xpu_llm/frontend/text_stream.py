"""From tokens to text that is safe to send: whole characters, and no part of a stop string."""

from collections.abc import Sequence

import tokenizers
from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 6
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """A character whose last bytes never come is dropped."""

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, skip_special_tokens: bool, after: Sequence[int] = ()
    ) -> None:
        """`after` is the text that this one continues: some tokenizers drop a space that comes first."""
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        context = list(after[-_CONTEXT_TOKENS:])
        while context and _INCOMPLETE in tokenizer.decode(context, skip_special_tokens=skip_special_tokens):
            del context[0]
        self._stream = DecodeStream(context, skip_special_tokens=skip_special_tokens)
        self._unsent: list[int] = []

    @property
    def is_at_a_character(self) -> bool:
        return not self._unsent

    def push(self, token: int) -> str:
        self._unsent.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:
            # A byte-fallback decoder garbles a whole run of bytes if one is wrong, those already
            # sent too, and the stream then refuses to go on. It has no exception type of its own.
            text = self._tokenizer.decode(self._unsent, skip_special_tokens=self._skip_special_tokens)
            self._stream = DecodeStream([token], skip_special_tokens=self._skip_special_tokens)
        if text:
            self._unsent.clear()
        return text or ""

    def flush(self) -> str:
        """The whole characters that came in one token with the start of an incomplete one."""
        text: str = self._tokenizer.decode(self._unsent, skip_special_tokens=self._skip_special_tokens)
        return text.rstrip(_INCOMPLETE)


class StopScanner:
    def __init__(self, stops: Sequence[str], includes_match: bool = False) -> None:
        self._includes_match = includes_match
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.match: str | None = None

    @property
    def stopped(self) -> bool:
        return self.match is not None

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that can no longer become part of a stop string."""
        if not self._stops:
            return text
        seen, text, self._held = len(self._held), self._held + text, ""
        found = ((stop, text.find(stop, max(0, seen - len(stop) + 1))) for stop in self._stops if may_stop)
        # The match that ends first wins, since that does not depend on how the text was cut.
        if matches := [(at + len(stop), at) for stop, at in found if at >= 0]:
            end, start = min(matches)
            self.match = text[start:end]
            return text[: end if self._includes_match else start]
        safe = next(at for at in range(len(text) + 1) if at == len(text) or self._may_start(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_start(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
