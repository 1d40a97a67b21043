"""What `generate` and `chat` return."""

from dataclasses import dataclass


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # None for a token that is not among the top logprobs that were asked for
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None  # this and `logprobs` only if SamplingParams.logprobs is set
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None  # "stop" or "length"
    stop_reason: int | str | None  # the entry of `stop` or `stop_token_ids` that ended it


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
