"""Each quantizing tool's settings, as the scheme of each module. docs/quantized.md lists the variants."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint import saved_model
from xpu_llm.checkpoint.quantized.module_rules import (
    ModuleSet,
    compiled,
    is_plain_name,
    listed_names,
    word_runs,
)
from xpu_llm.quant.formats import FORMATS, MXFP4, OUR_METHOD
from xpu_llm.quant.schemes import (
    MXFP4_SCHEME,
    NVFP4_SCHEME,
    WHOLE_ROW,
    Layout,
    Scheme,
    eight_bit_floats,
    integers,
)
from xpu_llm.spec.modules import EMBEDDINGS, HEAD, spellings

_SKIP_LISTS = (
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "llm_int8_skip_modules",
    "exclude_modules",
)
_FP4_BY_GROUP = {scheme.group_size: scheme for scheme in (NVFP4_SCHEME, MXFP4_SCHEME)}


class Quantization(ABC):
    method: ClassVar[str]

    def __init__(self, config: Fields) -> None:
        self._config = config
        self._skipped = ModuleSet.read(config, *_SKIP_LISTS)
        self.unsupported: list[str] = []  # settings that can be planned but not loaded
        self.also_called: tuple[str, ...] = ()  # by --quantization

    def scheme_of(self, module: str) -> Scheme | None:
        """For a linear module or the embedding, under any of its prefixes. None: it is in floats."""
        return None if module in self._skipped else self._scheme_of(module)

    @abstractmethod
    def _scheme_of(self, module: str) -> Scheme | None: ...

    def _choice(self, config: Fields, key: str, *known: str) -> str:
        """The first is the default."""
        if (value := config.text(key, known[0]).lower()) not in known:
            self.unsupported.append(f"{self.method} with {key} {value} (supported: {', '.join(known)})")
        return value

    def _reject_if_set(self, config: Fields, *keys: str) -> None:
        self.unsupported += (f"{self.method} with {key}" for key in keys if config.values.get(key))

    def _integers(self, layout: Layout, bits: int, group_size: int, is_symmetric: bool) -> Scheme:
        return integers(f"{bits}-bit {self.method}", layout, bits, group_size, is_symmetric)


def _is_head(module: str) -> bool:
    return module.endswith(HEAD)


def _is_embedding(module: str) -> bool:
    return module.endswith(EMBEDDINGS)


def _is_in_layers(module: str) -> bool:
    return not (_is_head(module) or _is_embedding(module))


def _group_size(config: Fields, default: int, key: str = "group_size") -> int:
    return WHOLE_ROW if config.values.get(key) == WHOLE_ROW else config.count(key, default)


def _bits(config: Fields, key: str, default: int | None = None) -> int:
    if (bits := config.count(key, default)) > 8:
        raise config.invalid(key, "at most 8")
    return bits


def _block(config: Fields, key: str) -> tuple[int, int]:
    """The rows and the columns that share a scale."""
    if key not in config:
        return 1, WHOLE_ROW
    block = config.values[key]
    if not (isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        raise config.invalid(key, "two positive whole numbers")
    return block[0], block[1]


def _overridden(config: Fields, overrides: Fields) -> Fields:
    return Fields(config.values | overrides.values, overrides.origin)


class Ours(Quantization):
    method = OUR_METHOD

    def __init__(self, config: Fields) -> None:
        super().__init__(config)
        self.formats = saved_model.read_described_model(config)
        self._matrices = saved_model.read_described_matrices(config)

    def _scheme_of(self, module: str) -> Scheme:
        format = self._matrices.get(module, self.formats.layers)
        return Scheme(format.name, format)


class Gptq(Quantization):
    method = "gptq"

    def __init__(self, config: Fields) -> None:
        super().__init__(config)
        key = "checkpoint_format" if "checkpoint_format" in config else "format"
        self._is_first_format = self._choice(config, key, "gptq", "gptq_v2") == "gptq"
        self._choice(config, "pack_dtype", "int32")
        self._reject_if_set(config, "is_marlin_format", "adapter", "rotation")
        self._usual, self._has_head = self._read(config), config.flag("lm_head", False)
        dynamic = config.section("dynamic")
        self._overrides = [
            (
                compiled(key.removeprefix("+:").removeprefix("-:"), dynamic.origin),
                None if key.startswith("-:") else self._read(_overridden(config, dynamic.section(key))),
            )
            for key in dynamic.values
        ]
        self._listed = [
            compiled(n, config.origin) for n in listed_names(config, "modules_in_block_to_quantize")
        ]
        self._blocks = ModuleSet.read(config, "block_name_to_quantize")

    def _read(self, config: Fields) -> Scheme | None:
        if config.values.get("bits") in (16, 32):
            return None
        scheme = self._integers(
            "gptq", _bits(config, "bits"), _group_size(config, 128), config.flag("sym", True)
        )
        # With static groups, columns were only rounded in another order.
        is_permuted = config.flag("desc_act", False) and not config.flag("static_groups", False)
        return replace(scheme, is_permuted=is_permuted, zeros_less_one=self._is_first_format)

    def _scheme_of(self, module: str) -> Scheme | None:
        names = spellings(module)
        if _is_embedding(module) or (_is_head(module) and not self._has_head):
            return None
        if _is_in_layers(module):
            if self._listed and not any(pattern.search(name) for pattern in self._listed for name in names):
                return None
            if self._blocks and module not in self._blocks:
                return None
        matching = (scheme for pattern, scheme in self._overrides if any(map(pattern.match, names)))
        return next(matching, self._usual)


class Awq(Quantization):
    method = "awq"

    def __init__(self, config: Fields) -> None:
        super().__init__(config)
        self._choice(config, "version" if "version" in config else "format", "gemm")
        if (backend := config.text("backend", "autoawq").lower()) in ("llm-awq", "llm_awq"):
            self.unsupported.append(f"awq with backend {backend} (supported: autoawq)")
        bits = _bits(config, "w_bit" if "w_bit" in config else "bits", 4)
        if bits != 4:
            self.unsupported.append(f"awq with bits {bits} (supported: 4)")
        group_size = _group_size(config, 128, "q_group_size" if "q_group_size" in config else "group_size")
        self._scheme = self._integers("awq", bits, group_size, not config.flag("zero_point", True))

    def _scheme_of(self, module: str) -> Scheme | None:
        return self._scheme if _is_in_layers(module) else None


class AutoRound(Quantization):
    """Its own export. Its others are GPTQ, AWQ and compressed-tensors checkpoints."""

    method = "auto-round"

    def __init__(self, config: Fields) -> None:
        super().__init__(config)
        packings = ("auto_gptq", "gptqmodel", "auto_awq")
        known = (*(f"auto_round:{name}" for name in packings), "auto_round")
        key = "backend" if "backend" in config and "packing_format" not in config else "packing_format"
        self._packing = self._choice(config, key, *known).removeprefix("auto_round:")
        self.also_called = ("awq",) if self._packing == "auto_awq" else ("gptq",)
        self._reject_if_set(config, "rotation_config", "hadamard_config")
        self._usual = self._read(config)
        self._blocks = ModuleSet.read(config, "block_name_to_quantize", "to_quant_block_names")
        extra = config.section("extra_config")
        schemes = {key: self._read(_overridden(config, extra.section(key))) for key in extra.values}
        self._named = {key: scheme for key, scheme in schemes.items() if is_plain_name(key)}
        self._matched = [(compiled(k, extra.origin), s) for k, s in schemes.items() if k not in self._named]

    def _read(self, config: Fields) -> Scheme | None:
        if config.values.get("bits") in (16, 32):
            return None
        self._choice(config, "data_type", "int", "int_sym", "int_asym")
        bits, layout = _bits(config, "bits"), "awq" if self._packing == "auto_awq" else "gptq"
        if layout == "awq" and bits != 4:
            self.unsupported.append(f"auto-round's awq packing with bits {bits} (supported: 4)")
        scheme = self._integers("gptq", bits, _group_size(config, 128), config.flag("sym", True))
        if layout == "awq":
            return replace(scheme, layout="awq")
        return replace(scheme, zeros_less_one=self._packing == "auto_gptq")

    def _scheme_of(self, module: str) -> Scheme | None:
        if _is_embedding(module):  # it stores an embedding rounded, but in floats
            return None
        for run in word_runs(module) if self._named else ():
            if run in self._named:
                return self._named[run]
        for pattern, scheme in self._matched:
            if any(map(pattern.search, spellings(module))):
                return scheme
        is_quantized = module in self._blocks if self._blocks else _is_in_layers(module)
        return self._usual if is_quantized else None


class Fp8(Quantization):
    method = "fp8"

    def __init__(self, config: Fields) -> None:
        super().__init__(config)
        kind = (
            "e5m2"
            if "e5m2" in self._choice(config, "fmt", "e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2")
            else "e4m3"
        )
        self._scheme = eight_bit_floats(kind, *_block(config, "weight_block_size"))

    def _scheme_of(self, module: str) -> Scheme | None:
        return self._scheme if _is_in_layers(module) else None


class Mxfp4(Quantization):
    """gpt-oss's, which has only its experts so."""

    method = "mxfp4"

    def _scheme_of(self, module: str) -> Scheme | None:
        return Scheme(MXFP4.name, MXFP4) if ".experts." in module else None


