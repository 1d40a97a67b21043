"""From settings to the front end of a model that embeds or scores, for `serve` and `LLM` alike."""

from xpu_llm.frontend.pooling.frame import Frame
from xpu_llm.frontend.pooling.head import Head
from xpu_llm.frontend.pooling.inputs import InputWriter
from xpu_llm.frontend.pooling.model import PoolingModel
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.pooling import batches_bytes


def pooling_model(args: EngineArgs, planned: Plan, served: ServedModel) -> PoolingModel | None:
    """None for a model that generates."""
    if (spec := planned.config.pooling) is None:
        return None
    tokenizer, hidden_size = served.tokenizer, planned.config.model.hidden_size
    if spec.lowers_case:
        tokenizer.lower_case()
    frame = Frame.of(tokenizer, spec, is_template_given=args.chat_template is not None)
    return PoolingModel(
        served,
        spec,
        InputWriter(tokenizer, spec.prompt, frame),
        Head(spec, hidden_size, args.weights_source(), tokenizer),
        batches_bytes(spec, hidden_size, planned.limits),
    )
