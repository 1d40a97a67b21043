"""Checks a request against the model, and turns it into jobs."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from random import Random

from xpu_llm.engine.messages import Job
from xpu_llm.engine.supervisor import Supervisor
from xpu_llm.serving.chat_style import ChatStyle
from xpu_llm.serving.choice import Choice
from xpu_llm.serving.conversation import Conversation
from xpu_llm.serving.defaults import GenerationDefaults
from xpu_llm.serving.errors import ApiError, context_exceeded
from xpu_llm.serving.generation import Generation
from xpu_llm.serving.protocol import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    SamplingFields,
)
from xpu_llm.serving.tokenizer import Prompt, Tokenizer
from xpu_llm.spec.devices import Card
from xpu_llm.spec.run import Sampling

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


@dataclass(frozen=True)
class ServedModel:
    names: list[str]
    vocab_size: int
    weight_bytes_per_token: int
    kv_bytes_per_token: int
    card: Card | None
    planned_bytes: Mapping[str, int]  # on the "host" and, with a card, on the "device"
    tokenizer: Tokenizer
    style: ChatStyle
    defaults: GenerationDefaults
    engine: Supervisor
    seeds: Random  # for requests that bring none

    @property
    def context(self) -> int:
        """A restart with less memory may shorten it."""
        return self.engine.jobs.limits.max_model_len

    def completion(self, request: CompletionRequest) -> Generation:
        if len(request.prompt) * request.n > MAX_CHOICES:
            raise ApiError(f"Prompts times n must be at most {MAX_CHOICES}.", param="prompt")
        choices: list[Choice] = []
        grammar = request.output_grammar()
        for given in request.prompt:
            if isinstance(given, str):
                prompt = self.tokenizer.encode(given, request.add_special_tokens, self.context)
            else:
                prompt = Prompt(given)
            max_tokens = self._max_tokens(prompt, request.max_tokens, _COMPLETION_TOKENS, "prompt")
            for job in self._jobs(request, prompt, max_tokens, request.logprobs):
                job.scores_prompt = request.echo and request.logprobs is not None
                job.grammar = grammar
                choices.append(Choice(len(choices), prompt, job, request, self.tokenizer, echo=request.echo))
        return Generation(self.engine, choices, request.n)

    def chat_prompt(self, conversation: Conversation) -> Prompt:
        return self.style.template.prompt(conversation, self.context)

    def chat(self, request: ChatRequest, cut_to_fit: bool) -> Generation:
        prompt = self.chat_prompt(request)
        asked, default = request.max_completion_tokens or request.max_tokens, self.defaults.max_tokens
        if cut_to_fit:
            asked, default = None, asked or default
        max_tokens = self._max_tokens(prompt, asked, default or self.context, "messages")
        reading = self.style.reading(request, prompt)
        choices: list[Choice] = []
        for job in self._jobs(
            request, prompt, max_tokens, request.top_logprobs if request.logprobs else None
        ):
            job.grammar, job.grammar_after = reading.grammar, reading.grammar_after
            choices.append(Choice(len(choices), prompt, job, request, self.tokenizer, reading=reading))
        return Generation(self.engine, choices, request.n)

    def continuation(self, request: CompletionRequest, prompt: Prompt, scores_prompt: bool) -> Generation:
        """For a caller in this process: the text is the reply's alone, and may fill the context."""
        max_tokens = self._max_tokens(prompt, request.max_tokens, self.context, "prompt")
        jobs = self._jobs(request, prompt, max_tokens, request.logprobs)
        jobs[0].scores_prompt = scores_prompt
        choices = [Choice(index, prompt, job, request, self.tokenizer) for index, job in enumerate(jobs)]
        return Generation(self.engine, choices, request.n)

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        if (stray := next((token for token in tokens if not 0 <= token < self.vocab_size), None)) is not None:
            raise ApiError(
                f"Token id {stray} in {param} is outside the vocabulary, 0 to {self.vocab_size - 1}.",
                param=param,
            )

    def _max_tokens(self, prompt: Prompt, asked: int | None, default: int, param: str) -> int:
        length = len(prompt.token_ids)
        if length == 0:
            raise ApiError("The prompt is empty.", param=param)
        if asked is None and length >= self.context:
            raise context_exceeded(
                self.context, f"the prompt has {length} tokens, which leaves none to reply", param
            )
        if asked is not None and length + asked > self.context:
            detail = (
                f"you requested {length + asked} tokens ({length} in the {param}, {asked} in the completion)"
            )
            raise context_exceeded(self.context, detail, param)
        return min(default, self.context - length) if asked is None else asked

    def _jobs(
        self, request: GenerationRequest, prompt: Prompt, max_tokens: int, alternatives: int | None
    ) -> list[Job]:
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
        settings["top_k"] = max(settings["top_k"], 0)
        seed = self.seeds.getrandbits(64) if request.seed is None else request.seed
        samplings = (Sampling(**settings, seed=(seed + index) % (1 << 64)) for index in range(request.n))
        token_ids = array("i", prompt.token_ids)  # a tenth of a list's size, which counts in a long queue
        bias, least = request.logit_bias, request.min_tokens
        return [
            Job(token_ids, max_tokens, sampling, stop_tokens, alternatives, logit_bias=bias, min_tokens=least)
            for sampling in samplings
        ]
