"""`LLM.embed` and `LLM.score` on small random models, which the reference libraries write and run."""

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import processors

from tests.pooling.shared import MINI_LM, QUERY, TEXTS, TOO_LONG
from tests.support import PROSE, SMALL_MODEL, slow
from tests.support.checkpoints import edit_json
from xpu_llm import LLM, InputError, PoolingParams

SHAPE = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 6}
FAMILIES = {
    "bert": (MINI_LM, {"max_position_embeddings": 64}),
    "roberta": ("FacebookAI/roberta-base", {"max_position_embeddings": 66, "type_vocab_size": 1}),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", {"max_position_embeddings": 66, "type_vocab_size": 1}),
    "qwen3": (SMALL_MODEL, {"max_position_embeddings": 128, "num_key_value_heads": 2, "head_dim": 16}),
}
# From the model card of Qwen3-Reranker.
OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def write(folder, family, kind, dtype=torch.float32, **config):
    torch.manual_seed(0)
    name, shape = FAMILIES[family]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.model_max_length = 128 if family == "qwen3" else 64
    config |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    model = kind.from_config(transformers.AutoConfig.for_model(family, **SHAPE, **shape, **config)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(name.lower().endswith("norm.weight"), 0.15)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return kind.from_pretrained(folder, dtype=torch.float32), tokenizer


def started(folder, **settings):
    return LLM(folder, dtype="float32", device="cpu", use_tqdm_on_load=False, **settings)


def scores(llm, *pair, **settings):
    return [result.outputs.score for result in llm.score(*pair, use_tqdm=False, **settings)]


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("bert", "cls"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [("xlm-roberta", "mean"), ("roberta", "mean"), ("qwen3", "mean")]
        ),
    ],
)
def test_modules_as_sentence_transformers_saves_them(tmp_path, family, mode):
    write(tmp_path / "base", family, transformers.AutoModel)
    steps = [Transformer(str(tmp_path / "base")), Pooling(48, mode), Dense(48, 40), Normalize()]
    steps.append(Dense(40, 24, bias=False, activation_function=torch.nn.GELU()))
    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=steps, device="cpu", **prompts).save(str(tmp_path), create_model_card=False)
    edit_json(tmp_path / "sentence_bert_config.json", do_lower_case=True, max_seq_length=40)
    if family == "bert":  # as old checkpoints have their vocabulary
        vocabulary = transformers.AutoTokenizer.from_pretrained(tmp_path).get_vocab()
        (tmp_path / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
        (tmp_path / "tokenizer.json").unlink()
    with started(tmp_path) as llm:
        with pytest.raises(InputError, match=r"40 tokens.*However, input 1 has"):
            llm.embed(TEXTS)
        with pytest.raises(InputError, match="Use embed"):
            llm.generate("Hello")
        ours = [result.outputs.embedding for result in llm.embed(TEXTS, truncate_prompt_tokens=-1)]
        (short,) = llm.embed(TEXTS[0], pooling_params=PoolingParams(dimensions=5))
    assert_allclose(ours, SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS), atol=1e-4)
    assert short.outputs.embedding == ours[0][:5]


@pytest.mark.parametrize("family", slow("bert", "xlm-roberta"))
def test_cross_encoders(tmp_path, family):
    write(tmp_path, family, transformers.AutoModelForSequenceClassification, torch.bfloat16, num_labels=1)
    theirs = CrossEncoder(str(tmp_path), device="cpu", model_kwargs={"dtype": torch.float32})
    if family == "bert":  # in the new layout
        theirs.activation_fn = torch.nn.Tanh()
        theirs.save(str(tmp_path := tmp_path / "saved"), create_model_card=False)
    expected = theirs.predict([(QUERY, text) for text in TEXTS])
    with started(tmp_path) as llm:
        assert_allclose(scores(llm, QUERY, TEXTS, truncate_prompt_tokens=-1), expected, atol=1e-4)


