"""Small random checkpoints, written by transformers."""

import json

import tokenizers
import torch
import transformers

# No width is a multiple of a vector, a group or a panel.
ODD_SHAPE = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def write_checkpoint(
    folder, family="llama", dtype=torch.float32, shard_size="1GB", beside=None, deviation=0.15, **config
):
    """With `beside`, the other keys of its config, the model has a vision tower."""
    torch.manual_seed(0)
    text, kind = ODD_SHAPE | config, transformers.AutoModelForCausalLM
    if beside is None:
        config = transformers.AutoConfig.for_model(family, **text)
    else:
        config, kind = (
            transformers.AutoConfig.for_model(family, text_config=text, **beside),
            transformers.AutoModelForImageTextToText,
        )
    model = kind.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Fresh norms are ones and biases zeros, which would hide mistakes in loading them.
            parameter.normal_(1 if "norm" in name or name.endswith("scale") else 0, deviation)
            if name.endswith("A_log"):  # or a state would forget everything within a few tokens
                parameter.uniform_(-5, 1)
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
                buffer.normal_(name.endswith("scalar"), 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def add_tokenizer(folder, **special):
    """A token per byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    values = json.loads(path.read_text()) | changes
    path.unlink()  # it may be a link into the download cache
    path.write_text(json.dumps(values))


def linked_copy(source, folder):
    folder.mkdir(exist_ok=True)
    for file in source.iterdir():
        (folder / file.name).symlink_to(file.resolve())
    return folder
