"""Checks a request against the model, and turns it into the engine's requests."""

import sys
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from random import Random

from msgspec import structs

from xpu_llm.base.sampling import Sampling
from xpu_llm.base.sizes import format_bytes
from xpu_llm.frontend.chat.style import ChatStyle, Reading
from xpu_llm.frontend.choice import Choice
from xpu_llm.frontend.control_tokens import ChatText
from xpu_llm.frontend.defaults import GenerationDefaults
from xpu_llm.frontend.errors import ApiError, context_exceeded
from xpu_llm.frontend.generation import Generation
from xpu_llm.frontend.images.numbering import with_numbers
from xpu_llm.frontend.images.pictures import Picture
from xpu_llm.frontend.images.prompts import ImagePrompts, PicturedPrompt
from xpu_llm.frontend.images.tiles import SharedTiles
from xpu_llm.frontend.protocol.conversation import Conversation
from xpu_llm.frontend.protocol.media import Media
from xpu_llm.frontend.protocol.requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    SamplingFields,
)
from xpu_llm.frontend.structured_output.constraints import answer_constraint
from xpu_llm.frontend.tokenizer import Prompt, Tokenizer
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.memory.images import tiles_bytes
from xpu_llm.spec.devices import Gpu
from xpu_llm.supervisor.supervisor import Supervisor

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_LONG_TOKEN_CHARACTERS = 8
_CHOICE_BYTES = 4 << 10  # with its parser and detokenizer


