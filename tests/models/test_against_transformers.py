import random

import pytest
import torch
from torch.testing import assert_close

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import ids, make_engine, run_jobs
from xpu_llm.engine.messages import Job
from xpu_llm.quant.codecs import codec
from xpu_llm.spec.formats import FORMATS, RequestedPrecision

SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "llama": {},
    "llama, tied, sharded": {"tie_word_embeddings": True, "shard_size": "60KB", "dtype": torch.bfloat16},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 40, "num_key_value_heads": 6},
    "llama3 rope": {
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
    },
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
    "qwen2": {"family": "qwen2", "dtype": torch.float16, "num_key_value_heads": 1},
    "qwen2 with yarn": {"family": "qwen2", "rope_parameters": {"rope_type": "yarn", **SCALED}},
    "qwen2 with a window": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
    },
}


def jobs():
    generator = random.Random(0)
    prompts = [generator.choices(range(301), k=length) for length in (1, 17, 150)]
    return [Job(prompt, 12, alternatives=2, scores_prompt=True) for prompt in prompts]


def logprobs(model, job, result):
    """Ours and transformers' for every token after the first, and transformers' greedy choices."""
    tokens = torch.tensor(job.prompt + ids(result.generated))
    with torch.no_grad():
        theirs = model(tokens[None]).logits[0, :-1].log_softmax(1)
    ours = torch.tensor([token.logprob for token in result.scored + result.generated])
    return ours, theirs.gather(1, tokens[1:, None])[:, 0], theirs[len(job.prompt) - 1 :].argmax(1).tolist()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", MODELS)
def test_float32_equals_transformers(tmp_path, name, backend):
    model = write_checkpoint(tmp_path, **MODELS[name])
    engine = make_engine(tmp_path, "float32", backend, max_num_batched_tokens=37)
    for job, result in zip(jobs(), run_jobs(engine, jobs()), strict=True):
        ours, theirs, greedy = logprobs(model, job, result)
        assert_close(ours, theirs, atol=1e-3, rtol=0)
        assert ids(result.generated) == greedy


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("format", [name for name in FORMATS if name != "float32"])
def test_each_format_equals_transformers_on_the_same_rounded_weights(tmp_path, format, backend):
    model = write_checkpoint(tmp_path, "qwen2")
    precision = RequestedPrecision(format).resolve("float32")
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            rounding = codec(precision.layers if "layers" in name else precision.vocabulary)
            weight.data = rounding.dequantize(rounding.quantize(weight.data), weight.shape[1])
    job = jobs()[-1]
    ours, theirs, _ = logprobs(model, job, run_jobs(make_engine(tmp_path, format, backend), [job])[0])
    # What remains is the 16-bit cache and, in the native integer kernels, 8-bit activations.
    assert (ours - theirs).abs().mean() < (0.03 if backend == "cpu" and FORMATS[format].group_size else 0.01)
