"""The tensors in which transformers and llama.cpp keep each weight of a tower."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

# Where a tower lies has changed between versions of transformers.
_ROOTS = ("", "model.", "model.language_model.")


@dataclass(frozen=True)
class Naming:
    """Modules are by group and weight. A block's or a deepstack's number goes into the braces."""

    modules: Mapping[str, str]
    roots: tuple[str, ...] = _ROOTS
    renamed: Mapping[str, str] = field(default_factory=dict)  # by some versions
    # A convolution over one frame, over several, or with a tensor for each; or a matrix over pixels.
    patch: Literal["frame", "frames", "split", "pixels"] = "frame"
    # How a head's rotary pairs lie, unless as its two halves: as neighbours, or as each half's halves.
    pairs: Literal["neighbours", "quarters"] | None = None
    norms_from_zero: bool = False  # the projector's RMS norm
    turns_last: bool = False  # the projector's matrix is stored as [column, row]

    def spellings(self, name: str) -> list[str]:
        names = dict.fromkeys([name, *(name.replace(*pair) for pair in self.renamed.items())])
        return [root + own for root in self.roots for own in names]

    @property
    def homes(self) -> tuple[str, ...]:
        """What the names of all its tensors start with."""
        tops = {module.partition(".")[0] for module in self.modules.values()}
        return tuple(f"{root}{top}." for root in self.roots for top in sorted(tops))


def _within(group: str, home: str, **modules: str) -> dict[str, str]:
    return {f"{group}.{weight}": home + module for weight, module in modules.items()}


def _projections(home: str, *weights: str) -> dict[str, str]:
    short = {"query": "q", "key": "k", "value": "v", "output": "o"}
    return {weight: f"{home}.{short.get(weight, weight)}_proj" for weight in weights}


def _siglip(home: str) -> dict[str, str]:
    return {
        **_within("input", f"{home}embeddings.", patch="patch_embedding", positions="position_embedding"),
        **_within(
            "blocks",
            home + "encoder.layers.{}.",
            **_projections("self_attn", "query", "key", "value"),
            output="self_attn.out_proj",
            up="mlp.fc1",
            down="mlp.fc2",
            mixer_norm="layer_norm1",
            feed_forward_norm="layer_norm2",
        ),
        "projector.patch_norm": f"{home}post_layernorm",
    }


_QWEN = {
    **_within("input", "visual.", patch="patch_embed.proj", positions="pos_embed"),
    **_within(
        "blocks",
        "visual.blocks.{}.",
        **dict.fromkeys(("query", "key", "value"), "attn.qkv"),
        output="attn.proj",
        mixer_norm="norm1",
        feed_forward_norm="norm2",
    ),
}
_QWEN3_MERGER = {"inner": "linear_fc1", "last": "linear_fc2"}
_GEMMA4 = {
    **_within(
        "input",
        "vision_tower.patch_embedder.",
        patch="input_proj",
        positions="position_embedding_table",
    ),
    **_within(
        "blocks",
        "vision_tower.encoder.layers.{}.",
        **_projections("self_attn", "query", "key", "value", "output"),
        **_projections("mlp", "gate", "up", "down"),
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        mixer_norm="input_layernorm",
        mixer_post_norm="post_attention_layernorm",
        feed_forward_norm="pre_feedforward_layernorm",
        feed_forward_post_norm="post_feedforward_layernorm",
    ),
    "projector.standardize": "vision_tower.std",
    "projector.last": "embed_vision.embedding_projection",
}
_MISTRAL3 = {
    **_within("input", "vision_tower.", patch="patch_conv", input_norm="ln_pre"),
    **_within(
        "blocks",
        "vision_tower.transformer.layers.{}.",
        **_projections("attention", "query", "key", "value", "output"),
        **_projections("feed_forward", "gate", "up", "down"),
        mixer_norm="attention_norm",
        feed_forward_norm="ffn_norm",
    ),
    **_within(
        "projector",
        "multi_modal_projector.",
        patch_norm="norm",
        narrow="patch_merger.merging_layer",
        inner="linear_1",
        last="linear_2",
    ),
}
IN_SAFETENSORS = {
    "idefics3": Naming(_siglip("vision_model.") | {"projector.last": "connector.modality_projection.proj"}),
    "gemma3": Naming(
        _siglip("vision_tower.vision_model.")
        | _within(
            "projector",
            "multi_modal_projector.",
            token_norm="mm_soft_emb_norm",
            last="mm_input_projection_weight",
        ),
        renamed={"vision_model.": ""},
        norms_from_zero=True,
        turns_last=True,
    ),
    "gemma4": Naming(
        _GEMMA4, renamed={"_proj.weight": "_proj.linear.weight"}, patch="pixels", pairs="quarters"
    ),
    "qwen2_5_vl": Naming(
        _QWEN
        | _within("blocks", "visual.blocks.{}.", **_projections("mlp", "gate", "up", "down"))
        | _within("projector", "visual.merger.", patch_norm="ln_q", inner="mlp.0", last="mlp.2"),
        patch="frames",
    ),
    "qwen3_vl": Naming(
        _QWEN
        | _within("blocks", "visual.blocks.{}.mlp.", up="linear_fc1", down="linear_fc2")
        | _within("deepstack", "visual.deepstack_merger_list.{}.", token_norm="norm", **_QWEN3_MERGER)
        | _within("projector", "visual.merger.", patch_norm="norm", **_QWEN3_MERGER),
        patch="frames",
    ),
    "mistral3": Naming(_MISTRAL3),
}

_MMPROJ = {
    **_within("input", "v.", patch="patch_embd", positions="position_embd", input_norm="pre_ln"),
    **_within(
        "blocks",
        "v.blk.{}.",
        query="attn_q",
        key="attn_k",
        value="attn_v",
        output="attn_out",
        gate="ffn_gate",
        up="ffn_up",
        down="ffn_down",
        query_norm="attn_q_norm",
        key_norm="attn_k_norm",
        mixer_norm="ln1",
        mixer_post_norm="attn_post_norm",
        feed_forward_norm="ln2",
        feed_forward_post_norm="ffn_post_norm",
    ),
    **_within("deepstack", "v.deepstack.{}.", token_norm="norm", inner="fc1", last="fc2"),
    **_within("projector", "v.", patch_norm="post_ln", standardize="std"),
    **_within("projector", "mm.", token_norm="soft_emb_norm", narrow="patch_merger", inner="0", last="2"),
}


def _in_mmproj(modules: Mapping[str, str]) -> Naming:
    return Naming({**_MMPROJ, **modules}, roots=("",))


IN_MMPROJ = {
    "idefics3": _in_mmproj({"projector.last": "mm.model.fc"}),
    "gemma3": replace(_in_mmproj({"projector.last": "mm.input_projection"}), turns_last=True),
    "gemma4": replace(_in_mmproj({"projector.last": "mm.input_projection"}), pairs="quarters"),
    "qwen2_5_vl": replace(_in_mmproj({}), patch="split"),
    "qwen3_vl": replace(
        _in_mmproj(_within("blocks", "v.blk.{}.", **dict.fromkeys(("query", "key", "value"), "attn_qkv"))),
        patch="split",
    ),
    "mistral3": replace(
        _in_mmproj(_within("projector", "mm.", patch_norm="input_norm", inner="1")), pairs="neighbours"
    ),
}
