"""The grammars of the requests that run or are about to. They are compiled beside the step loop."""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from llguidance import LLTokenizer

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import format_bytes
from xpu_llm.engine.grammar import Grammar, grammar_tokenizer
from xpu_llm.engine.grammar_trial import noted_bytes, own_memory_bytes
from xpu_llm.ipc.messages import EngineRequest, Vocabulary
from xpu_llm.memory.reserves import GRAMMAR_BYTES, SPARE_GRAMMAR_BYTES, grammar_allowance_bytes

_WAIT_SECONDS = 0.005  # an arrival waits no longer


class OpenGrammars:
    def __init__(self, limits: Limits) -> None:
        self.compiled: dict[int, Grammar] = {}  # all by request
        self.compiling: dict[int, Future[Grammar]] = {}
        self._sizes: dict[int, int] = {}
        self._allowance_bytes = grammar_allowance_bytes(limits)
        self._tokenizer: LLTokenizer | None = None
        self._thread = ThreadPoolExecutor(1, "grammars")

    def learn(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = grammar_tokenizer(vocabulary)

    def start(
        self, request_id: int, request: EngineRequest, reply: Sequence[int], is_low_priority: bool
    ) -> bool:
        """Whether it is under way. A large one waits until others have left it room, or it is alone."""
        if request_id not in self._sizes:
            size = max(GRAMMAR_BYTES, noted_bytes(request.grammar or ""))
            # A preempted request keeps its grammar, so those that make way for others leave them some room.
            room = self._allowance_bytes - SPARE_GRAMMAR_BYTES * is_low_priority
            if self._sizes and sum(self._sizes.values()) + size > room:
                return False
            self._sizes[request_id] = size
            self.compiling[request_id] = self._thread.submit(self._compile, request, reply)
        return True

    def take_finished(self) -> Iterator[tuple[int, str | None]]:
        """The requests whose compiling has ended since the last call, each with its error."""
        for request_id in [id for id, future in self.compiling.items() if future.done()]:
            future = self.compiling.pop(request_id)
            if (fault := future.exception()) is not None:
                yield request_id, f"The grammar could not be compiled: {fault}"
            else:
                self.compiled[request_id] = grammar = future.result()
                yield request_id, grammar.error

    def advance(self, request_id: int, tokens: Sequence[int]) -> Grammar:
        """A matcher grows with its reply, by much only if the grammar is large or ambiguous."""
        grammar, before = self.compiled[request_id], own_memory_bytes()
        grammar.advance(tokens)
        growth, grammar.grown_bytes = own_memory_bytes() - before + grammar.grown_bytes, 0
        if growth > 0 and not self.compiling:  # or it may be the other thread's
            self._sizes[request_id] += growth
            is_large = self._sizes[request_id] > SPARE_GRAMMAR_BYTES
            if is_large and sum(self._sizes.values()) > self._allowance_bytes:
                grammar.fail(f"the grammars in use need more than {format_bytes(self._allowance_bytes)}.")
        return grammar

    def wait_briefly(self) -> None:
        wait(self.compiling.values(), _WAIT_SECONDS, FIRST_COMPLETED)

    def drop(self, request_id: int) -> None:
        self._sizes.pop(request_id, None)
        self.compiled.pop(request_id, None)
        if (future := self.compiling.pop(request_id, None)) is not None:
            future.cancel()

    def _compile(self, request: EngineRequest, reply: Sequence[int]) -> Grammar:
        if self._tokenizer is None:
            raise LookupError("this engine has no vocabulary.")
        return Grammar(self._tokenizer, request, reply)
