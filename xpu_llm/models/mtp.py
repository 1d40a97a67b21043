"""A model's MTP head as ops. Its layers follow the model's, and share their buffers and block tables.

The head's keys at a position come from the model's hidden state there and the token after it.
"""

from dataclasses import replace

from torch import Tensor

from xpu_llm.layers.mtp import MtpInput, MtpOutput
from xpu_llm.models.context import front
from xpu_llm.models.decoder import Decoder


class MtpHead:
    def __init__(self, decoder: Decoder) -> None:
        model, context = decoder.model, decoder.context
        self._decoder = decoder
        self._layers = {index: layer for index, layer in decoder.shard.layers.items() if layer.is_mtp}
        first, last = min(self._layers), max(self._layers)
        start, end = self._layers[first].mtp_ends[0], self._layers[last].mtp_ends[-1]
        assert isinstance(start, MtpInput)
        assert isinstance(end, MtpOutput)
        self._input, self._output = start, end
        self._width = self._layers[first].width or model.hidden_size
        tensors = dict(decoder.tensors)
        if model.mtp_lags:
            tensors["batch.rope_rows"] = tensors["mtp.rope_rows"]
        hidden, normed = front(context.hidden, self._width), front(context.normed, self._width)
        self._first = replace(context, tensors=tensors, hidden=hidden, normed=normed, layer=first)
        self._last = replace(self._first, layer=last)

    def follow_ops(self) -> None:
        """After a step, once the batch has each position's next token. It only stores the head's keys."""
        model, context = self._decoder.model, self._decoder.context
        self._decoder.norm_all()
        if model.mtp_lags:
            return
        self._input.take(self._first, context.hidden, is_embedding=False)
        self._take_tokens()
        # The hidden states stay, for the first draft.
        self._input.forward(replace(self._first, hidden=context.normed), None)
        self._first.norm("mixer_norm", context.normed, context.normed)
        self._layers[self._first.layer].mixer.store(self._first)

    def draft_ops(self) -> None:
        """Each row goes on from a hidden state that `follow_ops` or the last draft has left."""
        context = self._decoder.context
        context.ops.gather_rows(context.count, context.tensors["mtp.rows"], context.hidden, context.normed)
        self._input.take(self._first, context.normed, is_embedding=False)
        self._take_tokens()
        self._input.forward(self._first, None)
        for index, layer in self._layers.items():
            layer.forward(replace(self._first, layer=index))
        self._output.forward(self._last, None)

    def logits_ops(self, count: Tensor, rows: Tensor, logits: Tensor) -> None:
        """As `Decoder.run_head`, after `draft_ops`."""
        context, hidden = self._last, front(self._decoder.tensors["head.hidden"], self._width)
        if self._output.vocab_size:
            context.ops.gather_rows(count, rows, context.normed, hidden)
            replace(context, count=count).linear("mtp_vocabulary", hidden, logits)
        else:
            context.ops.gather_rows(count, rows, context.hidden, hidden)
            self._decoder.project(count, hidden, logits)

    def _take_tokens(self) -> None:
        context = self._decoder.context
        self._decoder.embed(context.count, context.tensors["batch.token_ids"], context.normed)
        self._input.take(self._first, context.normed, is_embedding=True)
