"""What a model's files say about pooling."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.float_tensors import FloatTensors
from xpu_llm.checkpoint.pooling import read_pooling
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.spec.pooling import LogitScore, Normalize

BERT = {"model_type": "bert", "architectures": ["BertModel"], "hidden_size": 8, "max_position_embeddings": 64}
QWEN = BERT | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}


def modules(*kinds):
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    types = [f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds)]
    return {"modules.json": [{"path": path, "type": name} for path, name in zip(paths, types, strict=True)]}


def source(folder, config, files=None):
    for name, content in ({"config.json": config} | (files or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\ufeff" + json.dumps(content))
    return ModelSource(str(folder), load_format="safetensors")


def test_a_decoder_pools_only_if_its_files_its_name_or_the_flag_say_so(tmp_path):
    chat = source(tmp_path / "rerank-work/Qwen3-0.6B", QWEN)
    assert read_pooling(chat, None) is None
    assert read_pooling(chat, "pooling").steps == (Normalize(),)
    reranker = read_pooling(source(tmp_path / "Qwen3-Reranker-0.6B", QWEN), "auto")
    assert (reranker.steps, reranker.score_activation) == ((LogitScore("yes", "no", True),), "sigmoid")
    last = {"1_Pooling/config.json": {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}}
    embedder = source(tmp_path / "mine", QWEN, modules("Pooling", "Normalize") | last)
    assert (read_pooling(embedder, None).mode, read_pooling(embedder, "generate")) == ("last", None)
    with pytest.raises(InputError, match="BertModel, which cannot generate"):
        read_pooling(source(tmp_path / "bert", BERT), "generate")


def test_the_limit_is_the_least_that_a_file_names(tmp_path):
    roberta, unlimited = BERT | {"model_type": "xlm-roberta"}, {"model_max_length": 10**30}
    assert (
        read_pooling(source(tmp_path, roberta, {"tokenizer_config.json": unlimited}), None).max_tokens == 62
    )
    files = modules("Pooling") | {
        "1_Pooling/config.json": {},
        "sentence_bert_config.json": {"max_seq_length": 20},
    }
    assert read_pooling(source(tmp_path, roberta, files), None).max_tokens == 20


@pytest.mark.parametrize(
    ("config", "files", "words"),
    [
        ({}, modules("Pooling") | {"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}, "mode max"),
        (
            {},
            modules("Pooling") | {"1_Pooling/config.json": {"pooling_mode": ["cls", "mean"]}},
            "cls with mean",
        ),
        ({}, modules("Pooling", "LayerNorm") | {"1_Pooling/config.json": {}}, "models.LayerNorm"),
        ({}, modules("Pooling"), "no 1_Pooling/config.json"),
        ({}, modules("Dense"), "before any pooling"),
        ({}, modules(), "no Pooling module"),
        ({}, {"modules.json": {}}, "a JSON list"),
        ({"architectures": ["BertForSequenceClassification"]}, {}, "2 labels"),
        ({"architectures": ["BertForTokenClassification"]}, {}, "BertForTokenClassification"),
        (
            {},
            modules("Pooling")
            | {"1_Pooling/config.json": {"include_prompt": False}}
            | {"config_sentence_transformers.json": {"prompts": {"q": "Find: "}, "default_prompt_name": "q"}},
            "include_prompt",
        ),
    ],
)
def test_what_is_lacking_is_refused_by_name(tmp_path, config, files, words):
    with pytest.raises(InputError, match=words):
        read_pooling(source(tmp_path, BERT | config, files), None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_are_read_as_torch_reads_them(tmp_path, dtype):
    values = torch.randn(5, 3).to(dtype)
    save_file({"bert.dense.weight": values, "codes": values.to(torch.int8)}, tmp_path / "model.safetensors")
    tensors = FloatTensors(ModelSource(str(tmp_path)), ["model.safetensors"])
    assert np.array_equal(tensors.whole("dense.weight", (5, 3)), values.float())
    assert np.array_equal(tensors.row("dense.weight", 4, 3), values[4].float())
    for name, words in (
        ("dense.weight", "the shape"),
        ("codes", "stored as I8"),
        ("other", "no tensor other"),
    ):
        with pytest.raises(InputError, match=words):
            tensors.whole(name, (3, 5))
