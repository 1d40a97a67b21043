"""GGUF files from checkpoints, written by the gguf package and laid out as llama.cpp's converter does."""

import json
import re
from dataclasses import replace

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.engines import LIMITS
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner
from xpu_llm.ipc.messages import WorkerConfig
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.quant.formats import RequestedPrecision

Type = gguf.GGMLQuantizationType
_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama"}
_TURNS_NEIGHBOURS = "llama$|mistral3|smollm3|muse|granite|nemotron"
_FROM_ZERO = r"(gemma[23]?|qwen35\w*|qwen3next) .*(?<!ssm_)norm.weight|muse\S* blk.*norm.weight"
# What the converter renames before it looks a name up.
_RENAMED = {
    r"\.(sinks|layer_scalar)$": r".\1.weight",
    "e_score_correction_bias": "e_score_correction.bias",
    "expert_bias$": "expert_bias.bias",
    "dt_bias": "dt_proj.bias",
    r"(experts\.\w+_proj)(_bias)?$": lambda found: found[1] + (".bias" if found[2] else ".weight"),
}
_BY_HAND = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "self_attn.gate_proj.weight": "attn_gate.weight",
    "mixer.dt_proj.bias": "ssm_dt.bias",
}
_SETTINGS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_EXPERT_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_NEVER_QUANTIZED = ("ffn_gate_inp", "ssm_conv1d", "shortconv.conv")


