"""Only "not found" means absent, one run has one commit, and without the hub the cache decides."""

import json

import pytest
from huggingface_hub import constants

from tests.support import quick_only
from tests.support.checkpoints import edit_json
from tests.support.hub import CUT, HANG
from tests.support.plans import parse
from tests.support.servers import failed_start, serving
from tests.support.starting import configs_for
from xpu_llm import InputError
from xpu_llm.frontend.tokenizer_loading import load_pretrained
from xpu_llm.transformers import AutoModelForCausalLM

NAME = "team/model"
OPTIONAL = [
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "additional_chat_templates",
    "adapter_config.json",
    "tokenizer.json",
    "model.safetensors",
]


@pytest.fixture(autouse=True)
def published(folder, hub, monkeypatch):
    monkeypatch.setattr("xpu_llm.checkpoint.hub._SECONDS_IF_CACHED", 1)
    edit_json(folder / "generation_config.json", eos_token_id=7)
    return hub.publish(NAME, folder)


def start(words=""):
    """All that a start fetches. Gives the chat template and the end token."""
    configs_for(f"{NAME} {words}")
    options = parse(f"{NAME} {words}")
    template = load_pretrained(options.tokenizer_source(), False).chat_template
    settings = options.weights_source().find("generation_config.json")
    return template, settings and json.loads(settings.read_text())["eos_token_id"]


@pytest.mark.parametrize("name", OPTIONAL)
def test_a_file_that_the_hub_fails_to_send_is_named(hub, name):
    hub.faults[name] = 503
    with pytest.raises(InputError, match=f"Cannot get {name}.* status 503"):
        start()


@pytest.mark.parametrize("fault", quick_only([429, CUT, HANG, 500, 502, 403], 429, CUT, HANG))
def test_whatever_the_failure(hub, monkeypatch, fault):
    if fault == HANG:
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
        start()  # on a busy machine, other files might take that long
        next(hub.cache.rglob("snapshots/*/generation_config.json")).unlink()
    hub.faults["generation_config.json"] = fault
    with pytest.raises(InputError, match=r"Cannot get generation_config\.json"):
        start()


def test_a_failed_start_leaves_no_cache_that_passes_for_complete(hub):
    for faults, words in (({"generation_config.json": 503}, "generation_config"), ({"*": 503}, "not cached")):
        hub.faults = faults
        with pytest.raises(InputError, match=words):
            start()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_not_found_means_absent(folder, hub, is_mirror):
    (folder / "generation_config.json").unlink()
    hub.publish(NAME, folder)
    hub.is_mirror = is_mirror
    assert start() == ("{{ messages[0].content }}", None)


@pytest.mark.parametrize("fault", [503, CUT, HANG])
def test_without_the_hub_a_cached_model_asks_for_one_file_only(hub, fault):
    expected = start()
    hub.faults["*"], hub.asked = fault, []
    assert start() == expected
    assert {name for _, name, _ in hub.asked} == {"config.json"}


def test_several_cached_models_wait_for_a_silent_hub_once(folder, hub):
    hub.publish("team/draft", folder)
    words = f"{NAME} --tokenizer team/draft --speculative-config.model team/draft"
    expected = configs_for(words)
    hub.faults["*"], hub.asked = HANG, []
    assert configs_for(words) == expected
    assert len(hub.asked) == 1


def test_a_run_keeps_to_its_first_commit(folder, hub, published):
    source = parse(NAME).weights_source()
    source.config_file()
    edit_json(folder / "generation_config.json", eos_token_id=8)
    newer = hub.publish(NAME, folder)
    paths = [source.require("generation_config.json"), *source.weight_files()]
    assert {path.parent.name for path in paths} == {published}
    assert newer in configs_for(NAME)[0].config_path


def test_planning_a_newer_commit_keeps_the_cached_model_usable(folder, hub, plan):
    expected = start()
    hub.publish(NAME, folder)
    assert plan(NAME)["fits"]
    hub.faults["*"] = 503
    assert start() == expected


def test_a_broken_link_is_not_an_absent_file(folder, hub):
    start()
    hub.faults["*"] = 503
    next(hub.cache.rglob("snapshots/*/generation_config.json")).resolve().unlink()
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to("nowhere")
    for name in (NAME, folder):
        with pytest.raises(InputError, match=r"generation_config\.json"):
            configs_for(name)


def test_download_dir_takes_every_file(hub, tmp_path):
    assert start(f"--download-dir {tmp_path}/downloads")[1] == 7
    assert not list(hub.cache.rglob("snapshots"))
    assert next(tmp_path.glob("downloads/models--team--model/snapshots/*/model.safetensors")).is_file()


def test_the_api_fails_as_transformers_does_and_then_uses_the_cache(hub):
    hub.faults["generation_config.json"] = 503
    with pytest.raises(OSError, match=r"generation_config\.json"):
        AutoModelForCausalLM.from_pretrained(NAME, load_in_4bit=True)
    for faults in ({}, {"*": 503}):
        hub.faults, hub.asked = faults, []
        assert (
            AutoModelForCausalLM.from_pretrained(NAME, load_in_4bit=True).generation_config.eos_token_id == 7
        )
    assert {name for _, name, _ in hub.asked} == {"config.json"}


@pytest.mark.slow
def test_a_server_stops_for_a_failed_file_and_later_starts_from_the_cache(hub):
    hub.faults["generation_config.json"] = 503
    status, message = failed_start(NAME, env=hub.env)
    assert (status, "generation_config.json" in message) == (2, True), message
    for faults in ({}, {"*": HANG}):
        hub.faults, hub.asked = faults, []
        with serving(NAME, env=hub.env) as server:
            assert server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).is_success
            assert ("from the cache" in server.log) == bool(faults)
    assert len(hub.asked) == 1