class ModelOpt(Quantization):
    """NVIDIA's. Its scales for activations and the KV cache are not needed where those stay wide."""

    method = "modelopt"
    _ALGORITHMS: ClassVar = {
        **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8"), NVFP4_SCHEME),
        **dict.fromkeys(("mxfp4", "w4a8_mxfp4_fp8"), MXFP4_SCHEME),
        **dict.fromkeys(("fp8", "fp8_per_channel_per_token"), eight_bit_floats("e4m3", 1, WHOLE_ROW)),
    }

    def __init__(self, config: Fields) -> None:
        super().__init__(config)
        self.also_called = ("modelopt_fp4", "modelopt_mixed")
        layers = config.section("quantized_layers")
        self._named = {name: self._read(layers.section(name)) for name in layers.values}
        self._usual = None if self._named else self._read(config)

    def _read(self, config: Fields) -> Scheme:
        scheme = self._ALGORITHMS.get(self._choice(config, "quant_algo", *self._ALGORITHMS), NVFP4_SCHEME)
        if scheme.bits == 4 and config.count("group_size", scheme.group_size) != scheme.group_size:
            raise config.invalid("group_size", f"{scheme.group_size} for {scheme.name}")
        return scheme

    def _scheme_of(self, module: str) -> Scheme | None:
        if self._usual is None:  # all of a layer's experts may have one entry
            names = (*spellings(module), *spellings(module.partition(".experts.")[0] + ".experts"))
            return next((self._named[name] for name in names if name in self._named), None)
        return self._usual if _is_in_layers(module) or _is_head(module) else None