@dataclass(frozen=True)
class ServedModel:
    names: list[str]
    vocab_size: int
    weight_bytes_per_token: int
    kv_bytes_per_token: int
    gpu: Gpu | None
    planned_bytes: Mapping[str, int]  # on the "host" and, with a GPU, on the "device"
    tokenizer: Tokenizer
    style: ChatStyle
    defaults: GenerationDefaults
    engine: Supervisor
    seeds: Random  # for requests that bring none
    adapters: Sequence[str | None] = ()  # as `AdapterSpec` names them
    images: ImagePrompts | None = None
    why_no_images: str | None = None  # if the model has a tower
    source: str = ""  # what --model was

    @property
    def media(self) -> Media:
        return Media(self.images is not None, self.why_no_images)

    @property
    def context(self) -> int:
        """A restart with less memory may shorten it."""
        return self.engine.requests.limits.max_model_len

    @property
    def all_names(self) -> list[str]:
        return [*self.names, *filter(None, self.adapters)]

    def adapter_for(self, name: str | None) -> int | None:
        wanted = name if name in self.adapters else None
        return self.adapters.index(wanted) if wanted in self.adapters else None

    def completion(self, request: CompletionRequest) -> Generation:
        if len(request.prompt) * request.n > MAX_CHOICES:
            raise ApiError(f"Prompts times n must be at most {MAX_CHOICES}.", param="prompt")
        choices: list[Choice] = []
        reading, held_bytes = Reading(answer_constraint(request)), 0
        for index, given in enumerate(request.prompt):
            if isinstance(given, str):
                prompt = self.tokenizer.encode(given, request.add_special_tokens, self.context)
            else:
                prompt = Prompt(given)
            max_tokens = self._max_tokens(prompt, request.max_tokens, _COMPLETION_TOKENS, "prompt")
            requests = self._requests(request, prompt, max_tokens, request.logprobs, reading)
            echoed = replace(prompt, token_ids=requests[0].prompt) if request.echo else None
            held_bytes += _deep_bytes([requests[0].prompt if index else (), vars(echoed) if echoed else ()])
            for engine_request in requests:
                engine_request.scores_prompt = request.echo and request.logprobs is not None
                choices.append(Choice(len(choices), engine_request, request, self.tokenizer, reading, echoed))
        return self._generation(request, reading, choices, held_bytes)

    def chat_prompt(self, conversation: Conversation) -> Prompt:
        return self._chat_prompt(conversation)[0]

    def chat_tokens(self, conversation: Conversation) -> "array[int]":
        """However many they are. Images are measured, and not decoded."""
        text, pictures = self._chat_text(*self._gathered(conversation))
        tokens = self.tokenizer.encode_any_length(text, conversation.add_special_tokens)
        return self.images.expanded(tokens, pictures)[0] if self.images and pictures else tokens

    def chat(self, request: ChatRequest) -> Generation:
        constraint = self.style.constraint(request)
        prompt, masked = self._chat_prompt(request, self.style.opening(request))
        default = self.defaults.max_tokens or self.context
        max_tokens = self._max_tokens(prompt, request.max_tokens, default, "messages")
        reading = self.style.reading(request, constraint, masked)
        requests = self._requests(
            request, prompt, max_tokens, request.top_logprobs if request.logprobs else None, reading
        )
        choices = [
            Choice(index, engine_request, request, self.tokenizer, reading)
            for index, engine_request in enumerate(requests)
        ]
        return self._generation(request, reading, choices, tiles=self._tiles(prompt, requests))

    def continuation(self, request: CompletionRequest, prompt: Prompt, scores_prompt: bool) -> Generation:
        """For a caller in this process: the text is the reply's alone, and may fill the context."""
        max_tokens = self._max_tokens(prompt, request.max_tokens, self.context, "prompt")
        requests = self._requests(
            request, prompt, max_tokens, request.logprobs, reading := Reading(answer_constraint(request))
        )
        requests[0].scores_prompt = scores_prompt
        choices = [
            Choice(index, engine_request, request, self.tokenizer, reading)
            for index, engine_request in enumerate(requests)
        ]
        return Generation(self.engine, choices, request.n, tiles=self._tiles(prompt, requests))

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        if (stray := next((token for token in tokens if not 0 <= token < self.vocab_size), None)) is not None:
            raise ApiError(
                f"Token id {stray} in {param} is outside the vocabulary, 0 to {self.vocab_size - 1}.",
                param=param,
            )

    def _chat_prompt(self, conversation: Conversation, opening: str = "") -> tuple[Prompt, str]:
        """And its masked text. Rendering makes several copies, so what cannot fit is refused before."""
        conversation, pictures = self._gathered(conversation)
        for message in conversation.messages:
            if len(message.content) > _LONG_TOKEN_CHARACTERS * self.context:
                self.tokenizer.reject_if_far_too_long(message.content, self.context)
        text, pictures = self._chat_text(conversation, pictures)
        text = ChatText(text.text + opening, text.masked + opening)
        prompt = self.tokenizer.encode(text, conversation.add_special_tokens, self.context)
        if self.images and pictures:
            token_ids, placed = self.images.expanded(prompt.token_ids, pictures)
            prompt = PicturedPrompt(token_ids, prompt.text, pictures=placed)
        return prompt, text.masked

    def _gathered(self, conversation: Conversation) -> tuple[Conversation, Sequence[Picture]]:
        conversation, given = with_numbers(conversation, self.media)
        return conversation, self.images.gather(given) if self.images and given else ()

    def _chat_text(
        self, conversation: Conversation, pictures: Sequence[Picture]
    ) -> tuple[ChatText, Sequence[Picture]]:
        text = self.style.template.text(conversation)
        return self.images.written(text, pictures) if self.images and pictures else (text, ())

    def _tiles(self, prompt: Prompt, requests: Sequence[EngineRequest]) -> SharedTiles | None:
        if not (isinstance(prompt, PicturedPrompt) and prompt.pictures):
            return None
        room_bytes = tiles_bytes(self.engine.requests.limits)
        if (tiles := SharedTiles(prompt.pictures, requests, room_bytes)).bytes > room_bytes:
            detail = f"its images take {format_bytes(tiles.bytes)}, and it holds {format_bytes(room_bytes)}"
            raise context_exceeded(self.context, detail, "messages")
        return tiles

    def _generation(
        self,
        request: GenerationRequest,
        reading: Reading,
        choices: list[Choice],
        held_bytes: int = 0,
        tiles: SharedTiles | None = None,
    ) -> Generation:
        kept = request.stop, request.stop_token_ids, [vars(tool) for tool in reading.tools]
        held_bytes += _deep_bytes([kept, reading.constraint.answer_check]) + _CHOICE_BYTES * (
            len(choices) - 1
        )
        return Generation(self.engine, choices, request.n, held_bytes, tiles)

    def _max_tokens(self, prompt: Prompt, asked: int | None, default: int, param: str) -> int:
        """What is asked for is a cap: agents send the same with a prompt of any length."""
        length = len(prompt.token_ids)
        if length == 0:
            raise ApiError("The prompt is empty.", param=param)
        if length + (asked != 0) > self.context:
            detail = f"the prompt has {length} tokens, which leaves none to reply"
            raise context_exceeded(self.context, detail, param)
        room = min(self.context - length, self.defaults.most_tokens or self.context)
        return min(default if asked is None else asked, room)

    def _requests(
        self,
        request: GenerationRequest,
        prompt: Prompt,
        max_tokens: int,
        top_logprobs: int | None,
        reading: Reading,
    ) -> list[EngineRequest]:
        self.check_tokens(prompt.token_ids, "prompt")
        self.check_tokens(request.stop_token_ids, "stop_token_ids")
        self.check_tokens(request.logit_bias, "logit_bias")
        if request.min_tokens > max_tokens:
            message = f"min_tokens is {request.min_tokens}, but the reply may have only {max_tokens} tokens."
            raise ApiError(message, param="min_tokens")
        stop_tokens = frozenset(request.stop_token_ids)
        if not request.ignore_eos:
            stop_tokens |= self.defaults.end_tokens | {t for t in [self.tokenizer.end_token] if t is not None}
        given = request.model_dump(include=set(SamplingFields.model_fields), exclude_unset=True)
        settings = self.defaults.sampling | given
        seed = self.seeds.getrandbits(64) if request.seed is None else request.seed
        samplings = (Sampling(**settings, seed=(seed + index) % (1 << 64)) for index in range(request.n))
        token_ids = array("i", prompt.token_ids)  # a tenth of a list's size, which counts in a long queue
        salt = request.cache_salt
        engine_request = EngineRequest(
            token_ids,
            max_tokens,
            stop_tokens=stop_tokens,
            top_logprobs=top_logprobs,
            logit_bias=request.logit_bias,
            min_tokens=request.min_tokens,
            repeat_last_n=None if request.repeat_last_n < 0 else request.repeat_last_n,
            grammar=reading.constraint.grammar,
            grammar_after=reading.grammar_after,
            cache_salt=sha256(salt.encode(errors="surrogatepass")).digest() if salt else b"",
            adapter=self.adapter_for(request.model),
        )
        return [structs.replace(engine_request, sampling=sampling) for sampling in samplings]


def _deep_bytes(value: object) -> int:
    if isinstance(value, dict):
        return sys.getsizeof(value) + sum(map(_deep_bytes, [*value, *value.values()]))
    return sys.getsizeof(value) + (sum(map(_deep_bytes, value)) if isinstance(value, list | tuple) else 0)
