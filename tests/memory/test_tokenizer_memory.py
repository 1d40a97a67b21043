import itertools
import json
import random
import string
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import tokenizers
import transformers

from tests.support.plans import planned
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.memory import reserves
from xpu_llm.memory.buffer import Lifetime

# With what the server process has imported by then. It prints what it holds and its peak, in KiB.
LOAD = """
import random
import sys
from xpu_llm.cli import serve
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.checkpoint.source import ModelSource

serve.keep_torch_out()
tokenizer = Tokenizer(ModelSource(sys.argv[1]), None, False)
for seed in range(4000):  # short enough to be cached as words
    tokenizer.encode("".join(random.Random(seed).choices("abcde", k=200)), True, 1000)
status = dict(line.split()[:2] for line in open("/proc/self/status") if line.endswith("kB\\n"))
print(status["RssAnon:"], int(status["VmHWM:"]) - int(status["RssFile:"]))
"""
OWN_CODE = """
from transformers import GemmaTokenizer

class Reversed(GemmaTokenizer):
    def __init__(self, merges=(), **options):
        super().__init__(merges=merges[::-1], **options)
"""
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def write_tokenizer(folder, size, letters, joined=False, **config):
    """Like Gemma's and Llama 3's, it has over two merges a token, and tokens of about eight bytes."""
    words = (word for length in range(1, 9) for word in itertools.product(letters, repeat=length))
    texts = list(map("".join, itertools.islice(words, size - 3)))
    merges = [
        [text[:cut], text[cut:]]
        for index, text in enumerate(texts)
        for cut in range(1, min(len(text), 4 if index % 4 == 0 else 3))
    ]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", ignore_merges=joined))
    content = json.loads(backend.to_str())
    content["model"]["vocab"] = {text: id for id, text in enumerate(["<unk>", "<bos>", "<eos>", *texts])}
    content["model"]["merges"] = list(map(" ".join, merges)) if joined else merges
    (folder / "tokenizer.json").write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def assert_equals_transformers(name, trust_remote_code=False):
    ours = Tokenizer(ModelSource(name), None, trust_remote_code).pretrained
    theirs = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    assert type(ours).__name__ == type(theirs).__name__
    assert json.loads(ours.backend_tokenizer.to_str()) == json.loads(theirs.backend_tokenizer.to_str())
    assert (ours.chat_template, ours.special_tokens_map) == (theirs.chat_template, theirs.special_tokens_map)


@pytest.mark.parametrize(
    ("size", "kind"),
    [(128_256, "PreTrainedTokenizerFast"), pytest.param(262_144, "GemmaTokenizer", marks=pytest.mark.slow)],
)
def test_a_large_tokenizer_stays_within_the_plan(tmp_path, size, kind):
    write_tokenizer(tmp_path, size, SPACE + "abcdeé", tokenizer_class=kind)
    output = subprocess.run([sys.executable, "-c", LOAD, tmp_path], stdout=subprocess.PIPE, check=True).stdout
    held_bytes, peak_bytes = (1024 * int(word) for word in output.split())
    plan = planned("SmolLM2-1.7B-Instruct", "--memory-limit 8GiB")
    allowed = Counter()
    for buffer in reserves.of_server(replace(plan.config.model, vocab_size=size), plan.limits, 0):
        if "tokenizer" in buffer.name or buffer.name == "server process":
            allowed[buffer.lifetime] += buffer.bytes
    assert held_bytes <= allowed[Lifetime.RUN]
    assert peak_bytes <= allowed[Lifetime.RUN] + allowed[Lifetime.LOAD]


@pytest.mark.parametrize("joined", [False, True], ids=["pairs", "joined"])
@pytest.mark.parametrize(
    "kind", ["PreTrainedTokenizerFast", "GemmaTokenizer", "GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer"]
)
def test_the_tokenizer_equals_transformers(tmp_path, kind, joined):
    letters = SPACE + 'a"\\\n[],' + ("" if joined else " ")
    write_tokenizer(tmp_path, 900, letters, joined, tokenizer_class=kind, pad_token="<p>", chat_template="x")
    assert_equals_transformers(str(tmp_path))


def test_a_class_that_builds_another_model_equals_transformers(tmp_path):
    write_tokenizer(tmp_path, 50, "ab", tokenizer_class="BertTokenizer")
    assert_equals_transformers(str(tmp_path))


def test_a_models_own_code_gets_all_merges(tmp_path):
    write_tokenizer(tmp_path, 50, "ab", auto_map={"AutoTokenizer": [None, "own.Reversed"]})
    (tmp_path / "own.py").write_text(OWN_CODE)
    assert_equals_transformers(str(tmp_path), trust_remote_code=True)


@pytest.mark.parametrize("merge", [5, "ab", ["a", "b", "a"], ["a", "c"]], ids=str)
def test_a_damaged_merge_is_refused(tmp_path, merge):
    write_tokenizer(tmp_path, 50, "ab", tokenizer_class="PreTrainedTokenizerFast")
    content = json.loads((path := tmp_path / "tokenizer.json").read_text())
    content["model"]["merges"].append(merge)
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match="Cannot load the tokenizer"):
        Tokenizer(ModelSource(str(tmp_path)), None, False)


@pytest.mark.parametrize("kind", ["unigram", pytest.param("own code", marks=pytest.mark.slow)])
def test_a_tokenizer_that_transformers_loads_alone_stays_within_the_plan(tmp_path, kind):
    if kind == "unigram":
        draw = random.Random(0)
        pieces = {"".join(draw.choices(string.ascii_lowercase, k=draw.randint(3, 9))) for _ in range(40_000)}
        model = tokenizers.models.Unigram(
            [(piece, -draw.random()) for piece in ("<unk>", *sorted(pieces))], 0
        )
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model)).save_pretrained(
            tmp_path
        )
    else:
        write_tokenizer(
            tmp_path, 49_000, SPACE + "abcdeé", auto_map={"AutoTokenizer": [None, "own.Reversed"]}
        )
        (tmp_path / "own.py").write_text(OWN_CODE)
    program = LOAD.replace("None, False", "None, True").replace("4000", "10")
    output = subprocess.run(
        [sys.executable, "-c", program, tmp_path], stdout=subprocess.PIPE, check=True
    ).stdout
    held_bytes, peak_bytes = (1024 * int(word) for word in output.split())
    plan = planned("SmolLM2-1.7B-Instruct", f"--tokenizer {tmp_path} --trust-remote-code")
    allowed = Counter()
    for buffer in plan.server_buffers:
        if "tokenizer" in buffer.name or buffer.name == "server process":
            allowed[buffer.lifetime] += buffer.bytes
    assert held_bytes <= allowed[Lifetime.RUN]
    assert peak_bytes <= allowed[Lifetime.RUN] + allowed[Lifetime.LOAD]
