"""LoRA adapters beside PEFT."""

import json
import random

import peft
import pytest
import torch
import transformers

from tests.support.checkpoints import edit_json
from tests.support.completions import GREEDY, complete, streamed
from tests.support.engines import make_engine, run_requests
from tests.support.families import write_model
from tests.support.gguf_files import convert
from tests.support.gpus import B70, StandIn
from tests.support.servers import serving
from tests.support.threaded_ranks import make_split_engine
from xpu_llm.base.run import ParallelConfig
from xpu_llm.cli.main import main
from xpu_llm.ipc.messages import EngineRequest

PROMPT = random.Random(0).choices(range(301), k=40)
OPTIONS = [
    {"r": 5, "lora_alpha": 9, "target_modules": r".*layers.*(?<!kv_b)_proj(_qkvz?|_ba?|_a|_z|_with_mqa)?"},
    {"r": 16, "use_rslora": True, "lora_alpha": 2, "target_modules": ["o_proj"], "layers_to_transform": [1]},
    {
        "r": 2,
        "target_modules": ["down_proj", "o_proj"],
        "rank_pattern": {"o_proj": 7},
        "alpha_pattern": {"1.*o_proj": 3},
    },
]


def write_adapter(base, folder, seed=0, **options):
    """Returns the prompt's log-probabilities under it."""
    kind = transformers.AutoModelForCausalLM
    model = kind.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    adapted = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    torch.manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.06)
    adapted.save_pretrained(folder)
    return scores_of(adapted)


@torch.no_grad()
def scores_of(model):
    logprobs = model(torch.tensor([PROMPT])).logits[0].log_softmax(1)
    return logprobs[range(len(PROMPT) - 1), PROMPT[1:]]


def with_adapters(folder, name, **changes):
    """The base's folder, the adapters' folders, and what each and then the base gives."""
    model, adapters = write_model(folder / "base", name, **changes), [folder / str(i) for i in range(3)]
    expected = [write_adapter(folder / "base", own, i, **OPTIONS[i]) for i, own in enumerate(adapters)]
    return folder / "base", adapters, torch.stack([*expected, scores_of(model)])


def scored(engine):
    """In one batch."""
    requests = [
        EngineRequest(PROMPT, 1, top_logprobs=0, scores_prompt=True, adapter=a) for a in (0, 1, 2, None)
    ]
    return torch.tensor([[t.logprob for t in result.scored] for result in run_requests(engine, requests)])


