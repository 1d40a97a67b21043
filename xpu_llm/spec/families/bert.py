"""The encoders: BERT, and RoBERTa and XLM-RoBERTa, which differ only in how they count positions."""

from dataclasses import replace

from xpu_llm.base.config_file import Fields
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.layer import Layer
from xpu_llm.layers.mlp import MLP
from xpu_llm.layers.rope import NO_ROPE
from xpu_llm.spec.families.family import Family
from xpu_llm.spec.model import EncoderInputs, ModelSpec


def _layer(config: Fields, index: int, attention: Attention) -> Layer:
    attention = replace(
        attention, rope=NO_ROPE, qkv_bias=True, output_bias=True, has_spans=True, keeps_no_past=True
    )
    network = MLP(config.count("intermediate_size"), bias=True, is_gated=False, squares=False)
    return Layer(attention, network, has_layer_norms=True)


def _bert(config: Fields, model: ModelSpec, first_position: int = 0) -> ModelSpec:
    positions = config.count("max_position_embeddings", least=first_position + 1)
    return replace(
        model,
        encoder=EncoderInputs(positions, first_position, config.count("type_vocab_size")),
        context_length=positions - first_position,
        norm_epsilon=config.number("layer_norm_eps", 1e-12),
        pools=True,
    )


def _roberta(config: Fields, model: ModelSpec) -> ModelSpec:
    return _bert(config, model, config.count("pad_token_id", 1, least=0) + 1)


_BERT = Family(
    "Bert",
    _layer,
    {"hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2},
    {
        "embedding": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        **{part: f"attention.self.{part}" for part in ("query", "key", "value")},
        "output": "attention.output.dense",
        "mixer_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    },
    implemented={"position_embedding_type": ["absolute"], "is_decoder": [False]},
    amend=_bert,
    layers_home="encoder.layer",
    generates=False,
    may_pool=True,
)

FAMILIES = {
    "bert": _BERT,
    "roberta": replace(_BERT, architecture="Roberta", amend=_roberta),
    "xlm-roberta": replace(_BERT, architecture="XLMRoberta", amend=_roberta),
}
