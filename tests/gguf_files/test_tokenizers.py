import json

import pytest
import tokenizers
import transformers
from gguf import TokenType
from tokenizers import normalizers, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.support.gguf_files import tokenizer_settings, write_file
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.tokenizer import write_tokenizer_files
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.frontend.defaults import read_defaults
from xpu_llm.frontend.tokenizer import Tokenizer

TEXT = (
    "  I'M sure we'll pay 1234567.89 for   3\u00bd caf\u00e9s (cafe\u0301s)!\r\n\n"
    "1. if x<=0:\n\t\treturn CamelCase\n"
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u4f60\u597d \U0001f999 \u041f\u0440\u0438\u0432\u0435\u0442  "
)
CHAT = [{"role": "user", "content": TEXT}]
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def source_of(tmp_path, settings, architecture="llama"):
    return ModelSource(str(write_file(tmp_path / "model.gguf", architecture, settings, {})))


def ids_of(tokenizer, text):
    return tokenizer.encode(text, True, 1000).token_ids


@pytest.fixture(scope="module")
def byte_level(small_model):
    return tokenizer_settings(small_model)


@pytest.fixture(scope="module")
def sentence_piece():
    """A tokenizer that the tokenizers package trained, and its settings in a file."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    trained.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    reserved = ["<unk>", "<s>", "</s>", "<|end|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=340, special_tokens=reserved, show_progress=False)
    trained.train_from_iterator([*TEXT[:70].split(), "the theme there", "return turn"], trainer)
    tokens = list(map(trained.id_to_token, range(trained.get_vocab_size())))
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, TokenType.USER_DEFINED]
    kinds += [TokenType.BYTE] * 256 + [TokenType.NORMAL] * (len(tokens) - len(reserved))
    return trained, {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-float(index) for index in range(len(tokens))],
        "tokenizer.ggml.token_type": kinds,
    }


def test_tokens_and_template_equal_the_originals_in_memory_and_in_files(tmp_path, small_model, byte_level):
    source = source_of(tmp_path, byte_level)
    original = tokenizers.Tokenizer.from_file(str(small_model / "tokenizer.json"))
    chat = transformers.AutoTokenizer.from_pretrained(small_model).apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True
    )
    (folder := tmp_path / "files").mkdir()
    write_tokenizer_files(source.gguf_file(), folder)
    for tokenizer in (Tokenizer(source, None, False), Tokenizer(ModelSource(str(folder)), None, False)):
        assert ids_of(tokenizer, TEXT) == original.encode(TEXT).ids
        assert tokenizer.encode_chat(CHAT, True, 1000).token_ids == original.encode(chat).ids
        assert tokenizer.backend.decode(ids_of(tokenizer, f"<|im_start|>{TEXT}")) == TEXT
        assert tokenizer.end_token == 2
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [2, 0]


@pytest.mark.parametrize("pre", ["qwen2", "qwen35", "llama-bpe"])
def test_words_are_cut_as_transformers_cuts_them(tmp_path, pre):
    settings = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": ["<|begin|>", "a", "b", "ab", "ba"],
        "tokenizer.ggml.token_type": [TokenType.CONTROL, *[TokenType.NORMAL] * 4],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 0,
    }
    ours = Tokenizer(source_of(tmp_path, settings), None, False)
    if pre == "llama-bpe":
        split = pre_tokenizers.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
        cutter = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        assert ids_of(ours, "ba") == [0, 4]
    else:
        kind = transformers.Qwen2Tokenizer if pre == "qwen2" else transformers.Qwen3_5Tokenizer
        theirs = kind().backend_tokenizer
        cutter = theirs.pre_tokenizer
        assert ours.backend.normalizer.normalize_str(TEXT) == theirs.normalizer.normalize_str(TEXT)
        assert ids_of(ours, "ba") == [2, 1]
    assert ours.backend.pre_tokenizer.pre_tokenize_str(TEXT) == cutter.pre_tokenize_str(TEXT)


def test_sentence_piece_is_rebuilt_from_its_scores(tmp_path, sentence_piece):
    trained, settings = sentence_piece
    tokenizer = Tokenizer(source := source_of(tmp_path, settings), None, False)
    for text in (TEXT, "there, the theme<|end|> return"):
        assert ids_of(tokenizer, text) == [1, *trained.encode(text).ids]
    assert tokenizer.backend.decode(ids_of(tokenizer, TEXT)) == TEXT
    assert read_defaults(source).end_tokens == {2, 3}


def test_settings_decide_what_surrounds_a_text(tmp_path, sentence_piece):
    trained, settings = sentence_piece
    flags = {"add_bos_token": False, "add_eos_token": True, "add_space_prefix": False}
    settings = settings | {f"tokenizer.ggml.{key}": value for key, value in flags.items()}
    tokenizer = Tokenizer(source_of(tmp_path, settings, "phi3"), None, False)
    assert ids_of(tokenizer, "<|end|>\n t") == [3, trained.token_to_id("t"), 2]


def test_a_files_sampling_settings_are_the_defaults(tmp_path):
    source = source_of(tmp_path, {"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    assert read_defaults(source).sampling.items() >= {"temperature": 0.6, "top_k": 20}.items()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "t5"}, "model is t5.*--tokenizer"),
        ({"model": "gpt2", "pre": "falcon"}, "pre is falcon.*--tokenizer"),
        ({"model": "gpt2"}, "pre is missing.*--tokenizer"),
        ({"model": "gpt2", "pre": "qwen2", "merges": ["no such"]}, "merges has 'no such'"),
        ({"scores": [1.0]}, "scores has 1 entries"),
        ({"tokens": [1, 2]}, "tokens must be a list of str"),
        ({"eos_token_id": 999}, "eos_token_id must be one of"),
    ],
)
def test_other_tokenizers_are_refused_by_name(tmp_path, sentence_piece, changes, message):
    settings = sentence_piece[1] | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    with pytest.raises(InputError, match=message):
        Tokenizer(source_of(tmp_path, settings), None, False)
