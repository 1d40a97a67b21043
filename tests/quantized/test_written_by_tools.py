import pytest

from tests.support.quantized import WRITERS, dequantized, dequantized_model, write_many, write_source
from tests.support.quantized_checks import assert_holds, typical_error
from tests.support.servers import serving

QUICK = (
    "gptq mixed",
    "awq",
    "w4a16 asymmetric",
    "fp8 by block",
    "compressed mixed",
    "nf4 nested",
    "nvfp4",
    "mxfp4",
)
ON_A_REAL_MODEL = (
    *("gptq", "gptq 8 bits", "awq", "auto-round"),
    *("w4a16", "w8a16", "fp8 by tensor", "fp8 by channel", "fp8 by block"),
    *("nf4 nested", "fp4 nested"),
)


def written(source, names, tmp_path_factory):
    return write_many(source, {name: tmp_path_factory.mktemp("quantized") for name in names})


@pytest.fixture(scope="module")
def source(small_model, tmp_path_factory):
    write_source(folder := tmp_path_factory.mktemp("source"), small_model)
    return folder


@pytest.fixture(scope="module")
def folders(source, tmp_path_factory, request):
    return written(source, WRITERS if request.config.getoption("--all") else QUICK, tmp_path_factory)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in WRITERS]
)
def test_the_weights_and_the_results_are_the_tools_own(source, folders, name):
    assert_holds(folders[name], weights := dequantized(folders[name]))
    model = dequantized_model(source, weights)
    assert typical_error(folders[name], model, "reference") < 0.01
    assert typical_error(folders[name], model, "cpu") < 0.06  # with 8-bit activations


@pytest.fixture(scope="module")
def real_folders(small_model, tmp_path_factory):
    return written(small_model, ON_A_REAL_MODEL, tmp_path_factory)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_A_REAL_MODEL)
def test_a_real_model_has_the_tools_weights(real_folders, name):
    assert_holds(real_folders[name], dequantized(real_folders[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq", "awq", "fp8 by block", "nf4 nested"])
def test_a_real_model_answers(small_model, real_folders, name):
    with serving(real_folders[name], "--tokenizer", small_model, "--max-model-len", 256) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client.chat.completions.create(
            model=str(real_folders[name]), messages=question, temperature=0, max_tokens=16
        )
        assert "Paris" in reply.choices[0].message.content
