"""`LLM`: what `serve` does, without HTTP."""

import copy
import itertools
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from tqdm.auto import tqdm

from xpu_llm.base.errors import InputError
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.protocol.conversation import Conversation
from xpu_llm.frontend.tokenizer import Prompt
from xpu_llm.launch.args import PlanArgs, ServerArgs
from xpu_llm.launch.flag import flags_of, from_keywords
from xpu_llm.launch.start import checked_plan
from xpu_llm.llm.batch import Order, run_orders
from xpu_llm.llm.engine_thread import EngineThread
from xpu_llm.llm.outputs import RequestOutput
from xpu_llm.llm.sampling_params import SamplingParams, request_for, validated

_Params = SamplingParams | Sequence[SamplingParams] | None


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
                self._model = self._engine.ready.result()
            except BaseException:
                self.close()
                raise
        self._request_ids = itertools.count()

    def generate(
        self, prompts: Any, sampling_params: _Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """One result per prompt, in order.

        A prompt is a string, a list of token ids, or a dict with "prompt" or "prompt_token_ids".
        """
        is_one = isinstance(prompts, str | Mapping)
        if not is_one and (prompts := list(prompts)) and isinstance(prompts[0], int):
            is_one = True
        return self._run([prompts] if is_one else prompts, self._read_prompt, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
    ) -> list[RequestOutput]:
        """For a conversation or a list of them, through the model's chat template."""

        def read(conversation: Any) -> Prompt:
            fields = {"messages": conversation, "add_generation_prompt": add_generation_prompt}
            return self._model.chat_prompt(validated(Conversation, fields))

        is_many = isinstance(messages, list | tuple) and all(isinstance(m, list | tuple) for m in messages)
        return self._run(messages if is_many else [messages], read, sampling_params, use_tqdm)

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

    def _read_prompt(self, given: Any) -> Prompt:
        if isinstance(given, Mapping) and set(given) in ({"prompt"}, {"prompt_token_ids"}):
            (given,) = given.values()
        if isinstance(given, str):
            return self._model.tokenizer.encode(given, True, self._model.context)
        try:
            return Prompt([operator.index(token) for token in given])
        except TypeError:
            raise InputError(
                f'it must be a string, token ids, or a dict with "prompt" or "prompt_token_ids", '
                f"not {given!r:.80}."
            ) from None

    def _run(
        self, inputs: Sequence[Any], read: Callable[[Any], Prompt], params: _Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if params is None else params
        each: list[Any] = list(params) if isinstance(params, list | tuple) else [params] * len(inputs)
        if len(each) != len(inputs) or not all(isinstance(one, SamplingParams) for one in each):
            raise InputError(
                f"sampling_params must be a SamplingParams, or one for each of the {len(inputs)} prompts."
            )
        # All are checked before any runs, so that a bad one does not waste the work on the others.
        orders = []
        for index, (given, one) in enumerate(zip(inputs, each, strict=True)):
            with _naming_prompt(index):
                prompt = read(given)
                generation = self._model.continuation(
                    request_for(one), prompt, one.prompt_logprobs is not None
                )
            orders.append(Order(str(next(self._request_ids)), prompt, one, generation))
        with tqdm(desc="Processed prompts", total=len(orders), disable=not use_tqdm) as bar:
            return self._engine.call(run_orders(self._model, orders, lambda result: _count(bar)))


def _show(bar: Any, share: float) -> None:
    bar.update(round(100 * share) - bar.n)


def _count(bar: Any) -> None:
    bar.update()


@contextmanager
def _naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except (ApiError, InputError) as error:
        raise InputError(f"Prompt {index}: {error}") from None
