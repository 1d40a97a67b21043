"""Quantizes a model with other projects' tools: python -m ... SOURCE NAME TARGET [NAME TARGET ...]

In a process of its own, since the tools patch transformers and torch. Beside each checkpoint it leaves the
weights as the tool itself dequantizes them.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from tests.support.quantized import DEQUANTIZED, WRITERS


def _model(source, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto", **settings)


def _tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def auto_round(source, target, format, **settings):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    settings = {"bits": 4, "group_size": 64, "iters": 0, "disable_opt_rtn": True} | settings
    with tempfile.TemporaryDirectory() as scratch:
        AutoRound(_model(source), tokenizer, device_map="cpu", **settings).quantize_and_save(
            scratch, format=format
        )
        shutil.copytree(next(Path(scratch).rglob("config.json")).parent, target, dirs_exist_ok=True)
    config, tensors = (
        json.loads((target / "config.json").read_text())["quantization_config"],
        _tensors(target),
    )
    packing, weights = config.get("packing_format", config["quant_method"]), {}
    for module in (name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")):
        codes, zeros, scales = (tensors[f"{module}.{name}"] for name in ("qweight", "qzeros", "scales"))
        bits = 32 * zeros.shape[1] // scales.shape[1]
        columns = len(codes) if "awq" in packing else len(codes) * 32 // bits
        if "awq" in packing:
            weights[module] = dequantize_gemm(codes, zeros, scales.float(), bits, columns // len(scales)).T
            continue
        kind = (qlinear_torch_zp if packing.endswith("gptq") else qlinear_torch).QuantLinear
        layer = kind(bits, columns // len(scales), columns, scales.shape[1], bias=False)
        layer.qweight, layer.qzeros, layer.scales = codes, zeros, scales.float()
        weights[module] = layer(torch.eye(columns)).T
    return weights


def compressed_tensors(source, target, groups, ignore=("lm_head",)):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = _model(source)
    described = {f"group_{index}": group for index, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=described, ignore=list(ignore)))
    modules = {name: m for name, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for module in modules.values():
        settings, weight = module.quantization_scheme.weights, module.weight.detach()
        rows, columns = settings.block_structure or (1, settings.group_size or weight.shape[1])
        rows = len(weight) if settings.strategy == "tensor" else rows
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        whole = None
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = whole = generate_gparam(weight.min(), weight.max())
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, whole)
        module.weight_scale.data = scales.to(weight.dtype).view_as(module.weight_scale)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zeros.view_as(module.weight_zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(target)
    compressor.update_config(target)
    for module in modules.values():  # or the products would be rounded to the model's type
        module.weight_scale.data = module.weight_scale.float()
    compressor.decompress_model(model)
    return {name: module.weight.detach() for name, module in modules.items()}


def bitsandbytes(source, target, **settings):
    import bitsandbytes as bnb

    model = _model(source, quantization_config=transformers.BitsAndBytesConfig(**settings), device_map="cpu")
    model.save_pretrained(target)
    weights = {}
    for name, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.weight.quant_state.dtype = torch.float32
            weights[name] = bnb.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        elif isinstance(module, bnb.nn.Linear8bitLt):
            weights[name] = bnb.functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
    return weights


def main(source, *words):
    for name, target in zip(words[::2], map(Path, words[1::2]), strict=True):
        tool, settings = WRITERS[name]
        weights = globals()[tool](source, target, **settings)
        torch.save(
            {module: weight.float().contiguous() for module, weight in weights.items()}, target / DEQUANTIZED
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
