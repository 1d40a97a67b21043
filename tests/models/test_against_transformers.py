import random

import pytest
from msgspec.structs import replace
from torch.testing import assert_close

from tests.support.candidates import PRESENT_GPU
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import ids, make_engine, run_requests
from tests.support.families import MODELS, write_model
from tests.support.oracle import logprobs, round_weights
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.quant.formats import FORMATS, RequestedPrecision

TRITON = PRESENT_GPU or "triton"
every_family_and_backend = pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, backend, marks=[pytest.mark.slow] * (backend in ("triton", "opencl")))
        for name in MODELS
        for backend in ("cpu", "reference", "opencl", TRITON)
    ],
)


def requests(backend):
    """The last prompt is longer than every window, in the slow interpreter too."""
    generator, (longest, reply) = random.Random(0), (54, 7) if backend == "triton" else (150, 12)
    prompts = [generator.choices(range(301), k=length) for length in (1, 17, longest)]
    return [EngineRequest(prompt, reply, top_logprobs=2, scores_prompt=True) for prompt in prompts]


@every_family_and_backend
def test_float32_equals_transformers_whole_in_chunks_and_decoding_in_a_batch(tmp_path, name, backend):
    model = write_model(tmp_path, name)
    for step_tokens, batch in (
        (256, [replace(requests(backend)[-1], max_tokens=1)]),
        (37, requests(backend)),
    ):
        engine = make_engine(tmp_path, "float32", backend, max_num_batched_tokens=step_tokens)
        for request, result in zip(batch, run_requests(engine, batch), strict=True):
            ours, theirs, greedy = logprobs(model, request, result)
            assert_close(ours, theirs, atol=1e-3, rtol=0)
            assert ids(result.generated) == greedy


@every_family_and_backend
def test_sym_int4_is_close_to_transformers_on_the_same_rounded_weights(tmp_path, name, backend):
    model, request = write_model(tmp_path, name), replace(requests(backend)[-1], max_tokens=3)
    result = run_requests(make_engine(tmp_path, "sym_int4", backend), [request])[0]
    ours, unrounded, _ = logprobs(model, request, result)
    round_weights(model, RequestedPrecision("sym_int4").resolve("float32"))
    rounded = logprobs(model, request, result)[1]
    # Medians, since a token now and then goes to another expert.
    assert (ours - rounded).abs().median() < (ours - unrounded).abs().median() / 4


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("format", [n for n, f in FORMATS.items() if n != "float32" and not f.is_rotated])
def test_each_format_equals_transformers_on_the_same_rounded_weights(tmp_path, format, backend):
    model = write_checkpoint(tmp_path, "qwen2")
    round_weights(model, RequestedPrecision(format).resolve("float32"))
    request = requests(backend)[-1]
    ours, theirs, _ = logprobs(
        model, request, run_requests(make_engine(tmp_path, format, backend), [request])[0]
    )
    # What remains is the 16-bit cache and, in the native integer kernels, 8-bit activations.
    assert (ours - theirs).abs().mean() < (0.03 if backend == "cpu" and FORMATS[format].group_size else 0.01)
