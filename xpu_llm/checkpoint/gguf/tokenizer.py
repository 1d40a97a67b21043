"""The tokenizer in a GGUF file, as transformers' object or as the files that it reads."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.file import GgufFile, read_gguf
from xpu_llm.checkpoint.gguf.splitting import SPLITTINGS
from xpu_llm.checkpoint.gguf.vocabulary import KEYS, Kind, Vocabulary, generation_config

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_TEMPLATE = "tokenizer.chat_template"  # further ones have a name after a dot
_WAY_OUT = "Use the original model's tokenizer (on the command line, with --tokenizer)."
# Phi-3's other added tokens swallow the white space after them, which the file does not record.
_KEEP_SPACE_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")
_Json = dict[str, Any]


def write_tokenizer_files(path: Path, folder: Path) -> None:
    """tokenizer.json, tokenizer_config.json with the chat template, and generation_config.json."""
    file = read_gguf(path)
    tokenizer, config = _describe(file)
    contents = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": config | {"tokenizer_class": "PreTrainedTokenizerFast"},
        "generation_config.json": generation_config(file),
    }
    for name, content in contents.items():
        with (folder / name).open("w", encoding="utf-8") as target:
            json.dump(content, target, ensure_ascii=False)


def load_tokenizer(path: Path) -> Any:
    """What transformers would load from those files, in the memory that the plan allows.

    It copies a tokenizer by way of JSON, which for a large vocabulary takes hundreds of MiB. So it gets
    one that has only the added tokens, and the others are put in afterwards.
    """
    tokenizer, config = _describe(read_gguf(path))
    settings = tokenizer.pop("model")
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokenizer["model"] = {"type": settings.pop("type"), "vocab": added, "merges": []}
    model = tokenizers.models.BPE(**settings)
    del settings
    from transformers import PreTrainedTokenizerFast  # slow, and not needed by a run that is refused

    small = tokenizers.Tokenizer.from_str(json.dumps(tokenizer))
    pretrained = PreTrainedTokenizerFast(tokenizer_object=small, name_or_path=str(path), **config)
    pretrained.backend_tokenizer.model = model
    return pretrained


def _describe(file: GgufFile) -> tuple[_Json, _Json]:
    """The tokenizer and its config."""
    if (kind := file.settings.text(KEYS + "model", "none")) not in ("gpt2", "llama", "gemma4"):
        raise InputError(f"{file.path}: {KEYS}model is {kind}. Supported: gpt2, llama, gemma4. {_WAY_OUT}")
    vocabulary = Vocabulary(file)
    tokenizer = _byte_level(file, vocabulary) if kind == "gpt2" else _sentence_piece(file, vocabulary)
    config: _Json = {"clean_up_tokenization_spaces": False}
    for name, role in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        # transformers would make an ordinary token special, and no longer merge it with its neighbours.
        if (token := vocabulary.named(role)) is not None and vocabulary.is_added(token):
            config[f"{name}_token"] = vocabulary.texts[token]
    templates = {
        key.removeprefix(_TEMPLATE)[1:] or "default": file.settings.text(key)
        for key in file.settings.values
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    }
    if templates:
        config["chat_template"] = templates if len(templates) > 1 else next(iter(templates.values()))
    return tokenizer, config


def _byte_level(file: GgufFile, vocabulary: Vocabulary) -> _Json:
    name = file.settings.text(KEYS + "pre", "missing")
    if name in ("missing", "default") and "<|start_header_id|>" in vocabulary.ids:  # early files of Llama 3
        name = "llama-bpe"
    if (splitting := SPLITTINGS.get(name)) is None:
        raise InputError(f"{file.path}: {KEYS}pre is {name}. Supported: {', '.join(SPLITTINGS)}. {_WAY_OUT}")
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        **_around_model(file, vocabulary, splitting.adds_bos, strips_after_added=False),
        "normalizer": {"type": "NFC"}
        if file.settings.flag(KEYS + "normalizer.nfc", splitting.composes)
        else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "decoder": to_bytes,
        "model": {
            "type": "BPE",
            "ignore_merges": splitting.prefers_whole_words,
            "vocab": vocabulary.ids,
            "merges": list(_listed_merges(file, vocabulary)),
        },
    }


def _listed_merges(file: GgufFile, vocabulary: Vocabulary) -> Iterator[tuple[str, str]]:
    ids, texts = vocabulary.ids, vocabulary.texts
    for merge in file.token_list(KEYS + "merges", str):
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise InputError(f"{file.path}: {KEYS}merges has {merge!r}, but lacks its tokens. {_WAY_OUT}")
        yield texts[ids[left]], texts[ids[right]]  # shared strings save memory


def _sentence_piece(file: GgufFile, vocabulary: Vocabulary) -> _Json:
    normalizers: list[_Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[_Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    is_gemma4 = file.settings.text(KEYS + "model") == "gemma4"  # which lists its merges
    if not is_gemma4 and file.settings.flag(KEYS + "add_space_prefix", True):
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown, is_phi3 = vocabulary.named("unknown"), file.settings.text("general.architecture") == "phi3"
    return {
        **_around_model(file, vocabulary, adds_bos=True, strips_after_added=is_phi3),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": None if unknown is None else vocabulary.texts[unknown],
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocabulary.ids,
            "merges": list(_listed_merges(file, vocabulary)) if is_gemma4 else _merges_by_score(vocabulary),
        },
    }


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best token, and of equals the leftmost.

    Equal scores are those of runs of white space. There the leftmost pair is the one with the longest start.
    """
    scores, ids, texts = vocabulary.per_token("scores", float), vocabulary.ids, vocabulary.texts
    merges = [
        (texts[ids[text[:cut]]], texts[ids[text[cut:]]])  # shared, as above
        for text, kind in zip(texts, vocabulary.kinds, strict=True)
        if kind == Kind.NORMAL
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    merges.sort(key=lambda pair: len(pair[0]), reverse=True)
    merges.sort(key=lambda pair: scores[ids[pair[0] + pair[1]]], reverse=True)
    return merges


def _around_model(file: GgufFile, vocabulary: Vocabulary, adds_bos: bool, strips_after_added: bool) -> _Json:
    added = [
        {
            "id": token,
            "content": text,
            "special": vocabulary.kinds[token] != Kind.USER_DEFINED,
            "rstrip": strips_after_added and text not in _KEEP_SPACE_IN_PHI3,
            **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
        }
        for text, token in vocabulary.ids.items()
        if text and vocabulary.is_added(token)
    ]
    ends = {
        role: token
        for role, default in (("bos", adds_bos), ("eos", False))
        if file.settings.flag(f"{KEYS}add_{role}_token", default)
        and (token := vocabulary.named(role)) is not None
    }
    texts = {role: vocabulary.texts[token] for role, token in ends.items()}
    processor = {
        "type": "TemplateProcessing",
        "single": list(_framed("A", texts)),
        "pair": [*_framed("A", texts), *_framed("B", texts)],
        "special_tokens": {
            text: {"id": text, "ids": [ends[role]], "tokens": [text]} for role, text in texts.items()
        },
    }
    return {"version": "1.0", "added_tokens": added, "post_processor": processor}


def _framed(sequence: str, ends: dict[str, str]) -> Iterator[_Json]:
    if "bos" in ends:
        yield {"SpecialToken": {"id": ends["bos"], "type_id": 0}}
    yield {"Sequence": {"id": sequence, "type_id": 0}}
    if "eos" in ends:
        yield {"SpecialToken": {"id": ends["eos"], "type_id": 0}}
