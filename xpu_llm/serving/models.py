"""The models behind one address, each with what the server keeps for it."""

from collections.abc import Iterator, Sequence
from typing import Literal

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import check_open
from xpu_llm.frontend.pooling.model import PoolingModel, what_it_does
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.memory.plan import Plan
from xpu_llm.serving.images.intake import TileRoom
from xpu_llm.serving.metrics import Metrics
from xpu_llm.serving.reply_budget import ReplyBudget
from xpu_llm.supervisor.switcher import SwitchedModel, Switcher

Task = Literal["generate", "embed", "score", "tokenize"]
_TAG = ":latest"  # Ollama's clients add it to a name


class Model:
    def __init__(
        self,
        served: ServedModel,
        pooling: PoolingModel | None,
        plan: Plan,
        switched: SwitchedModel | None = None,
    ) -> None:
        """Without `switched`, it is loaded for as long as the server runs."""
        self.served, self.pooling, self.plan, self.switched = served, pooling, plan, switched
        self.metrics = Metrics(served)
        self.replies = ReplyBudget(plan.limits, pooling.batches_bytes if pooling else 0)
        self.tile_room = TileRoom(served.engine)

    @property
    def state(self) -> Literal["unloaded", "loading", "loaded"]:
        if self.switched:
            return self.switched.state
        return "loading" if self.served.engine.refusal else "loaded"

    def can(self, task: Task) -> bool:
        if task == "embed":
            return self.pooling is not None and not self.pooling.spec.is_cross_encoder
        return task == "tokenize" or (task == "generate") == (self.pooling is None)

    def check_task(self, task: Task) -> None:
        if not self.can(task):
            paths = "/v1/chat/completions", "/v1/embeddings", "/v1/rerank or /v1/score"
            raise ApiError(
                what_it_does(self.pooling.spec if self.pooling else None, *paths, "--runner pooling")
            )


class Models:
    def __init__(self, models: Sequence[Model], switcher: Switcher | None = None) -> None:
        """Without a switcher there is one."""
        self._models, self.switcher = models, switcher
        self.by_name = {name: model for model in models for name in model.served.all_names}

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models)

    @property
    def unhealthy(self) -> str | None:
        """Of several, any may fail or be unloaded while the server is well."""
        return self.switcher.refusal if self.switcher else self._models[0].served.engine.unhealthy

    def check_open(self) -> None:
        if self.switcher is None:
            check_open(self._models[0].served.engine)
        elif self.switcher.refusal is not None:
            raise ApiError(self.switcher.refusal, status=503)

    def first_for(self, task: Task) -> Model:
        """It serves the requests that name no model."""
        model = next((model for model in self if model.can(task)), self._models[0])
        model.check_task(task)
        return model

    def known_name(self, name: str) -> str:
        if found := next((one for one in (name, name.removesuffix(_TAG)) if one in self.by_name), None):
            return found
        names = (
            one for model in self for one in (model.served.names[0], *filter(None, model.served.adapters))
        )
        message = f"The model {name!r} does not exist. This server has {', '.join(map(repr, names))}."
        raise ApiError(message, status=404, param="model", code="model_not_found")
