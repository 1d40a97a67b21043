"""A model as /api/tags, /api/show and /api/ps describe it. The figures are its plan's."""

from hashlib import sha256

from xpu_llm.frontend.parsing.registry import NO_PARSER
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.plan import Plan
from xpu_llm.serving.models import Model
from xpu_llm.serving.ollama.durations import NEVER_SECONDS
from xpu_llm.serving.ollama.protocol import Options
from xpu_llm.serving.ollama.stopwatch import timestamp
from xpu_llm.serving.renderer import Json
from xpu_llm.spec.weights import model_weights

_OPTION_NAMES = {"repetition_penalty": "repeat_penalty"}


class Description:
    def __init__(self, model: Model) -> None:
        self._model, self._started = model, timestamp()
        plan, family = model.plan, model.plan.config.model.family
        self._parameters = sum(
            weight.rows * weight.columns * (weight.experts or weight.heads or 1)
            for weight in model_weights(plan.config.model, plan.precision)
        )
        self._details = {
            "parent_model": "",
            "format": "xpu-llm",  # whatever the files' was, since weights are repacked at load
            "family": family,
            "families": [family],
            "parameter_size": _in_short(self._parameters),
            "quantization_level": plan.precision.name,
        }
        self._weights_bytes = _weights_bytes(plan)
        self._memory = _memory(plan)

    def listed(self, name: str) -> Json:
        figures = {"size": self._weights_bytes, "capabilities": self._capabilities()}
        return self._named(name) | {"modified_at": self._started} | figures

    def running(self) -> Json:
        switched, served = self._model.switched, self._model.served
        seconds = max(0, min(switched.seconds_left, NEVER_SECONDS)) if switched else NEVER_SECONDS
        figures = {"expires_at": timestamp(seconds), "context_length": served.context}
        return self._named(served.names[0]) | self._memory | figures

    def shown(self, name: str) -> Json:
        served, spec = self._model.served, self._model.plan.config.model
        pooling = self._model.pooling
        defaults = {} if pooling else served.defaults.sampling
        options = {_OPTION_NAMES.get(key, key): value for key, value in defaults.items()}
        parameters = [f"{key} {value}" for key, value in options.items() if key in Options.model_fields]
        return {
            "parameters": "\n".join([f"num_ctx {served.context}", *parameters]),
            "template": served.tokenizer.templates.get("default", ""),
            "details": self._details,
            "model_info": {
                "general.architecture": spec.family,
                "general.basename": name,
                "general.parameter_count": self._parameters,
                f"{spec.family}.context_length": served.context,  # clients size their prompts by it
                f"{spec.family}.embedding_length": pooling.head.width if pooling else spec.hidden_size,
                f"{spec.family}.block_count": len(spec.layers),
            },
            "capabilities": self._capabilities(),
            "modified_at": self._started,
        }

    def _named(self, name: str) -> Json:
        """Open WebUI adds the tag to a name that has none, and then looks for it in the list."""
        tagged = name if ":" in name else f"{name}:latest"
        digest = sha256(ascii((name, self._details)).encode()).hexdigest()
        return {"name": tagged, "model": tagged, "digest": digest, "details": self._details}

    def _capabilities(self) -> list[str]:
        served, generates = self._model.served, self._model.can("generate")
        has = {
            "completion": generates,
            "embedding": self._model.can("embed"),
            "tools": generates and bool(served.tokenizer.templates),
            "vision": served.media.sees_images,
            "thinking": generates and served.style.reasoning_parser != NO_PARSER,
        }
        return [name for name in has if has[name]]


def _in_short(count: int) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M")):
        if count >= size:
            return f"{count / size:.1f}{letter}"
    return f"{count / 1e3:.0f}K"


def _weights_bytes(plan: Plan) -> int:
    return sum(
        buffer.bytes * (len(buffer.layers) or 1) * len(shard.ranks)
        for shard, table in plan.tables.items()
        for buffer in table
        if buffer.kind is Kind.WEIGHTS
    )


def _memory(plan: Plan) -> Json:
    """Of its engine. Clients show what is not in `size_vram` as the CPU's share of the model."""
    if (gpu := plan.config.budget.gpu) is None or gpu.kind == "cpu":
        return {"size": plan.ranks_with(()).peak_bytes, "size_vram": 0}
    on_gpus = sum(plan.of_rank(rank).peak_bytes for rank in range(plan.limits.parallel.ranks))
    return {"size": on_gpus + plan.offloaded_bytes, "size_vram": on_gpus}
