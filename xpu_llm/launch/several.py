"""From a list of models to their joint plan. `serve` and `plan` agree because both come here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from xpu_llm.base.errors import InputError, RefusedError, UserError
from xpu_llm.launch.adapters import adapter_names
from xpu_llm.launch.settings.args import ServerArgs
from xpu_llm.memory.plan import RunConfig
from xpu_llm.memory.planner import smallest_plan
from xpu_llm.memory.together import Together, plan_together


class Listed(NamedTuple):
    args: ServerArgs
    place: str  # in the file

    @property
    def name(self) -> str:
        return (self.args.served_model_name or [self.args.model_name])[0]


@contextmanager
def naming(model: Listed) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        kind = next(kind for kind in (InputError, RefusedError, UserError) if isinstance(error, kind))
        raise kind(f"{model.place}: {error}") from None


def check_list(models: Sequence[Listed]) -> None:
    owners: dict[str, Listed] = {}
    for model in models:
        with naming(model):
            if model.args.wants_ray or model.args.low_bit_save_path is not None:
                raise InputError(
                    "Models that are loaded on demand can use neither Ray nor --low-bit-save-path."
                )
            for name in (*(model.args.served_model_name or [model.name]), *adapter_names(model.args)):
                if (owner := owners.setdefault(name, model)) is not model:
                    raise InputError(
                        f"The name {name!r} is taken by {owner.place}. Give another served-model-name."
                    )


def planned_together(models: Sequence[Listed], config_of: Callable[[Listed], RunConfig]) -> Together:
    configs = []
    for model in models:
        with naming(model):
            configs.append(config_of(model))
            smallest_plan(configs[-1])  # which finds settings that contradict the model
    return plan_together(configs)
