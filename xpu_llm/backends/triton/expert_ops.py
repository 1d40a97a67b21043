"""Launches the kernels of a mixture of experts."""

import torch
from torch import Tensor

from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.triton import packing
from xpu_llm.backends.triton.kernels import experts, prepare
from xpu_llm.backends.triton.launcher import carve
from xpu_llm.backends.triton.product_ops import ProductOps, rotated_input
from xpu_llm.backends.triton.tiles import covering
from xpu_llm.backends.triton.traits import TritonTraits
from xpu_llm.base.sizes import ceil_div
from xpu_llm.layers.kind import Activation
from xpu_llm.layers.moe import MoE


class ExpertOps(ProductOps):
    def route(
        self, count: Tensor, x: Tensor, spec: MoE, offsets: Tensor | None, scales: Tensor | None, out: Tensor
    ) -> None:
        names = "uses_softmax", "logit_scale", "groups", "kept_groups", "epsilon", "factor"
        self._run(
            experts.route,
            (self.view.bound(count),),
            1,
            (count, x, offsets, scales, out),
            **{name.upper(): getattr(spec.routing, name) for name in names},
            EXPERTS=spec.count,
            ACTIVE=spec.active,
            RENORMALIZES=spec.renormalizes,
            TILE=covering(spec.count),
        )

    def experts(
        self,
        count: Tensor,
        x: Tensor,
        scores: Tensor,
        spec: MoE,
        activation: Activation,
        gate_up: Matrix,
        down: Matrix,
        scratch: Tensor,
        out: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        tokens, hidden, tiles = min(self.view.bound(count), len(x)), x.shape[1], self.tiles
        pairs = tokens * spec.active
        choices, order, starts, shares, activated, results, spare = carve(
            scratch,
            *((torch.int32, size) for size in (pairs, pairs, spec.held + 1)),
            (torch.float32, pairs),
            *((x.dtype, pairs * width) for width in (spec.width, hidden)),
            (torch.uint8, TritonTraits.rotated_experts_bytes(spec, hidden, tokens)),
        )
        shape = {"HELD": spec.held, "ACTIVE": spec.active}
        routing = {
            "EXPERTS": spec.count,
            "FIRST_HELD": spec.first_held,
            "STRIDE": scores.stride(0),
            "RENORMALIZES": spec.renormalizes,
            "HAS_WEIGHTS": spec.routing is not None,
            "TILE": covering(spec.count),
        }
        self._run(experts.choose, (tokens,), 1, (count, scores, choices, shares), **shape, **routing)
        if (kind := tiles.kind_of_matmul(tokens, pairs // spec.count)) is not tiles.few:
            operands, sorting = (count, choices, order, starts), {"ACTIVE": spec.active, "TILE": tiles.row}
            self._run(experts.sort_pairs, (spec.held,), tiles.row_warps, operands, **sorting)
        before, after = (shares, None) if spec.weighs_inputs else (None, shares)
        alpha, limit = spec.swiglu or (None, None)
        gating = {"GATED": spec.is_gated, "ALPHA": alpha, "LIMIT": limit}
        for inputs, weight, width, applied, outputs in (
            (x, gate_up, spec.width, activation, (before, gate_up_bias, activated)),
            (activated, down, hidden, None, (None, down_bias, results)),
        ):
            if weight.format.is_rotated:
                rotated = rotated_input(tokens if applied else pairs, x.dtype, weight, spare)
                if applied:
                    self._prepare(prepare.prepare, tokens, (count, x), weight, rotated)
                else:
                    self._prepare(
                        prepare.prepare_pairs, pairs, (count, inputs, choices), weight, rotated, **shape
                    )
                inputs = rotated.values
            tile, sizes = self._matmul_sizes(kind, weight, inputs, width, accumulators=2 if applied else 1)
            constants = sizes | shape | gating | {"WIDTH": width, "ACTIVATION": applied}
            row_tiles, planes = ceil_div(width, tile.rows), packing.planes(weight)
            if kind is tiles.few:
                kernel, programs, given = experts.experts_few, pairs, [count, inputs, *planes, choices]
            else:
                programs = pairs // tile.tokens + spec.held
                kernel, given = experts.experts_many, [inputs, *planes, order, starts]
            self._run(kernel, (programs, row_tiles), tile.threads, (*given, *outputs), **constants)
        self._run_in_tiles(experts.add_experts, (count, results, choices, after, out), **shape)
