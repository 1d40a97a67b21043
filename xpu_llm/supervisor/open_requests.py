"""The server's record of every unfinished request, from which any engine process can carry on.

Each request gets exactly one last update, unless it is aborted. No I/O happens here.
"""

import itertools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from xpu_llm.base.run import Limits
from xpu_llm.ipc.messages import Abort, EngineOutput, EngineRequest, Failed, Submit
from xpu_llm.memory.images import tiles_bytes

Listener = Callable[[EngineOutput], None]

# A failure adds to the blame of the requests that were running. One at the limit runs alone, and fails
# if the engine fails then too. A signal from outside is hardly ever a request's fault, so it counts less.
_BLAME_LIMIT = 4
_BLAME_FOR_CRASH, _BLAME_FOR_SIGNAL = 2, 1
# So many new tokens clear a request. One is too few after a crash: decoding may be what crashes.
_TOKENS_AFTER_CRASH, _TOKENS_AFTER_SIGNAL = 4, 1
# What takes as much memory in the queue as a prompt's token. A small grammar is within a request's own share.
_GRAMMAR_BYTES_PER_TOKEN, _SMALL_GRAMMAR_BYTES = 5, 1024
_TOKENS_PER_BIAS = 16


def _size_in_tokens(request: EngineRequest) -> int:
    grammar_bytes = max(0, len(request.grammar or "") - _SMALL_GRAMMAR_BYTES)
    return (
        len(request.prompt)
        + grammar_bytes // _GRAMMAR_BYTES_PER_TOKEN
        + _TOKENS_PER_BIAS * len(request.logit_bias)
    )


def _tiles_bytes(request: EngineRequest) -> int:
    """By their sizes, since they get their pixels only once there is room."""
    return sum(3 * tile.width * tile.height for tile in request.images)


@dataclass(eq=False)
class _OpenRequest:
    id: int
    request: EngineRequest
    listener: Listener
    reply: "array[int]" = field(default_factory=lambda: array("i"))
    scored: int = 0
    reused_tokens: int | None = None
    blame: int = 0
    cleared_at: int = 0  # a length of the reply
    submission: int | None = None  # its id in the engine; these rise in the order in which requests will run


