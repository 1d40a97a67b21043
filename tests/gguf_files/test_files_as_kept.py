"""Split files, several quantizations, the hub, Ollama's files, and headers that are damaged."""

import json
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from tests.gguf_files.test_architectures import CASES, CONVERTED, differences
from tests.gguf_files.test_commands import SHAPE, plan, q4_k_m  # noqa: F401
from tests.support.checkpoints import write_checkpoint
from tests.support.families import write_model
from tests.support.gguf_files import Type, convert, engine_for, tokenizer_settings, write_file
from tests.support.servers import serving
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.config import read_gguf_spec
from xpu_llm.checkpoint.gguf.file import read_gguf
from xpu_llm.checkpoint.gguf.file_names import chosen_model, models_among

# ruff: noqa: F811


def contents(path):
    reader = gguf.GGUFReader(path)
    settings = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return (
        settings.pop("general.architecture"),
        settings,
        {t.name: (t.data, t.tensor_type) for t in reader.tensors},
    )


def split(source, target, most_tensors):
    """By the gguf package. Returns the parts."""
    architecture, settings, tensors = contents(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    write_file(target, architecture, settings, tensors, split_max_tensors=most_tensors)
    return sorted(target.parent.glob(f"{target.stem}-*"))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """With a tensor that holds settings."""
    model = write_model(folder := tmp_path_factory.mktemp("whole"), "llama3 rope", **SHAPE)
    convert(folder, path := folder / "model.gguf")
    return model, path


def test_a_split_file_is_the_same_model_by_any_of_its_names(whole, plan, tmp_path):
    parts = split(whole[1], tmp_path / "F32/model-F32.gguf", 8)
    assert differences(whole[0], engine_for(parts[0])).max() < 1e-3
    expected = plan(whole[1], "--json", "--memory-limit", "2GiB")
    for name in (parts[0], parts[2], parts[0].parent, tmp_path, f"{tmp_path}:f32"):
        assert plan(name, "--json", "--memory-limit", "2GiB") == expected


def test_a_part_that_is_missing_cut_off_or_foreign_is_named(whole, plan, tmp_path):
    parts, others = split(whole[1], tmp_path / "model.gguf", 8), split(whole[1], tmp_path / "other/a.gguf", 6)
    data = parts[1].read_bytes()
    for content, message in (
        (data[:-100], "is cut off"),
        (others[1].read_bytes(), "is not part 2 of"),
        (parts[2].read_bytes(), "is not part 2 of"),
        (None, "is missing: it is part 2 of the model's 3"),
    ):
        parts[1].write_bytes(content) if content else parts[1].unlink()
        status, output = plan(parts[0])
        assert (status, f"{parts[1]} {message}" in output) == (2, True), output


NAMES = [
    *(
        "M-Q2_K.gguf",
        "M-Q2_K_L.gguf",
        "M-UD-Q2_K_XL.gguf",
        "M-Q4_K_M.gguf",
        "M-UD-Q4_K_M.gguf",
        "m.iq4_xs.gguf",
    ),
    *("BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf", "M-F16.gguf"),
    *("mmproj-F16.gguf", "._M-F16.gguf", "imatrix_unsloth.gguf", "README.md"),
]


@pytest.mark.parametrize(
    ("tag", "index"),
    [
        ("Q2_K", 0),
        ("q2_k_xl", 2),
        ("UD-Q2_K_XL", 2),
        ("Q4_K_M", 3),
        ("IQ4_XS", 5),
        ("BF16", 6),
        ("F16", 8),
        (NAMES[1], 1),
    ],
)
def test_a_tag_picks_its_quantization(tag, index):
    assert chosen_model("a/b", models_among(NAMES), tag) == NAMES[index]


@pytest.mark.parametrize("tag", [None, "Q4", "Q8_0"])
def test_without_a_tag_that_fits_they_are_listed(tag):
    with pytest.raises(
        InputError, match=r"as in a/b:BF16\. It has BF16, F16, Q2_K, Q2_K_L, Q4_K_M, UD-Q2_K_XL"
    ):
        chosen_model("a/b", models_among(NAMES), tag)


def test_a_plan_from_the_hub_reads_only_headers(whole, plan, hub, tmp_path):
    parts = split(whole[1], tmp_path / "published/F32/model-F32.gguf", 8)
    convert(whole[1].parent, tmp_path / "published/model-Q4_K_M.gguf", q4_k_m)
    (tmp_path / "published/config.json").write_text("{}")
    hub.publish("owner/model_GGUF", tmp_path / "published")
    flags = "--json", "--memory-limit", "2GiB"
    assert plan("owner/model_GGUF:F32", *flags) == plan(whole[1], *flags)
    assert json.loads(plan("owner/model_GGUF:q4_k_m", *flags)[1])["format"] == "gguf"
    assert not [name for name in hub.downloads() if name.endswith("gguf")]
    status, output = plan("owner/model_GGUF")
    assert (status, "owner/model_GGUF:F32. It has F32, Q4_K_M" in output) == (2, True), output
    parts[0].write_bytes(parts[0].read_bytes()[:-9])
    hub.publish("owner/cut", tmp_path / "published")
    parts[2].unlink()
    hub.publish("owner/lacking", tmp_path / "published")
    assert f"owner/cut/F32/{parts[0].name} is cut off" in plan("owner/cut:F32")[1]
    assert f"owner/lacking has no F32/{parts[2].name}" in plan("owner/lacking:F32")[1]


@pytest.mark.slow
def test_a_split_model_is_served_from_the_hub_and_then_from_the_cache(small_model, hub, tmp_path):
    write_checkpoint(tmp_path, vocab_size=49152, hidden_size=32, intermediate_size=64, num_attention_heads=4)
    convert(tmp_path, tmp_path / "model.gguf", lambda name: Type.IQ4_NL, tokenizer_settings(small_model))
    split(tmp_path / "model.gguf", tmp_path / "published/model-IQ4_NL.gguf", 8)
    hub.publish("owner/model", tmp_path / "published")
    texts = set()
    for env in (hub.env, hub.env | {"HF_HUB_OFFLINE": "1"}):
        with serving(name := "owner/model:IQ4_NL", "--max-model-len", 64, env=env) as server:
            reply = server.client.completions.create(model=name, prompt="Hi", max_tokens=5, temperature=0)
            texts.add(reply.choices[0].text)
    assert len(texts) == 1


TOWER = {"v.blk.0.attn_q.weight": np.ones((8, 8), "f"), "mm.mm_input_projection.weight": np.ones((8, 8), "f")}


def test_ollamas_gemma_3_scales_its_positions_though_it_does_not_say_so(tmp_path):
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    model = write_model(
        tmp_path, "gemma3", **CASES["gemma3"], rope_parameters=ropes, max_position_embeddings=131072
    )
    convert(tmp_path, tmp_path / "usual.gguf")
    _, settings, tensors = contents(tmp_path / "usual.gguf")
    settings = {key: value for key, value in settings.items() if "rope." not in key and "epsilon" not in key}
    settings |= {"gemma3.vision.block_count": 1, "gemma3.mm.tokens_per_image": 256}
    settings["tokenizer.ggml.tokens"] = list(map(str, range(302)))
    path = write_file(tmp_path / "sha256-12ab", "gemma3", settings, tensors | TOWER)
    assert differences(model, engine_for(path)).max() < 1e-3
    assert "<start_of_turn>" in read_gguf(path).settings.text("tokenizer.chat_template")


def test_ollamas_gpt_oss_has_names_of_its_own(tmp_path):
    model = write_model(tmp_path, "gpt_oss", **CONVERTED["gpt_oss"]["changes"])
    convert(tmp_path, tmp_path / "usual.gguf", header=CONVERTED["gpt_oss"])
    _, settings, tensors = contents(tmp_path / "usual.gguf")
    lacking = "expert_feed_forward_length", "scaling.type", "truncate", "beta_fast", "beta_slow"
    settings = {
        key.replace("gpt-oss", "gptoss"): v for key, v in settings.items() if not key.endswith(lacking)
    }
    for names in (
        ("attn_output", "attn_out"),
        ("sinks.weight", "sinks"),
        ("post_attention_norm", "ffn_norm"),
    ):
        tensors = {name.replace(*names): tensor for name, tensor in tensors.items()}
    path = write_file(
        tmp_path / "sha256-12ab", "gptoss", settings | {"tokenizer.ggml.pre": "default"}, tensors
    )
    assert differences(model, engine_for(path)).max() < 1e-3
    assert read_gguf(path).settings.text("tokenizer.ggml.pre") == "gpt-4o"


def text(content):
    return struct.pack("<Q", len(content)) + content


@pytest.mark.parametrize(
    "claim",
    [
        struct.pack("<QQ", 1 << 40, 0),
        struct.pack("<QQ", 0, 1 << 30),
        struct.pack("<QQQ", 0, 1, 1 << 29),
        struct.pack("<QQ", 0, 1) + text(b"general.name") + struct.pack("<IQ", 8, 1 << 29),
        struct.pack("<QQ", 0, 1) + text(b"general.tags") + struct.pack("<IIQ", 9, 0, 1 << 29),
        struct.pack("<QQ", 0, 1) + text(b"tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 1 << 26),
        struct.pack("<QQ", 1, 0) + text(b"a") + struct.pack("<IQQIQ", 2, 1 << 62, 1 << 62, 0, 0),
    ],
)
def test_absurd_sizes_are_refused_in_little_memory_though_the_file_is_large(tmp_path, claim):
    with (path := tmp_path / "model.gguf").open("wb") as file:
        file.write(b"GGUF\3\0\0\0" + claim)
        file.truncate(1 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"claims|ends at byte"):
            read_gguf_spec(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rounds", [60, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", ["gemma4", "nemotron_h", "deepseek_v3", "llama4", "granitemoehybrid", "lfm2_moe"]
)
def test_a_mutated_header_is_read_or_refused(tmp_path, name, rounds):
    write_model(tmp_path, name, **CONVERTED[name]["changes"])
    lists = {"tokenizer.ggml.tokens": list(map(str, range(301)))}
    convert(tmp_path, path := tmp_path / "model.gguf", settings=lists, header=CONVERTED[name])
    size, generator, refused = gguf.GGUFReader(path).data_offset, random.Random(0), 0
    header = path.read_bytes()[:size]
    places = [*range(header.index(b"tokenizer.ggml") + 60)] * 4 + [*range(size)]
    for _ in range(rounds):
        mutated = bytearray(header)
        for place in generator.choices(places, k=generator.choice([1, 1, 3])):
            new = generator.choice(
                [b"\0", b"\1", b"\x09", b"\xff" * 4, b"\xff\xff\xff\x7f", generator.randbytes(1)]
            )
            mutated[place : place + len(new)] = new
        with path.open("r+b") as file:
            file.write(mutated[:size])
        try:
            read_gguf_spec(path)
        except InputError:
            refused += 1
    assert rounds / 2 < refused < rounds
