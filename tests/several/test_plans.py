"""The file of --config, and the plan for its models."""

import itertools
import json
import random

import pytest

from tests.support.plans import run_config_for
from xpu_llm.base.sizes import GIB, MIB
from xpu_llm.cli import settings
from xpu_llm.cli.main import main
from xpu_llm.cli.parser import Parser
from xpu_llm.launch.settings.args import ServerArgs
from xpu_llm.memory.planner import plan
from xpu_llm.memory.together import HOST, plan_together

TWO = """device: cpu
max-model-len: 512
models:
  - {{model: {0}, served-model-name: a}}
  - model: {1}
    served_model_name: b
    max-model-len: 256
"""


@pytest.fixture
def planned(tmp_path, capsys, models):
    def planned(text, *words, status=0, encoding="utf-8"):
        (path := tmp_path / "models.yaml").write_bytes(text.format(*models).encode(encoding))
        capsys.readouterr()
        assert main(["plan", "--config", str(path), *map(str, words)]) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in words else output.err + output.out

    return planned


def test_an_entry_comes_before_a_flag_and_a_flag_before_the_file(planned):
    for words, first in (((), 512), (("--max-model-len", 300), 300)):
        found = planned(TWO, "--json", *words)["models"]
        assert [(model["name"], model["max_model_len"]) for model in found] == [("a", first), ("b", 256)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same(planned, encoding):
    limit = "--memory-limit", "2GiB"
    assert planned(TWO.replace("\n", "\r\n"), *limit, encoding=encoding) == planned(TWO, *limit)


def test_a_file_without_a_list_is_as_its_flags(planned, models, capsys):
    text = (
        "model: {0}\ndevice: cpu\nmemory-limit: 1GiB\nno-enable-prefix-caching: yes\napi-key: secret\nseed:\n"
    )
    words = f"{models[0]} --device cpu --memory-limit 1GiB --no-enable-prefix-caching"
    from_file = planned(text)
    assert main(["plan", *words.split()]) == 0
    assert from_file == capsys.readouterr().out


def test_values_are_taken_as_they_were_typed(tmp_path):
    (path := tmp_path / "file").write_text(
        "allowed-origins: [http://a.example]\nmodels:\n"
        "  - &one {model: m, revision: 0123, served-model-name: [no, 1.10], hf-overrides: {a: [1.5]}}\n"
        "  - {<<: *one, served-model-name: other, lora-modules: [{name: x, path: y}]}\n  - plain\n"
    )
    (parser := Parser()).add_flags(ServerArgs)
    first, second, third = (one.args for one in settings.read(parser, ["--config", str(path)])[1])
    assert (first.served_model_name, first.hf_overrides) == (["no", "1.10"], {"a": [1.5]})
    assert (second.revision, second.lora_modules) == ("0123", ['{"name": "x", "path": "y"}'])
    assert (third.model, third.allowed_origins) == ("plain", "http://a.example")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "    max-model-len",
            "    max-modle-len",
            "model 2 (b), line 7: there is no setting max-modle-len. Did",
        ),
        ("models:", "modles:", "line 3: there is no setting modles. Did you mean models?"),
        ("name: b", "name: a", "model 2 (a): The name 'a' is taken by"),
        ("name: b", "name: b\n    lora-modules: a=x", "The name 'a' is taken"),
        ("256", "many", "model 2 (b), line 7: max-model-len: 'many' is not a whole number"),
        ("256", "70000", "model 2 (b): --max-model-len 70000 is beyond"),
        ("256", "256\n    max_model_len: 9", "line 8: max_model_len is given twice"),
        ("256", "256\n    port: 1", "port holds for the whole server"),
        ("256", "256\n    enforce-eager: 3", "It must be true or false"),
        ("model: {1}", "model: {1}/absent", "model 2 (b): "),
        ("model: {1}", "seed: 1", "model 2 (b): Name a model"),
        ("    served", "\tserved", "line 6: this is not valid YAML"),
        ("device: cpu", "model: other", "lists its models, so add other"),
        (TWO, "device:cpu", "a space after the colon"),
        (TWO, "models: []", "a list of 1 to 100"),
        (TWO, "\0", "not YAML in UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_entry(planned, old, new, words):
    assert words in planned(TWO.replace(old, new), status=2)


def test_it_shows_which_fit_together_and_how_one_would_fit_alone(planned):
    text = TWO.replace("256", "65536\n    max-num-seqs: 1")
    roomy = planned(text, "--json", "--memory-limit", "3GiB")
    assert [group["models"] for group in roomy["together"]] == [["a", "b"]]
    tight = planned(text, "--json", "--memory-limit", "600MiB")
    assert [group["models"] for group in tight["together"]] == [["a"], ["b"]]
    assert max(group["peak_bytes"][HOST] for group in tight["together"]) <= 600 * MIB

    assert "model 2 (b):\nRefused" in planned(text, "--memory-limit", "400MiB", status=3)
    fitting, refused = planned(text, "--json", "--memory-limit", "400MiB", status=3)["models"]
    assert (fitting["fits"], refused["fits"]) == (True, False)
    flags = dict(itertools.pairwise(refused["suggestions"][0]["flags"]))
    planned(text.replace("65536", flags["--max-model-len"]), "--memory-limit", "400MiB")


@pytest.mark.parametrize("seed", range(4))
def test_open_settings_share_the_room_and_stay_within_it(seed):
    names = "Qwen/Qwen3-8B", "Qwen/Qwen2.5-7B-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    rng = random.Random(seed)
    words = f"--device {rng.choice(['cpu', 'arc-b580', 'arc-pro-b60'])} --load-in-low-bit sym_int4"
    configs = [run_config_for(name, f"{words} --memory-limit {rng.randint(9, 30) * GIB}") for name in names]
    together = plan_together(configs)
    assert not together.refused
    assert all(map(together.holds, together.groups))
    for config, member in zip(configs, together.members, strict=True):
        assert member.plan.limits.max_model_len >= min(8192, plan(config).limits.max_model_len)


def test_a_single_model_that_may_be_unloaded_is_planned_as_a_list(planned):
    found = planned("model: {0}\ndevice: cpu\nsleep-idle-seconds: 60", "--json")
    assert len(found["together"]) == len(found["models"]) == 1
