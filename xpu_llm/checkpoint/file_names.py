"""The names by which a model's files are known."""

from fnmatch import fnmatchcase

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
MODELOPT_FILE = "hf_quant_config.json"
WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX_FILE = "model.safetensors.index.json"
TEMPLATE_FOLDER = "additional_chat_templates"
VOCABULARY_FILES = ("vocab.json", "tokenizer.model", "tokenizer.json")
# In the order of downloading: a cache that has the vocabulary then has the rest.
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    *VOCABULARY_FILES,
)

_OTHER_TOKENIZERS = (
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "tokenizer.model.v*",
    "*.tiktoken",
    f"{TEMPLATE_FOLDER}/*.jinja",
)
_CONFIGS = (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    ADAPTER_CONFIG_FILE,
    "params.json",
    "quant_config.json",
    "quantize_config.json",
    "quantization_config.json",
    MODELOPT_FILE,
    "bigdl_config.json",
    "load_keys.json",
)
_WEIGHT_STEMS = ("model", "pytorch_model", "adapter_model", "consolidated", "tf_model", "flax_model")
_WEIGHT_TYPES = ("safetensors", "bin", "pt", "pth", "ckpt", "h5", "msgpack")
_USUAL_WEIGHTS = tuple(
    f"{stem}{shard}.{kind}{index}"
    for stem in _WEIGHT_STEMS
    for shard in ("", "[-.]*")
    for kind in _WEIGHT_TYPES
    for index in ("", ".index.json")
)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_config(name: str) -> bool:
    return name in _CONFIGS


def is_tokenizer(name: str) -> bool:
    return name in TOKENIZER_FILES or _matches(name, _OTHER_TOKENIZERS)


def is_usual_weights(name: str) -> bool:
    """Under a name that the common tools give them."""
    return name.startswith(_WEIGHT_STEMS) and _matches(name, _USUAL_WEIGHTS)


def is_weights(name: str) -> bool:
    return name.lower().endswith((".safetensors", ".gguf")) or is_usual_weights(name)
