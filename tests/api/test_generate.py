"""`generate` on native layers, against transformers' own layers on the same weights."""

import threading

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.support.checkpoints import write_checkpoint
from tests.support.lowbit import IDS
from xpu_llm.lowbit.layers import LowBitLinear
from xpu_llm.transformers import AutoModelForCausalLM

WINDOWED = {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
DETAILS = {"return_dict_in_generate": True, "output_logits": True}


def both(folder):
    """float32 has no rounding of activations to blur the comparison."""
    model = AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="float32")
    return model, transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def module_calls(monkeypatch):
    calls, forward = [], LowBitLinear.forward
    monkeypatch.setattr(LowBitLinear, "forward", lambda self, x: calls.append(self) or forward(self, x))
    return calls


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}),
        ("qwen2", WINDOWED),
        ("mistral", {"sliding_window": 11}),
    ],
)
def test_a_padded_batch_across_steps_and_cache_growth(tmp_path, module_calls, family, config):
    write_checkpoint(tmp_path, family, eos_token_id=None, pad_token_id=0, **config)
    (model, floats), ids = both(tmp_path), torch.randint(1, 300, (3, 120))
    mask = (torch.arange(120) >= torch.tensor([[0], [100], [7]])).long()
    ours, theirs = (
        m.generate(ids, attention_mask=mask, max_new_tokens=145, **DETAILS) for m in (model, floats)
    )
    assert set(module_calls) == {model.lm_head}
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=0)

    mask = torch.nn.functional.pad(mask, (0, 145), value=1)
    ours, theirs = (
        m.generate(
            r.sequences, attention_mask=mask, past_key_values=r.past_key_values, max_new_tokens=2, **DETAILS
        )
        for m, r in ((model, ours), (floats, theirs))
    )
    assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 3},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 16},
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {"generation_config": transformers.GenerationConfig(num_beams=2)},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_every_way_to_generate_equals_transformers(llama, arguments):
    results = []
    for model in both(llama):
        torch.manual_seed(0)
        result = model.generate(IDS[:1], max_new_tokens=8, **arguments)
        results.append(
            (result.sequences, result.hidden_states) if "output_hidden_states" in arguments else result
        )
    assert_close(*results, atol=1e-3, rtol=0)


def test_from_embeddings(llama):
    embeddings = torch.randn(2, 9, 72)
    assert torch.equal(*(m.generate(inputs_embeds=embeddings, max_new_tokens=8) for m in both(llama)))


@pytest.mark.parametrize("optimize_model", [True, False])
def test_lookahead_takes_fewer_steps_for_the_same_tokens(small_model, optimize_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_model)
    model = AutoModelForCausalLM.from_pretrained(
        small_model, load_in_4bit=True, optimize_model=optimize_model
    )
    prompt, steps = tokenizer("red green blue " * 4 + "one two, red", return_tensors="pt"), []
    model.register_forward_hook(lambda *_: steps.append(1))
    drafted = model.generate(**prompt, max_new_tokens=16, lookahead=3, max_matching_ngram_size=2)
    assert len(steps) < 16
    assert torch.equal(drafted, model.generate(**prompt, max_new_tokens=16))


@pytest.mark.parametrize(("ids", "arguments"), [(IDS, {}), (IDS[:1], {"num_beams": 2})])
def test_lookahead_gives_way_to_batches_and_beams(llama, ids, arguments):
    model, floats = both(llama)
    with pytest.warns(UserWarning, match="lookahead has no effect"):
        result = model.generate(ids, max_new_tokens=4, lookahead=3, **arguments)
    assert torch.equal(result, floats.generate(ids, max_new_tokens=4, **arguments))


def test_a_hook_on_a_layer_is_still_called(llama):
    model, seen = AutoModelForCausalLM.from_pretrained(llama, load_in_4bit=True), []
    model.model.layers[1].mlp.register_forward_hook(lambda *_: seen.append(1))
    model.generate(IDS, max_new_tokens=3)
    assert len(seen) == 3


def test_threads_stream_from_one_model(llama):
    model = AutoModelForCausalLM.from_pretrained(llama, load_in_4bit=True)

    class Collector(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            pass

    streams = [Collector() for _ in range(4)]
    threads = [
        threading.Thread(
            target=model.generate, args=[IDS[:1, n:]], kwargs={"streamer": s, "max_new_tokens": 30}
        )
        for n, s in enumerate(streams)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert streams == [model.generate(IDS[:1, n:], max_new_tokens=30)[0].tolist() for n in range(4)]


@pytest.mark.slow
def test_torch_compile_stays_out_of_the_kernels(tmp_path):
    write_checkpoint(tmp_path, tie_word_embeddings=True, num_hidden_layers=1, eos_token_id=None)
    model, graphs = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True), []
    logits, tokens = model(IDS).logits, model.generate(IDS, max_new_tokens=3, do_sample=False)
    model.forward = torch.compile(model.forward, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(model(IDS).logits, logits)
    assert torch.equal(model.generate(IDS, max_new_tokens=3, do_sample=False), tokens)
    traces = [node.stack_trace or "" for graph in graphs for node in graph.graph.nodes]
    assert any("modeling_llama" in trace for trace in traces)
    assert not any("xpu_llm/backends" in trace for trace in traces)
