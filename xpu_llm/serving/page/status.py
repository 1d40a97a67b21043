"""What the page's Status shows, and its Chat needs to know of the models."""

from xpu_llm.serving.metrics import measured_bytes
from xpu_llm.serving.models import Model, Models
from xpu_llm.serving.renderer import Json


async def status(models: Models) -> Json:
    return {
        "problem": models.unhealthy,
        "measured_bytes": await measured_bytes(),
        "planned_bytes": max(model.served.planned_bytes["host"] for model in models),
        "models": [_of_model(model) for model in models],
    }


def _of_model(model: Model) -> Json:
    served, engine = model.served, model.served.engine
    is_loaded = model.state == "loaded"
    running = engine.stats.running if is_loaded else 0
    return {
        "name": served.names[0],
        "adapters": list(filter(None, served.adapters)),
        "state": model.state,
        "problem": engine.unhealthy if is_loaded else engine.refusal,
        "chats": model.can("generate"),
        "takes_images": served.images is not None,
        "format": model.plan.precision.name,
        "device": served.gpu.name if served.gpu else "CPU",
        "context": served.context,
        "planned_gpu_bytes": served.planned_bytes.get("device"),
        "measured_gpu_bytes": engine.stats.gpu_peak_bytes if is_loaded else 0,
        "cache_usage": engine.stats.cache_usage if is_loaded else 0,
        "running": running,
        "waiting": max(0, len(engine.requests) - running),
        "tokens_per_second": model.metrics.latest_tokens_per_second,
        "first_token_seconds": model.metrics.latest_first_token_seconds,
        "restarts": engine.restarts,
    }
