"""One tower for every family, as a sequence of ops over the table's buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle

from torch import Tensor

from xpu_llm.backends.ops import Batch, Ops
from xpu_llm.memory.buffers.vision import BLOCK_SIZE
from xpu_llm.models.vision.weights import Held
from xpu_llm.spec.vision import Projector, VisionSpec


def rows_in(buffer: Tensor, rows: int, width: int) -> Tensor:
    return buffer.view(-1)[: rows * width].view(rows, width)


class TowerPass:
    """It starts with the patches in `vision.projected`, and any learned positions in `vision.hidden`."""

    def __init__(
        self, spec: VisionSpec, ops: Ops, tensors: Mapping[str, Tensor], weights: Mapping[str, Sequence[Held]]
    ) -> None:
        self._spec, self._ops, self._weights = spec, ops, weights
        own = {name.removeprefix("vision."): t for name, t in tensors.items() if name.startswith("vision.")}
        self._own, self._hidden, self._count = own, own["hidden"], own["patch_count"]
        self._batch = Batch(
            token_count=self._count,
            block_tables=own["block_table"],
            **{name: own[name] for name in ("positions", "slots", "sequence_count", "query_starts", "spans")},
        )

    def run(self) -> None:
        spec, weights, hidden = self._spec, self._weights, self._hidden
        (first,), patches = weights["input"], self._by_patch("projected", spec.patch_columns)
        self._linear(self._count, first, "patch", patches, hidden, accumulate=spec.positions is not None)
        if spec.norms_input:
            self._norm(self._count, first, "input_norm", hidden, hidden, spec.epsilon)
        outputs = self._own["output"].split(spec.output_width, dim=1)
        for index, block in enumerate(weights["blocks"]):
            self._attend(block, is_windowed=spec.window is not None and index not in spec.whole_blocks)
            self._feed_forward(block)
            if index in spec.deepstack_blocks:
                place = spec.deepstack_blocks.index(index)
                self._project(spec.deepstack_projector, weights["deepstack"][place], outputs[1 + place])
        self._project(spec.projector, weights["projector"][0], outputs[0])

    def _attend(self, block: Held, is_windowed: bool) -> None:
        spec, ops, own, attention = self._spec, self._ops, self._own, self._spec.attention(is_windowed)
        normed, qkv = self._by_patch("normed", spec.width), self._by_patch("projected", attention.qkv_width)
        self._norm(self._count, block, "mixer_norm", self._hidden, normed, spec.epsilon)
        widths = attention.query_width, attention.kv_width, attention.kv_width
        parts = dict(zip(("query", "key", "value"), qkv.split(widths, dim=1), strict=True))
        for name, part in parts.items():
            self._clipped_linear(block, name, normed, part, spare="gated")
        # In the order that lets a backend join the last two with the rotation.
        for name in ("value", "query", "key") if spec.norms_heads else ():
            self._norm(self._count, block, f"{name}_norm", parts[name], parts[name], spec.epsilon)
        batch = replace(self._batch, spans=own["window_spans"]) if is_windowed else self._batch
        mixed = self._by_patch("normed", attention.query_width)
        ops.rope_store(batch, attention, own["rope"], qkv, own["cache"])
        ops.attention(batch, attention, BLOCK_SIZE, qkv, own["cache"], own["scratch"], mixed)
        self._add(block, "output", mixed, "mixer_post_norm", spare="projected")

    def _feed_forward(self, block: Held) -> None:
        spec, count = self._spec, self._count
        normed, mixed = self._by_patch("normed", spec.width), self._by_patch("projected", spec.inner_width)
        self._norm(count, block, "feed_forward_norm", self._hidden, normed, spec.epsilon)
        if spec.is_gated:
            gate = self._by_patch("gated", spec.inner_width)
            self._clipped_linear(block, "gate", normed, gate, spare="projected")
            self._clipped_linear(block, "up", normed, mixed)
            self._ops.gated_activation(count, gate, mixed, spec.activation, mixed)
        else:
            self._clipped_linear(block, "up", normed, mixed)
            self._ops.activate(count, mixed, spec.activation, mixed)
        self._add(block, "down", mixed, "feed_forward_post_norm", spare="normed")

    def _add(self, block: Held, name: str, x: Tensor, post_norm: str, spare: str) -> None:
        if not self._spec.has_post_norms:
            self._linear(self._count, block, name, x, self._hidden, accumulate=True)
            return
        self._clipped_linear(block, name, x, result := self._by_patch(spare, self._spec.width))
        self._ops.norm(self._count, result, block.vectors[post_norm], self._spec.epsilon, self._hidden, True)

    def _project(self, projector: Projector, held: Held, out: Tensor) -> None:
        """It leaves the hidden states alone."""
        spec, ops, own, x = self._spec, self._ops, self._own, self._hidden
        count, width, free = own["token_count"], spec.merged_width(projector), cycle(("normed", "projected"))

        def fresh(width: int) -> Tensor:
            return rows_in(own[next(free)], len(out), width)

        if projector.norms_patches:
            x = self._by_patch(next(free), spec.width)
            self._norm(self._count, held, "patch_norm", self._hidden, x, projector.epsilon)
        if projector.pools:
            ops.pool_rows(count, own["pool_starts"], own["pool_ends"], x, x := fresh(width))
        x = x.view(len(out), width)
        if spec.window:
            ops.gather_rows(count, own["reading_order"], x, x := fresh(width))
        if projector.standardizes:
            self._linear(count, held, "standardize", x, x := fresh(width))
        if projector.token_norm:
            self._norm(count, held, "token_norm", x, x := fresh(width), projector.epsilon)
        if projector.narrows:
            self._linear(count, held, "narrow", x, x := fresh(spec.width))
        if projector.inner_width:
            self._linear(count, held, "inner", x, x := fresh(projector.inner_width))
            ops.activate(count, x, projector.activation, x)
        self._linear(count, held, "last", x, out)

    def _clipped_linear(
        self, block: Held, name: str, x: Tensor, out: Tensor, spare: str | None = None
    ) -> None:
        """Without a `spare` buffer, `x` is clipped in place."""
        if self._spec.is_clipped:
            clipped = self._by_patch(spare, x.shape[1]) if spare else x
            self._ops.clamp(self._count, x, block.vectors[f"{name}_input_bounds"], x := clipped)
        self._linear(self._count, block, name, x, out)
        if self._spec.is_clipped:
            self._ops.clamp(self._count, out, block.vectors[f"{name}_output_bounds"], out)

    def _linear(
        self, count: Tensor, held: Held, name: str, x: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        bias = held.vectors.get(f"{name}_bias")
        self._ops.linear(count, x, held.matrices[name], bias, self._own["scratch"], out, accumulate)

    def _norm(self, count: Tensor, held: Held, name: str, x: Tensor, out: Tensor, epsilon: float) -> None:
        """Here the layer norms are those with a bias."""
        if (bias := held.vectors.get(f"{name}_bias")) is None:
            self._ops.norm(count, x, held.vectors[name], epsilon, out)
        else:
            self._ops.layer_norm(count, x, held.vectors[name], bias, epsilon, out)

    def _by_patch(self, name: str, width: int) -> Tensor:
        return rows_in(self._own[name], len(self._hidden), width)
