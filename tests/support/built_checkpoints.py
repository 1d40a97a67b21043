"""Quantized checkpoints that no tool here writes, built as their formats' sources describe them."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json
from tests.support.quantized import DEQUANTIZED

ROUTERS = ("gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba")


def _words(codes, bits):
    """Along the last axis, the first code lowest. Summed as signed numbers, so that -1 borrows."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def _integers(weight, bits, size, symmetric, permuted):
    columns = weight.shape[1]
    groups = torch.arange(columns) // (columns if size == -1 else size)
    groups = groups[torch.randperm(columns)] if permuted else groups
    largest = torch.stack([weight[:, groups == group].abs().amax(1) for group in groups.unique()], dim=1)
    middle = 2 ** (bits - 1)
    # Of three significant bits, so that float16 holds their multiples exactly and tests can be tight.
    scales = (largest / (middle - 1)).to(torch.float8_e5m2).half()
    zeros = (
        torch.full(scales.shape, middle) if symmetric else torch.randint(middle - 2, middle + 2, scales.shape)
    )
    if not symmetric:  # the ends of the range are where the conventions differ
        zeros[0, 0], zeros[1, 0] = 0, 2**bits - 1
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def _gptq(weight, config):
    bits, permuted = config["bits"], config.get("desc_act") and not config.get("static_groups")
    codes, scales, zeros, groups, values = _integers(
        weight, bits, config["group_size"], config["sym"], permuted
    )
    zeros = _words(zeros.T - (config.get("checkpoint_format") != "gptq_v2") * 1, bits)
    return {"qweight": _words(codes, bits).T, "scales": scales.T, "qzeros": zeros, "g_idx": groups}, values


def _compressed(weight, config):
    settings = config["config_groups"]["group_0"]["weights"]
    bits, size, permuted = settings["num_bits"], settings["group_size"], settings.get("actorder") == "group"
    codes, scales, zeros, groups, values = _integers(weight, bits, size, settings["symmetric"], permuted)
    tensors = {"weight_packed": _words(codes, bits), "weight_scale": scales, "weight_g_idx": groups}
    if not settings["symmetric"]:  # as earlier versions wrote them
        tensors["weight_zero_point"] = (zeros - 2 ** (bits - 1)).to(torch.int8)
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, values


def _fp8(weight, config):
    dtype = torch.float8_e5m2 if config.get("fmt") == "e5m2" else torch.float8_e4m3fn
    block = config.get("weight_block_size")
    rows, columns = block or (
        (1, weight.shape[1]) if config["quant_method"] == "fbgemm_fp8" else weight.shape
    )
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = largest / torch.finfo(dtype).max
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(dtype)
    named = {"weight_scale_inv": scales} if block else {"weight_scale": scales.squeeze(0).squeeze(0)}
    if "weight_block_size" in config and not block:  # as Mistral writes them
        named = {"weight_scale_inv": scales.squeeze(), "activation_scale": torch.tensor(0.5)}
    return {"weight": codes} | named, codes.float() * spread


def build(source, target, config, spared=ROUTERS):
    """Returns a folder with the same model in floats, as the format's description decodes it."""
    torch.manual_seed(0)
    encode = {"gptq": _gptq, "compressed-tensors": _compressed}.get(config["quant_method"], _fp8)
    floats, tensors, weights = load_file(source / "model.safetensors"), {}, {}
    for name, tensor in floats.items():
        module = name.removesuffix(".weight")
        is_linear = ("layers." in name and "vis" not in name) or (
            module == "lm_head" and config.get("lm_head")
        )
        if is_linear and tensor.dim() == 2 and module.rpartition(".")[2] not in spared:
            stored, weights[module] = encode(tensor.float(), config)
            tensors |= {f"{module}.{suffix}": value.contiguous() for suffix, value in stored.items()}
            floats[name] = weights[module].contiguous()
        else:
            tensors[name] = tensor
    for folder, contents in ((target, tensors), (target / "floats", floats)):
        folder.mkdir(exist_ok=True)
        shutil.copy(source / "config.json", folder)
        save_file(contents, folder / "model.safetensors", {"format": "pt"})
    edit_json(target / "config.json", quantization_config=config)
    torch.save(weights, target / DEQUANTIZED)
    return target / "floats"


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