def write_file(path, architecture, settings, tensors, **splitting):
    """A tensor is its floats, or its bytes and their type."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in settings.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(values, kind):
    """The package cannot make K and IQ types, so those are random blocks with values of a like size."""
    if not re.search("^IQ|_K", kind.name):
        return gguf.quantize(values, kind)
    generator, (columns, size) = (
        np.random.default_rng(values.view(np.uint32).flat[0]),
        gguf.GGML_QUANT_SIZES[kind],
    )
    blocks = generator.integers(0, 256, (values.size // columns, size), np.uint8)
    halves, count = blocks.view(np.uint16), 2 if kind in (Type.Q2_K, Type.Q4_K, Type.Q5_K) else 1

    def set_steps(step):
        steps = np.float16(
            step[:, None] * [1, 2 ** int(kind.name[-3]) / 2 - 0.5] if count == 2 else step[:, None]
        )
        if kind == Type.IQ1_M:
            halves[:, -4:] = halves[:, -4:] & 0xFFF | steps.view(np.uint16) >> np.uint16([0, 4, 8, 12]) << 12
        else:
            place = slice(-count, None) if kind in (Type.Q2_K, Type.Q3_K, Type.Q6_K) else slice(count)
            halves[:, place] = steps.view(np.uint16)

    set_steps(np.ones(len(blocks)))
    set_steps(
        values.std() / gguf.dequantize(blocks[:16], kind).std() * generator.uniform(0.6, 1.1, len(blocks))
    )
    return blocks.reshape(*values.shape[:-1], -1)


def convert(folder, path, type_of=lambda name: Type.F32, settings=None, edit=None, header=None):
    """Returns the checkpoint's tensors, with the values that the file has for them.

    `edit` may change the file's tensors before they are written. `header` has an architecture and its
    settings, for those that `_settings` does not know.
    """
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config().to_dict()
    family = config["model_type"].removesuffix("_text")
    architecture = header["architecture"] if header else _ARCHITECTURES.get(family, family.replace("_", ""))
    original = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    # The layout is applied to each weight's number, which then leads back from the file's values.
    flat = torch.cat([tensor.flatten() for tensor in original.values()])
    sizes = [tensor.numel() for tensor in original.values()]

    def by_name(values):
        return {
            n: part.view(original[n].shape) for n, part in zip(original, values.split(sizes), strict=True)
        }

    tensors = _rope_tensors(config)
    for name, numbers in _laid_out(by_name(torch.arange(len(flat), dtype=torch.int32)), config, architecture):
        values = flat[numbers].contiguous()
        if name.endswith("ssm_a"):
            values = -values.exp()
        elif re.match(_FROM_ZERO, f"{architecture} {name}"):
            values += 1
        tensors[name] = values.numpy()
        if values.ndim > 1 and name.endswith("weight") and not any(part in name for part in _NEVER_QUANTIZED):
            tensors[name] = (quantized(values.numpy(), kind := type_of(name)), kind)
            flat[numbers] = torch.from_numpy(gguf.dequantize(*tensors[name]))
    if edit is not None:
        edit(tensors)
    own = header["settings"] if header else _settings(config, architecture)
    own = {f"{architecture}.{key}": value for key, value in own.items()}
    write_file(path, architecture, own | (settings or {}), tensors)
    return by_name(flat)


def model_with(folder, tensors, target):
    """transformers' model for the folder's config, with these weights."""
    target.mkdir()
    (target / "config.json").write_bytes((folder / "config.json").read_bytes())
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, target / "model.safetensors")
    return transformers.AutoModelForCausalLM.from_pretrained(
        target, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def config_for(path, backend="cpu", **precision):
    model = read_model_spec(path)
    resolved = RequestedPrecision(**precision).resolve(model.dtype, model.stored)
    limits = replace(LIMITS, threads=torch.get_num_threads())
    return WorkerConfig(str(path), [str(path)], backend, resolved, limits, True, False, None)


def engine_for(path, backend="cpu", **precision):
    config = config_for(path, backend, **precision)
    return Engine(config, Runner(config, WorkerHealth()))


def tokenizer_settings(folder, pre="smollm"):
    """Of a byte-level tokenizer."""
    tokenizer, config = (
        json.loads((folder / name).read_text()) for name in ("tokenizer.json", "tokenizer_config.json")
    )
    ids, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [
            kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(ids))
        ],
        "tokenizer.ggml.merges": [
            m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]
        ],
        "tokenizer.ggml.bos_token_id": ids[config["bos_token"]],
        "tokenizer.ggml.eos_token_id": ids[config["eos_token"]],
        "tokenizer.chat_template": config["chat_template"],
    }


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _settings(config, architecture):
    settings = {key: config[name] for name, key in _SETTINGS.items() if config.get(name)}
    rope, kinds = config["rope_parameters"], config.get("layer_types")
    if architecture == "gemma3":
        settings["rope.freq_base_swa"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    settings["rope.freq_base"] = float(rope["rope_theta"])
    settings["rope.dimension_count"] = int(_head_dim(config) * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if original := config.get(key := "original_max_position_embeddings", rope.get(key)):
        settings["rope.scaling.original_context_length"] = original
    if rope["rope_type"] == "longrope":
        growth = np.log(config["max_position_embeddings"] / original) / np.log(original)
        settings["rope.scaling.attn_factor"] = float(np.sqrt(1 + growth))
    if architecture in ("phi3", "gemma2", "gemma3"):
        settings["attention.sliding_window"] = config["sliding_window"] or 0
    if "linear_value_head_dim" in config:
        settings["ssm.inner_size"] = config["linear_value_head_dim"] * config["linear_num_value_heads"]
        settings["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
    return settings


def _rope_tensors(config):
    rope = config.get("rope_parameters") or {}
    if config["model_type"] == "gemma4_text":
        full = [layer["head_dim"] for layer in config["per_layer_config"].values()][-1] // 2
        turning = int(full * rope["full_attention"]["partial_rotary_factor"])
        return {"rope_freqs.weight": np.float32([1] * turning + [1e30] * (full - turning))}
    if "qk_scale_factor" in config:
        return {"blk.0.attn_q_norm.weight": np.full(config["head_dim"], config["qk_scale_factor"], "f")}
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{k}.weight": np.float32(rope[f"{k}_factor"]) for k in ("long", "short")}
    if rope.get("rope_type") != "llama3":
        return {}
    scaled, _ = transformers.ROPE_INIT_FUNCTIONS["llama3"](transformers.AutoConfig.for_model(**config))
    plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    return {"rope_freqs.weight": (plain / scaled).numpy()}


def _laid_out(tensors, config, architecture):
    # The package lacks these.
    known = {"muse-glimmer": "gemma3", "gemma4-assistant": "gemma4"}.get(architecture, architecture)
    (member,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names = gguf.get_tensor_name_map(member, 64)
    for name, tensor in _with_parts_apart(_with_stacked_experts(tensors), config, architecture):
        if re.match(_TURNS_NEIGHBOURS, architecture) and re.search("[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, 2, _head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)
        if "in_proj_qkvz" in name:
            by_head, keys = (
                tensor.unflatten(0, (config["linear_num_key_heads"], -1)),
                config["linear_key_head_dim"],
            )
            values = by_head.shape[1] // 2 - keys
            *qkv, gate = (part.flatten(0, 1) for part in by_head.split([keys, keys, values, values], dim=1))
            yield f"blk.{name.split('.')[2]}.attn_qkv.weight", torch.cat(qkv)
            yield f"blk.{name.split('.')[2]}.attn_gate.weight", gate
            continue
        if architecture.startswith("qwen35") and "linear_attn" in name and "norm" not in name:
            tensor = _with_heads_dealt_out(name, tensor, config)
        found = re.fullmatch(r"\w+\.layers\.(\d+)\.(.*)", name)
        if found and found[2] in _BY_HAND:
            yield f"blk.{found[1]}.{_BY_HAND[found[2]]}", tensor
        else:
            yield names.get_name(name, (".weight", ".bias")), tensor.squeeze() if tensor.dim() > 1 else tensor


def _with_parts_apart(tensors, config, architecture):
    for name, tensor in tensors:
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if architecture in ("gpt-oss", "llama4") and ".experts." in name and tensor.dim() == 3:
            tensor = tensor.mT
        if architecture == "granitehybrid":
            name = name.replace("block_sparse_moe.output_linear", "mlp.experts.down_proj")
            name = name.replace("block_sparse_moe.input_linear", "mlp.experts.gate_up_proj")
            home = "mlp.shared_experts" if config["num_local_experts"] else "mlp"
            name = name.replace("shared_mlp.input_linear", f"{home}.gate_up_proj")
            name = name.replace("shared_mlp.output_linear", f"{home}.down_proj")
        if "gate_up_proj" in name and architecture in ("gpt-oss", "llama4", "granitehybrid"):
            halves = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, -2)
            yield from zip((name.replace("gate_up", part) for part in ("gate", "up")), halves, strict=True)
        elif "kv_b_proj" in name:
            by_head = tensor.unflatten(0, (config["num_attention_heads"], -1))
            keys, values = by_head.tensor_split([config["qk_nope_head_dim"]], dim=1)
            yield from ((name.replace("kv_b", "k_b"), keys.mT), (name.replace("kv_b", "v_b"), values))
        elif not re.search("vis|modal", name):
            yield name, tensor


def _with_stacked_experts(tensors):
    stacks = {}
    for name, tensor in tensors.items():
        name = name.replace("language_model.", "")
        if found := re.fullmatch(r"\w+.layers.(\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight", name):
            stack = f"model.layers.{found[1]}.mlp.experts.{_EXPERT_NAMES.get(found[3], found[3])}.weight"
            stacks.setdefault(stack, {})[int(found[2])] = tensor
        else:
            yield name, tensor
    for name, experts in stacks.items():
        yield name, torch.stack([experts[index] for index in sorted(experts)])


def _with_heads_dealt_out(name, tensor, config):
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    axis = int("out_proj" in name)
    first = 2 * key_heads * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
    kept, heads = tensor.tensor_split([first], axis)
    heads = heads.unflatten(axis, (key_heads, value_heads // key_heads, -1)).transpose(axis, axis + 1)
    return torch.cat([kept, heads.flatten(axis, axis + 2)], axis)
