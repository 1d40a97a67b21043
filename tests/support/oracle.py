"""What transformers makes of a request."""

import re

import torch

from tests.support.engines import ids
from xpu_llm.quant.codecs import codec


def logprobs(model, request, result):
    """Ours and transformers' for every token after the first, and transformers' greedy choices."""
    tokens, prompt = torch.tensor(request.prompt + ids(result.generated)), len(request.prompt)
    with torch.no_grad():
        theirs = model(tokens[None, :-1]).logits[0].log_softmax(1)
        # With longrope, a token's logits depend on the length at which it was chosen.
        short = getattr(model.config, "original_max_position_embeddings", 0)
        if prompt <= short < len(theirs):
            theirs[:short] = model(tokens[None, :short]).logits[0].log_softmax(1)
    ours = torch.tensor([token.logprob for token in result.scored + result.generated])
    return ours, theirs.gather(1, tokens[1:, None])[:, 0], theirs[prompt - 1 :].argmax(1).tolist()


_MATRICES = (
    r"(_proj|_qkv|_qkvz|_z|_mqa|_linear|\.w[123]|per_layer_input_gate|per_layer_projection)(.weight)?$"
)


def round_weights(model, precision):
    is_turned = model.config.model_type in ("gpt_oss", "llama4_text")
    for name, weight in model.named_parameters():
        if re.search(r"(embed_tokens|embed_tokens_per_layer|embeddings|lm_head).weight$", name):
            rounding = codec(precision.vocabulary)
        elif re.search(_MATRICES, name) and "kv_b_proj" not in name:
            rounding = codec(precision.layers)
        else:
            continue
        values = weight.data.mT if is_turned and weight.dim() == 3 else weight.data
        rows = values.flatten(0, -2)
        values.copy_(rounding.dequantize(rounding.quantize(rows), rows.shape[1]).reshape(values.shape))
