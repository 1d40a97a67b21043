"""Small checkpoints with an MTP head, and what transformers drafts with it."""

import copy
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.support.checkpoints import ODD_SHAPE, edit_json
from tests.support.families import MODELS, write_model

QWEN = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen3_5 with vision")
DEEPSEEK = ("deepseek_v3", "glm4_moe", "glm4_moe_lite")
GEMMA = ("gemma4", "gemma4_moe")
_QWEN_ENDS = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
}


def write_with_head(folder, name, **changes):
    """Returns the head's folder, and a function that gives the logits of a draft's next token."""
    if name in QWEN:  # transformers takes the class of the head's norms from the last layer
        changes["layer_types"] = ["linear_attention", "full_attention", "full_attention"]
    model = write_model(folder, name, **changes)
    if name in GEMMA:
        return folder / "assistant", _write_assistant(folder / "assistant", model)
    config = model.config.get_text_config()
    layers, hidden = config.num_hidden_layers, config.hidden_size
    # The second layer of each of these is of the head's kind.
    donor = {k: v.roll(1, 0) for k, v in load_file(folder / "model.safetensors").items() if ".layers.1." in k}
    home = "mtp.layers.0." if name in QWEN else f"model.layers.{layers}."
    tensors = {home + key.partition(".layers.1.")[2]: value for key, value in donor.items()}
    ends = {end: torch.randn(hidden) * 0.15 + (name not in QWEN) for end in ("enorm", "hnorm", "post_norm")}
    for end, value in (ends | {"eh_proj": torch.randn(hidden, 2 * hidden) * 0.15}).items():
        module = f"mtp.{_QWEN_ENDS[end]}" if name in QWEN else home + end.replace("post_", "shared_head.")
        tensors[f"{module}.weight"] = value.to(next(iter(donor.values())).dtype)
    add_head(folder, tensors, "mtp_num_hidden_layers" if name in QWEN else "num_nextn_predict_layers")
    _name_head(model, re.escape(home.partition("layers.0")[0]))
    return folder, _chained(model, MtpModel.from_pretrained(model).eval())


def add_head(folder, tensors, key):
    save_file(load_file(path := folder / "model.safetensors") | tensors, path, {"format": "pt"})
    config = transformers.PreTrainedConfig.get_config_dict(folder)[0]
    nested = {"text_config": config["text_config"] | {key: 1}} if "text_config" in config else {key: 1}
    edit_json(folder / "config.json", **nested)


def _name_head(model, pattern):
    """transformers knows the head's place only in the published models."""
    config, model._keys_to_ignore_on_load_unexpected = model.config.get_text_config(), [pattern]
    config.num_mtp_layers, config.mtp_layer_types, config.mtp_mlp_layer_types = (
        1,
        ["full_attention"],
        ["sparse"],
    )


def _head_states(head, states, tokens):
    return head.forward_layer(
        0, states, torch.arange(tokens.shape[1]).expand_as(tokens), None, input_ids=tokens
    )


def _chained(model, head):
    @torch.no_grad()
    def logits(known, drafted):
        states = model(torch.tensor([known[:-1]]), output_hidden_states=True).hidden_states[-1]
        for count in range(len(drafted) + 1):
            last = _head_states(head, states, torch.tensor([known[1:] + drafted[:count]]))[:, -1:]
            states = torch.cat([states, last], 1)
        return model.lm_head(last)[0, 0]

    return logits


def _write_assistant(folder, model):
    own = model.config.to_dict()
    text = (
        ODD_SHAPE
        | copy.deepcopy(MODELS["gemma4"])
        | {key: own[key] for key in ("vocab_size", "attention_k_eq_v")}
    )
    text |= {
        "hidden_size": 40,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": False,
    }
    text |= {"num_attention_heads": 4, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "model_type": text.pop("family")}
    if own["attention_k_eq_v"]:
        text["num_global_key_value_heads"] = 1
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=own["hidden_size"])
    assistant = transformers.Gemma4AssistantForCausalLM(config).eval()
    for name, values in assistant.state_dict().items():
        values.normal_(1 if "norm" in name or "scalar" in name else 0, 0.15)
    assistant.save_pretrained(folder)

    @torch.no_grad()
    def logits(known, drafted):
        result = model(
            torch.tensor([known[:-1]]),
            output_hidden_states=True,
            return_shared_kv_states=True,
            use_cache=False,
        )
        state, caches = result.hidden_states[-1][:, -1:], dict(result.shared_kv_states)
        # As in llama.cpp, the window ends at the query's own position, which has no key yet.
        caches["sliding_attention"] = [
            t[:, :, 1 - text["sliding_window"] :] for t in caches["sliding_attention"]
        ]
        for token in (known[-1], *drafted):
            joined = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), state], -1)
            drafts = assistant(
                inputs_embeds=joined, position_ids=torch.tensor([[len(known) - 1]]), shared_kv_states=caches
            )
            state = drafts.last_hidden_state
        return drafts.logits[0, 0]

    return logits


def following(before, last):
    """The language of `write_trained`. A head must take one token from the model's state to know the next."""
    return (3 * before + last + 1) % 7 + 2


def write_trained(folder):
    """A hybrid and its head, which have learnt `following`."""
    small = {"linear_value_head_dim": 16, "linear_key_head_dim": 16, "tie_word_embeddings": False}
    model = write_model(
        folder, "qwen3_5", num_hidden_layers=2, layer_types=MODELS["qwen3_5"]["layer_types"][:2], **small
    )
    model = type(model)(model.config)
    _name_head(model, "mtp")
    head = MtpModel(model, 1)
    optimizer = torch.optim.Adam({*model.parameters(), *head.parameters()}, 3e-3)
    for _ in range(150):
        columns = [*torch.randint(2, 9, (2, 8))]
        while len(columns) < 40:
            columns.append(following(*columns[-2:]))
        tokens = torch.stack(columns, 1)
        states = [model(tokens[:, :-1], output_hidden_states=True, use_cache=False).hidden_states[-1]]
        for depth in (1, 2):
            states.append(_head_states(head, states[-1][:, :-1], tokens[:, depth:-1]))
        loss = sum(
            torch.nn.functional.cross_entropy(model.lm_head(own[:, 1:]).mT, tokens[:, depth + 2 :])
            for depth, own in enumerate(states)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tensors = {}
    for name, values in head.layers[0].state_dict().items():
        first, _, rest = name.partition(".")
        tensors[f"mtp.{_QWEN_ENDS.get(first, 'layers.0')}.{rest}"] = values
    add_head(folder, tensors, "mtp_num_hidden_layers")
    return folder


def watch_drafts(engine):
    """Fills a list with the known tokens, the draft so far and the logits, for each step of the head."""
    seen, drafter, runner = [], engine._speculator._drafter, engine._runner
    logits, step = getattr(runner, "runners", [runner])[0].sampler.logits, drafter._step

    def watched(drafts):
        count, sampled = step(drafts)
        for row, (draft, _) in enumerate(sampled):
            seen.append((list(draft.request.tokens), list(draft.tokens), logits[row].to("cpu", copy=True)))
        return count, sampled

    drafter._step = watched
    return seen