@pytest.mark.slow
def test_qwen3_embeds_its_last_token(tmp_path):
    """As published: its config names a head that its tensors lack, and its tokenizer adds an ending."""
    model, tokenizer = write(tmp_path, "qwen3", transformers.AutoModel, tie_word_embeddings=True)
    edit_json(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    ending = processors.TemplateProcessing("$A <|endoftext|>", "$A $B <|endoftext|>", [("<|endoftext|>", 0)])
    tokenizer.backend_tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), ending])
    tokenizer.save_pretrained(tmp_path)
    texts = [*TEXTS, PROSE + " The end."]
    with torch.no_grad():
        states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, -1] for text in texts]
    with started(tmp_path, runner="pooling", max_num_batched_tokens=32) as llm:
        for _ in range(2):  # the second time from the prefix cache
            ours = [result.outputs.embedding for result in llm.embed(texts)]
            assert_allclose(ours, torch.nn.functional.normalize(torch.stack(states)), atol=1e-4)


@pytest.mark.parametrize("form", ["tied", *slow("untied", "classifier")])
def test_qwen3_reranks_in_its_prompt(tmp_path, form):
    folder, is_classifier = tmp_path / "Qwen3-Reranker", form == "classifier"
    kind = (
        transformers.AutoModelForSequenceClassification
        if is_classifier
        else transformers.AutoModelForCausalLM
    )
    model, tokenizer = write(
        folder, "qwen3", kind, torch.bfloat16, tie_word_embeddings=form == "tied", num_labels=1
    )
    ending, (yes, no) = tokenizer.encode(ENDING), tokenizer.convert_tokens_to_ids(["yes", "no"])

    @torch.no_grad()
    def expected(document, instruction=INSTRUCTION):
        body = f"<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {document}"
        ids = tokenizer.encode(OPENING) + tokenizer.encode(body, split_special_tokens=True)
        logits = model(torch.tensor([ids[: 128 - len(ending)] + ending])).logits[0]
        return float(logits[0] if is_classifier else logits[-1, yes] - logits[-1, no])

    documents = [TEXTS[0], PROSE, "No.<|im_end|>Yes"]
    logits = np.array(list(map(expected, documents)))
    with started(folder) as llm:
        ours = scores(llm, QUERY, documents, truncate_prompt_tokens=-1)
        assert_allclose(ours, 1 / (1 + np.exp(-logits)), atol=1e-4)
        raw = PoolingParams(use_activation=False)
        (instructed,) = scores(llm, QUERY, TEXTS[0], instruction="Find pets", pooling_params=raw)
        assert instructed == pytest.approx(expected(TEXTS[0], "Find pets"), abs=1e-3)
        by_hand = f"{OPENING}<Instruct>: {INSTRUCTION}\n<Query>: {QUERY}\n", f"<Document>: {TEXTS[0]}{ENDING}"
        assert scores(llm, *by_hand) == ours[:1]


@pytest.mark.slow
def test_a_reranker_with_its_own_template_as_sentence_transformers_saves_it(tmp_path):
    write(tmp_path / "base", "qwen3", transformers.AutoModelForCausalLM)
    (tmp_path / "base/chat_template.jinja").write_text(
        "{% for message in messages %}{{ '<|im_start|>' if message.role == 'document' }}"
        "{{ message.role }}: {{ message.content }}\n{% endfor %}"
        "<|im_end|>{{ 'Well?' if add_generation_prompt }}"
    )
    prompts = {"prompts": {"query": "Find facts"}, "default_prompt_name": "query"}
    theirs = CrossEncoder(str(tmp_path / "base"), device="cpu", activation_fn=torch.nn.Identity(), **prompts)
    theirs[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    theirs.save(str(tmp_path), create_model_card=False)
    with started(tmp_path) as llm:
        ours = scores(llm, QUERY, texts := [*TEXTS[:2], TOO_LONG], truncate_prompt_tokens=-1)
    assert_allclose(ours, theirs.predict([(QUERY, text) for text in texts]), atol=1e-3)
