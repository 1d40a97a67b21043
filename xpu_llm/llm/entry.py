"""`LLM`: what `serve` does, without HTTP."""

import copy
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from tqdm.auto import tqdm

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.float_tensors import Floats
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.pooling.batch import Batch
from xpu_llm.frontend.pooling.model import what_it_does
from xpu_llm.frontend.pooling.protocol import EmbeddingRequest, ScoreRequest
from xpu_llm.frontend.protocol.conversation import Conversation
from xpu_llm.frontend.tokenizer import Prompt
from xpu_llm.launch.settings.args import PlanArgs, ServerArgs
from xpu_llm.launch.settings.flag import flags_of, from_keywords
from xpu_llm.launch.start import checked_plan
from xpu_llm.llm.batch import Order, run_orders
from xpu_llm.llm.engine_args import EngineArgs
from xpu_llm.llm.engine_thread import EngineThread
from xpu_llm.llm.lora import LoRARequest, adapter_name
from xpu_llm.llm.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from xpu_llm.llm.pooling import PoolingParams, request_fields, run_batch, text_or_tokens
from xpu_llm.llm.sampling_params import SamplingParams, request_for, validated

_Params = SamplingParams | Sequence[SamplingParams] | None
_Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model in an engine process of its own, which is planned first and restarted if it fails.

    The settings are the flags of `xpu-llm serve`, as in `LLM(name, load_in_low_bit="rot4")`.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, use_tqdm_on_load: bool = True, **settings: Any
    ) -> None:
        if unknown := settings.keys() & {"host", "port", "api_key", "shutdown_timeout", *flags_of(PlanArgs)}:
            raise InputError(f"LLM does not take {', '.join(sorted(unknown))}, which only a command has.")
        args = from_keywords(ServerArgs, settings | {"model": model})
        checked = checked_plan(args)
        print(*checked.summary, sep="\n", file=sys.stderr)
        with tqdm(
            desc="Loading the weights", total=100, unit="%", leave=False, disable=not use_tqdm_on_load
        ) as bar:
            self._engine = EngineThread(args, checked, lambda share: _show(bar, share))
            weakref.finalize(self, self._engine.close)
            try:
                self._model, self._pooling = self._engine.ready.result()
            except BaseException:
                self.close()
                raise
        self._request_ids = itertools.count()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: Any,
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
    ) -> list[RequestOutput]:
        """One result per prompt, in order.

        A prompt is a string, a list of token ids, or a dict with "prompt" or "prompt_token_ids".
        """
        return self._run(_listed(prompts), self._read_prompt, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """For a conversation or a list of them, through the model's chat template.

        As in vLLM, a tool call stays in the reply's text, in the model's own form.
        """
        fields = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }

        def read(conversation: Any) -> Prompt:
            return self._model.chat_prompt(validated(Conversation, fields | {"messages": conversation}))

        is_many = isinstance(messages, list | tuple) and all(isinstance(m, list | tuple) for m in messages)
        return self._run(messages if is_many else [messages], read, sampling_params, lora_request, use_tqdm)

    def embed(
        self,
        prompts: Any,
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """One vector per prompt, in order. The prompts are as for `generate`."""
        if self._pooling is None or self._pooling.spec.is_cross_encoder:
            raise self._wrong_model()
        inputs = []
        for index, given in enumerate(_listed(prompts)):
            with _as_input_error(f"Prompt {index}: "):
                inputs.append(text_or_tokens(given))
        if not inputs:
            return []
        fields = request_fields(pooling_params, truncate_prompt_tokens, tokenization_kwargs)
        with _as_input_error():
            batch = self._pooling.embedding(validated(EmbeddingRequest, fields | {"input": inputs}))
        return [
            EmbeddingRequestOutput(self._next_id(), EmbeddingOutput(vector.tolist()), one.token_ids.tolist())
            for vector, one in zip(self._pool(batch, use_tqdm), batch.inputs, strict=True)
        ]

    def score(
        self,
        text_1: str | Sequence[str],
        text_2: str | Sequence[str],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        instruction: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """One score per document of `text_2`, against one query or against a query for each."""
        if self._pooling is None:
            raise self._wrong_model()
        if not (documents := _listed(text_2)):
            return []
        fields = request_fields(pooling_params, truncate_prompt_tokens, tokenization_kwargs)
        fields |= {"queries": _listed(text_1), "documents": documents, "instruction": instruction}
        request = validated(ScoreRequest, fields)
        with _as_input_error():
            batch = self._pooling.scoring(request, request.queries)
        scores = self._pooling.scores(self._pool(batch, use_tqdm), len(documents))
        return [
            ScoringRequestOutput(self._next_id(), ScoringOutput(score), one.token_ids.tolist())
            for score, one in zip(scores, batch.inputs, strict=False)
        ]

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer. A copy, since truncating with it would change later prompts."""
        return copy.deepcopy(self._model.tokenizer.pretrained)

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without any gets: the model's generation_config.json over vLLM's defaults."""
        defaults = self._model.defaults
        return SamplingParams(
            **defaults.sampling, max_tokens=defaults.max_tokens or SamplingParams.max_tokens
        )

    def close(self) -> None:
        """Ends the engine and frees its memory. Deleting the object or ending the program does too."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next_id(self) -> str:
        return str(next(self._request_ids))

    def _wrong_model(self) -> InputError:
        spec = self._pooling.spec if self._pooling else None
        return InputError(what_it_does(spec, "generate or chat", "embed", "score", 'runner="pooling"'))

    def _read_prompt(self, given: Any) -> Prompt:
        if isinstance(given := text_or_tokens(given), str):
            return self._model.tokenizer.encode(given, True, self._model.context)
        return Prompt(given)

    def _run(
        self,
        inputs: Sequence[Any],
        read: Callable[[Any], Prompt],
        params: _Params,
        adapters: _Adapters,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        if self._pooling is not None:
            raise self._wrong_model()
        each = _for_each(self.get_default_sampling_params() if params is None else params, len(inputs))
        if len(each) != len(inputs) or not all(isinstance(one, SamplingParams) for one in each):
            raise InputError(
                f"sampling_params must be a SamplingParams, or one for each of the {len(inputs)} prompts."
            )
        names = [adapter_name(one, self._model.adapters) for one in _for_each(adapters, len(inputs))]
        if len(names) != len(inputs):
            raise InputError(
                f"lora_request must be a LoRARequest, or one for each of the {len(inputs)} prompts."
            )
        # All are checked before any runs, so that a bad one does not waste the work on the others.
        orders = []
        for index, (given, one, name) in enumerate(zip(inputs, each, names, strict=True)):
            with _as_input_error(f"Prompt {index}: "):
                prompt = read(given)
                generation = self._model.continuation(
                    request_for(one, name), prompt, one.prompt_logprobs is not None
                )
            orders.append(Order(self._next_id(), prompt, one, generation))
        with tqdm(desc="Processed prompts", total=len(orders), disable=not use_tqdm) as bar:
            return self._engine.call(run_orders(self._model, orders, lambda result: _count(bar)))

    def _pool(self, batch: Batch, use_tqdm: bool) -> Floats:
        with _as_input_error():
            while not batch.is_read:
                batch.read_some()
        with tqdm(desc="Processed prompts", total=batch.count, disable=not use_tqdm) as bar:
            return self._engine.call(run_batch(batch, bar.update))


def _listed(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], int) else listed


def _for_each(given: Any, count: int) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given] * count


def _show(bar: Any, share: float) -> None:
    bar.update(round(100 * share) - bar.n)


def _count(bar: Any) -> None:
    bar.update()


@contextmanager
def _as_input_error(opening: str = "") -> Iterator[None]:
    try:
        yield
    except (ApiError, InputError) as error:
        raise InputError(f"{opening}{error}") from None