@pytest.mark.parametrize("name", ["llama with biases", "phi3", "qwen3_5", "gemma3", "granite"])
def test_adapters_in_one_batch_equal_peft(tmp_path, name):
    base, adapters, expected = with_adapters(tmp_path, name)
    assert (expected[:3] - expected[3]).abs().amax(1).min() > 0.01
    assert (scored(make_engine(base, adapters=adapters)) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("split", [{"tensor": 2}, {"pipeline": 2}])
def test_they_do_on_several_ranks(tmp_path, split):
    base, adapters, expected = with_adapters(tmp_path, "qwen3_5")
    assert (
        scored(make_split_engine(base, ParallelConfig(**split), adapters=adapters)) - expected
    ).abs().max() < 1e-3


@pytest.mark.parametrize("backend", ["reference", pytest.param("opencl", marks=pytest.mark.slow)])
def test_they_do_over_gguf_on_other_backends(tmp_path, backend, caplog):
    base, adapters, expected = with_adapters(tmp_path, "llama")
    convert(base, path := tmp_path / "model.gguf")
    assert (scored(make_engine(path, backend=backend, adapters=adapters)) - expected).abs().max() < 2e-3
    assert "Warning" not in caplog.text


@pytest.mark.parametrize("format", ["sym_int8", "rot6"])
def test_they_add_the_same_over_low_bit_weights(tmp_path, format):
    base, adapters, expected = with_adapters(
        tmp_path, "llama", hidden_size=192, intermediate_size=128, deviation=0.03
    )
    found = scored(make_engine(base, format, adapters=adapters))
    for ours, theirs in zip(found[:3] - found[3], expected[:3] - expected[3], strict=True):
        assert (ours - theirs).norm() < 0.3 * theirs.norm()


def test_they_share_no_prefix_and_a_batch_changes_no_bit(tmp_path):
    base, adapters, _ = with_adapters(tmp_path, "qwen3_5")
    requests = [EngineRequest(PROMPT, 9, top_logprobs=1, adapter=a) for a in (None, 0, 1, 2, 0)]
    engine = make_engine(base, "sym_int4", adapters=adapters)
    alone = [run_requests(engine, [request])[0] for request in requests]
    assert [result.reused_tokens for result in alone] == [0, 0, 0, 0, 32]
    together = run_requests(
        make_engine(base, "sym_int4", adapters=adapters, max_num_batched_tokens=11), requests
    )
    assert [result.generated for result in together] == [result.generated for result in alone]
    assert alone[0].generated == run_requests(make_engine(base, "sym_int4"), requests[:1])[0].generated


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return with_adapters(tmp_path_factory.mktemp("llama"), "llama")


def served_scores(server, **body):
    return torch.tensor(complete(server, prompt=PROMPT, echo=True, max_tokens=1, **body)[1][:-1])


def test_a_requests_model_chooses_one_and_they_outlive_the_engine(llama, small_model):
    base, adapters, expected = llama
    modules = f"a={adapters[0]}", json.dumps({"name": "b", "path": str(adapters[1])})
    with serving(base, "--tokenizer", small_model, "--enable-lora", "--lora-modules", *modules) as server:
        found = torch.stack([served_scores(server, model=name) for name in ("a", "b", str(base))])
        assert (found - expected[[0, 1, 3]]).abs().max() < 1e-3
        listed = [(model.id, model.parent) for model in server.client.models.list()]
        assert listed == [(str(base), None), ("a", str(base)), ("b", str(base))]
        long = {"model": "a", "max_tokens": 400, "temperature": 1, "seed": 1}
        assert streamed(server, server.engine.kill, **long) == complete(server, **long)[0]
        assert server.http.post("/v1/completions", json=GREEDY | {"model": "c"}).status_code == 404


def test_one_that_is_given_as_the_model_is_served_on_its_base(llama, small_model):
    with serving(llama[1][2], "--tokenizer", small_model) as server:
        for body in ({}, {"model": str(llama[1][2])}):
            assert (served_scores(server, **body) - llama[2][2]).abs().max() < 1e-3


@pytest.mark.slow
def test_they_do_on_triton(llama, small_model, tmp_path):
    (base, adapters, expected), gpu = llama, StandIn(tmp_path, B70)
    flags = "--max-model-len", 48, "--max-num-batched-tokens", 8, "--max-num-seqs", 2, "--step-timeout", 600
    flags += "--tokenizer", small_model, "--lora-modules", f"a={adapters[2]}", *gpu.flags
    with serving(base, *flags, env=gpu.env) as server:
        assert (served_scores(server, model="a") - expected[2]).abs().max() < 2e-3
        assert "Warning" not in server.log


def refusal(capsys, base, *words):
    capsys.readouterr()
    assert main(["plan", str(base), "--device", "cpu", *map(str, words)]) == 2
    return capsys.readouterr().err


def test_they_are_planned_by_rank_and_count(llama, capsys):
    def weights(*modules):
        capsys.readouterr()
        main(["plan", str(llama[0]), "--json", *(["--lora-modules", *modules] if modules else [])])
        return json.loads(capsys.readouterr().out)["per_device"]["weights_bytes"]

    one = 4 * (16 * (72 + 72) + 1)
    assert [weights(*(f"{name}={llama[1][1]}" for name in names)) - weights() for names in ("a", "ab")] == [
        one,
        2 * one,
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"lora_bias": True}, "lora_bias"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_option_that_we_lack_is_refused_by_name(llama, tmp_path, capsys, options, cause):
    write_adapter(llama[0], tmp_path, **{"target_modules": ["q_proj"]} | options)
    assert cause in refusal(capsys, llama[0], "--lora-modules", f"a={tmp_path}")


@pytest.mark.parametrize("changes", [{"hidden_size": 48}, {"num_hidden_layers": 1}])
def test_an_adapter_for_another_model_is_refused_by_name(llama, tmp_path, capsys, changes):
    write_model(tmp_path, "llama", **changes)
    assert f"is an adapter for {llama[0]}" in refusal(capsys, tmp_path, "--lora-modules", f"a={llama[1][1]}")


def test_bad_flags_and_files_are_named(llama, tmp_path, capsys):
    base, module = llama[0], f"a={llama[1][1]}"
    assert "NAME=PATH" in refusal(capsys, base, "--lora-modules", llama[1][1])
    assert "taken already" in refusal(capsys, base, "--lora-modules", module, module)
    assert "rank 16, above" in refusal(capsys, base, "--lora-modules", module, "--max-lora-rank", 8)
    write_adapter(base, tmp_path, target_modules=["q_proj"])
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=None)
    assert "does not name its base model" in refusal(capsys, tmp_path)
    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut")
    assert "damaged" in refusal(capsys, base, "--lora-modules", f"a={tmp_path}")
