"""Adapters, chat templates and overrides."""

import json
import shlex

import pytest
import transformers

from tests.support.checkpoints import edit_json
from tests.support.gguf_files import Type, convert
from tests.support.plans import parse
from tests.support.starting import PROMPT, configs_for, generated_tokens, served_tokens
from xpu_llm import LLM, InputError, SamplingParams
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.cli.main import main
from xpu_llm.frontend.tokenizer_loading import load_pretrained
from xpu_llm.transformers import AutoModelForCausalLM

NAMED = [{"name": "default", "template": "D"}, {"name": "tool_use", "template": "T"}]
BOTH = {"default": "D", "tool_use": "T"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize("has_model", [True, False])
def test_an_adapter_that_cannot_be_served_never_leaves_its_base_to_answer(
    original, folder, hub, tmp_path, capsys, has_model
):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    if not has_model:
        (folder / "config.json").unlink()
    hub.publish("team/model", folder)
    for name in (folder, "team/model"):
        for words in (
            f"plan {name} --device cpu",
            f"quantize {name} --load-in-low-bit nf4 -o {tmp_path}/saved",
        ):
            assert main(words.split()) == 2
            assert "adapter_config.json" in capsys.readouterr().err
        for words in (name, f"{original} --speculative-config.model {name}"):
            with pytest.raises(InputError, match=r"adapter_config\.json"):
                configs_for(words)
        with pytest.raises(InputError, match=r"adapter_config\.json"):
            AutoModelForCausalLM.from_pretrained(name, load_in_4bit=True)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"chat_template.json": {"chat_template": "D"}}, "D"),
        ({"chat_template.json": {"chat_template": NAMED}}, BOTH),
        ({"chat_template.json": {"chat_template": "old"}, "chat_template.jinja": "D"}, "D"),
        (
            {"chat_template.json": {"chat_template": "D"}, "additional_chat_templates/tool_use.jinja": "T"},
            BOTH,
        ),
        (
            {
                "tokenizer_config.json": {"chat_template": "D"},
                "additional_chat_templates/tool_use.jinja": "T",
            },
            BOTH,
        ),
        ({"tokenizer_config.json": {"chat_template": NAMED[1:]}}, "T"),
    ],
    ids=str,
)
def test_templates_are_found_and_saved(folder, hub, tmp_path, files, expected):
    (folder / "chat_template.jinja").unlink()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    hub.publish("team/model", folder)
    AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True).save_low_bit(tmp_path / "saved")
    for name in (folder, "team/model", tmp_path / "saved"):
        assert load_pretrained(ModelSource(str(name)), False).chat_template == expected


def test_a_damaged_template_file_is_named(folder):
    (folder / "chat_template.jinja").unlink()
    for content in ('{"chat_template": 5}', "{"):
        (folder / "chat_template.json").write_text(content)
        with pytest.raises(InputError, match=r"chat_template\.json"):
            load_pretrained(ModelSource(str(folder)), False)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_overrides_reach_the_plan_and_the_engine(folder, plan, key):
    rope = YARN | {"rope_theta": 100.0}
    overrides = {key: rope} if key == "rope_parameters" else {key: YARN, "rope_theta": 100.0}
    words = f"{folder} --hf-overrides {json.dumps(overrides, separators=(',', ':'))}"
    assert plan(*words.split())["max_model_len"] == 4 * plan(folder)["max_model_len"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, rope_parameters=rope)
    assert served_tokens(words) == generated_tokens(theirs) != served_tokens(folder)


def test_overrides_reach_a_text_config_and_a_gguf_file(folder, plan, tmp_path):
    convert(folder, gguf := tmp_path / "model.gguf", lambda name: Type.F32)
    assert plan(gguf, "--hf-overrides.max_position_embeddings", 99)["max_model_len"] == 99
    edit_json(folder / "config.json", text_config=json.loads((folder / "config.json").read_text()))
    for key in ("max_position_embeddings", "text_config.max_position_embeddings"):
        assert plan(folder, f"--hf-overrides.{key}=99")["max_model_len"] == 99


def test_the_printed_command_keeps_json_flags(folder, capsys):
    words = [
        "--hf-overrides.rms_norm_eps",
        "0.1",
        "--limit-mm-per-prompt.image",
        "0",
        "--language-model-only",
    ]
    assert main(["plan", str(folder), "--device", "cpu", *words]) == 0
    printed = shlex.split(capsys.readouterr().out.partition("xpu-llm serve")[2])
    assert json.loads(printed[printed.index("--hf-overrides") + 1]) == {"rms_norm_eps": 0.1}
    assert "--language-model-only" in printed


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            '--limit-mm-per-prompt {"image":2,"video":{"count":1,"num_frames":8}}',
            {"image": 2, "video": {"count": 1, "num_frames": 8}},
        ),
        ("--limit-mm-per-prompt image=2,video=0", {"image": 2, "video": 0}),
        (
            "--limit_mm_per_prompt.video.num_frames=8 --limit-mm-per-prompt.image 2",
            {"image": 2, "video": {"num_frames": 8}},
        ),
        ('--limit-mm-per-prompt.video 0 --limit-mm-per-prompt {"image":2}', {"image": 2, "video": 0}),
    ],
)
def test_media_limits_in_vllms_forms(words, expected):
    assert parse(words).limit_mm_per_prompt == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ('--limit-mm-per-prompt {"image":-1}', "whole number from 0"),
        ("--limit-mm-per-prompt.video.frames 8", "Did you mean num_frames"),
        ("--hf-overrides [1]", "JSON object"),
        ("--hf-overrides {", "JSON object"),
        ("--hf-overrides.key", "a key and its value"),
        ("--allow", "ambiguous"),
    ],
)
def test_a_bad_flag_says_why(words, message):
    with pytest.raises(InputError, match=message):
        parse(words)


@pytest.mark.slow
def test_llm_takes_the_flags_and_saves_its_overrides(folder, hub, tmp_path):
    hub.publish("team/model", folder)
    settings = {"hf_overrides": {"rms_norm_eps": 0.5}, "download_dir": tmp_path / "downloads"}
    settings |= {"language_model_only": True, "limit_mm_per_prompt": {"image": 0}, "device": "cpu"}
    with LLM(
        "team/model", load_in_low_bit="sym_int8", low_bit_save_path=tmp_path / "saved", **settings
    ) as llm:
        (result,) = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    assert json.loads((tmp_path / "saved/config.json").read_text())["rms_norm_eps"] == 0.5
    assert list(result.outputs[0].token_ids) == served_tokens(tmp_path / "saved")