class BitsAndBytes(Quantization):
    method = "bitsandbytes"

    def __init__(self, config: Fields) -> None:
        super().__init__(config)
        if config.flag("load_in_8bit", False):
            self._scheme = self._integers("bitsandbytes", 8, WHOLE_ROW, True)
        else:
            kind = "nf4" if self._choice(config, "bnb_4bit_quant_type", "fp4", "nf4") == "nf4" else "fp4"
            name = f"bitsandbytes {kind}"
            self._scheme = Scheme(name, FORMATS[kind], layout="bitsandbytes", bits=4, group_size=64)

    def _scheme_of(self, module: str) -> Scheme | None:
        # A list of modules to skip takes the place of the default one, which names the head.
        has_head = "llm_int8_skip_modules" in self._config
        return self._scheme if _is_in_layers(module) or (_is_head(module) and has_head) else None


class CompressedTensors(Quantization):
    method = "compressed-tensors"

    def __init__(self, config: Fields) -> None:
        super().__init__(config)
        self._choice(config.section("sparsity_config"), "format", "dense")
        self._choice(config, "quantization_status", "compressed")
        self._reject_if_set(config, "transform_config")
        groups = config.section("config_groups")
        self._targets: dict[str, Scheme | None] = {}
        for name in groups.values:
            group = groups.section(name)
            targets = listed_names(group, "targets") or ["Linear"]
            self._targets |= dict.fromkeys(targets, self._read(group) if "weights" in group else None)
        if not any(self._targets.values()):
            raise InputError(f"{groups.origin} must describe the format of some weights.")
        patterns = sorted(target for target in self._targets if target.startswith("re:"))
        self._patterns = {target: compiled(target[3:], groups.origin) for target in patterns}
        if all(scheme.format.exponent_bits for scheme in self._targets.values() if scheme):
            self.also_called = ("fp8",)

    def _read(self, group: Fields) -> Scheme:
        weights, container = group.section("weights"), group if "format" in group else self._config
        known = (
            "pack-quantized",
            "float-quantized",
            "int-quantized",
            "naive-quantized",
            "nvfp4-pack-quantized",
            "mxfp4-pack-quantized",
        )
        is_packed = self._choice(container, "format", *known) == known[0]
        bits, is_float = _bits(weights, "num_bits"), self._choice(weights, "type", "int", "float") == "float"
        self._choice(weights, "strategy", "group", "channel", "tensor", "block", "tensor_group")
        rows, columns = _block(weights, "block_structure")
        columns = _group_size(weights, columns) if "group_size" in weights else columns
        if is_float and bits == 8:
            return eight_bit_floats("e4m3", rows, columns)
        if is_float and bits == 4 and (fp4 := _FP4_BY_GROUP.get(columns)):
            return fp4
        if is_float:
            found = f"floats of {bits} bits in groups of {columns}"
            self.unsupported.append(f"compressed-tensors with {found} (supported: 8 bits, NVFP4, MXFP4)")
        scheme = self._integers(
            "packed" if is_packed else "scaled", bits, columns, weights.flag("symmetric", True)
        )
        order: Any = weights.values.get("actorder")
        return replace(scheme, block_rows=rows, is_permuted=order in (True, "group", "dynamic"))

    def _scheme_of(self, module: str) -> Scheme | None:
        return next((self._targets[name] for name in self._names(module) if name in self._targets), None)

    def _names(self, module: str) -> Iterator[str]:
        """What a target may call a module, in the order in which the library tries them."""
        yield from (names := spellings(module))
        yield from (target for target, pattern in self._patterns.items() if any(map(pattern.match, names)))
        yield "Embedding" if _is_embedding(module) else "Linear"