class OpenRequests:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.on_added: Callable[[], None] = lambda: None
        self.is_held = False  # then new requests wait, so that the engine can finish and make room
        self._ids = itertools.count()
        self._open: dict[int, _OpenRequest] = {}  # oldest first
        self._submitted: dict[int, _OpenRequest] = {}
        self._send: Callable[[Submit | Abort], None] | None = None
        self._on_trial: _OpenRequest | None = None

    def __len__(self) -> int:
        return len(self._open)

    @property
    def submitted(self) -> int:
        """How many the engine has."""
        return len(self._submitted)

    @property
    def free_places(self) -> int:
        return self.limits.max_num_seqs + self.limits.max_queued_requests - len(self)

    def has_room_for(self, requests: Sequence[EngineRequest]) -> bool:
        """An idle server takes any request, or one with very many choices could never be served."""
        everyone = [*(entry.request for entry in self._open.values()), *requests]
        queued_tokens = sum(map(_size_in_tokens, everyone[self.limits.max_num_seqs :]))
        if any(request.images for request in requests):
            held = sum(_tiles_bytes(entry.request) for entry in self._open.values())
            if held and held + sum(map(_tiles_bytes, requests)) > tiles_bytes(self.limits):
                return False
        return not self._open or (
            len(requests) <= self.free_places and queued_tokens <= self.limits.queued_tokens
        )

    def add(self, request: EngineRequest, listener: Listener) -> int:
        entry = _OpenRequest(next(self._ids), request, listener)
        self._open[entry.id] = entry
        if self._send is not None and self._on_trial is None and not self.is_held:
            self._submit(entry, request.max_tokens)
        self.on_added()
        return entry.id

    def hold(self, is_held: bool) -> None:
        was_held, self.is_held = self.is_held, is_held
        if was_held and not is_held and self._send is not None and self._on_trial is None:
            for entry in [entry for entry in self._open.values() if entry.submission is None]:
                self._submit(entry, entry.request.max_tokens)

    def abort(self, request_id: int) -> None:
        """One that has ended already is no error."""
        if (entry := self._open.pop(request_id, None)) is not None and entry.submission is not None:
            assert self._send is not None
            self._send(Abort(entry.submission))
            self._withdraw(entry)
            self._after_trial(entry)

    def extend(self, request_id: int, tokens: Sequence[int]) -> None:
        """Goes on as if the engine had chosen these next. They must leave room for one more."""
        entry = self._open[request_id]
        entry.reply.extend(tokens)
        entry.blame = 0
        if entry.submission is not None:
            assert self._send is not None
            self._send(Abort(entry.submission))
            self._withdraw(entry)
            if entry is self._on_trial:
                self._after_trial(entry)
            else:
                self._submit(entry, entry.request.max_tokens)

    def fail_all(self, reason: str) -> None:
        self._detach()
        for entry in list(self._open.values()):
            self._fail(entry, reason)

    def engine_ready(self, send: Callable[[Submit | Abort], None], limits: Limits) -> None:
        self._send, self.limits = send, limits
        self._dispatch()

    def deliver(self, output: EngineOutput) -> None:
        if (entry := self._submitted.get(output.request_id)) is None:
            return
        entry.reply.extend(token.id for token in output.generated)
        entry.scored += len(output.scored)
        if entry.reused_tokens is None:
            entry.reused_tokens = output.reused_tokens
        if len(entry.reply) >= entry.cleared_at:
            entry.blame = 0
        left_engine = bool(output.finish_reason or output.error)
        cut_short = output.finish_reason == "length" and len(entry.reply) < entry.request.max_tokens
        if left_engine:
            self._withdraw(entry)
        if cut_short:
            output.finish_reason = None
        elif left_engine:
            del self._open[entry.id]
        output.request_id, output.reused_tokens = entry.id, entry.reused_tokens
        entry.listener(output)
        if cut_short and entry is not self._on_trial:
            self._outgrown(entry)
        if left_engine:
            self._after_trial(entry)

    def engine_unloaded(self) -> None:
        self._detach()
        self.is_held = False

    def engine_lost(self, failure: Failed, newest_request: int) -> None:
        submitted = list(self._submitted.values())
        running = [entry for id, entry in self._submitted.items() if id <= newest_request] or submitted
        self._detach()
        for entry in running:
            entry.blame += _BLAME_FOR_SIGNAL if failure.from_outside else _BLAME_FOR_CRASH
            clearing = _TOKENS_AFTER_SIGNAL if failure.from_outside else _TOKENS_AFTER_CRASH
            entry.cleared_at = len(entry.reply) + clearing
        if len(submitted) == 1 and submitted[0].blame >= _BLAME_LIMIT:
            for entry in self._open.values():
                entry.blame = 0
            reason = f"This request made the engine fail again when it ran alone. {failure.reason}"
            self._fail(submitted[0], reason)

    def _dispatch(self) -> None:
        """Fills an empty engine: with the oldest suspect, or if there is none, with every request."""
        while self._send is not None and self._on_trial is None:
            suspect = next((entry for entry in self._open.values() if entry.blame >= _BLAME_LIMIT), None)
            if suspect is None:
                for entry in list(self._open.values()):
                    self._submit(entry, entry.request.max_tokens)
                return
            self._submit(suspect, min(suspect.request.max_tokens, suspect.cleared_at))
            if suspect.submission is not None:
                self._on_trial = suspect

    def _after_trial(self, entry: _OpenRequest) -> None:
        if entry is self._on_trial:
            self._on_trial = None
            self._dispatch()

    def _submit(self, entry: _OpenRequest, max_tokens: int) -> None:
        # After a restart with less memory, the context may be shorter than the one it was checked against.
        room = self.limits.max_model_len - len(entry.request.prompt)
        if room < min(max_tokens, len(entry.reply) + 1):
            self._outgrown(entry)
        elif self._send is not None and entry.id in self._open:
            entry.submission = next(self._ids)
            self._submitted[entry.submission] = entry
            request = replace(entry.request, max_tokens=min(max_tokens, room))
            self._send(Submit(entry.submission, request, entry.reply, entry.scored))

    def _outgrown(self, entry: _OpenRequest) -> None:
        self._fail(
            entry,
            "The server is out of memory for this request: another program took some, and the maximum "
            f"context length is now {self.limits.max_model_len} tokens.",
        )

    def _fail(self, entry: _OpenRequest, reason: str) -> None:
        if self._open.pop(entry.id, None) is not None:
            entry.listener(EngineOutput(entry.id, error=reason))

    def _withdraw(self, entry: _OpenRequest) -> None:
        assert entry.submission is not None
        del self._submitted[entry.submission]
        entry.submission = None

    def _detach(self) -> None:
        self._send = self._on_trial = None
        for entry in list(self._submitted.values()):
            self._withdraw(entry)
