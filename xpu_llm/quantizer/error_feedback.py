"""Chooses a matrix's codes for the least error in its outputs, as GPTQ does (Frantar et al., 2022).

With H the sum of x xᵀ over the inputs and H = L Lᵀ, a row's errors d cost |Lᵀ d|². L is triangular, so going
from the last column to the first, each code can cancel what the earlier errors left in its term of that sum.
"""

import math
from functools import cache

import torch
from torch import Tensor

from xpu_llm.quant.bit_planes import pack_codes
from xpu_llm.quant.codecs import grouped_codec
from xpu_llm.quant.formats import WeightFormat

# Correlations from few tokens are mostly chance, so the diagonal is raised by this times columns per token.
_SHRINKAGE = 0.5
_LEAST_DAMPING = 0.01
# Of the mean column's energy: what is assumed for a column that the text left silent.
_LEAST_ENERGY = 1e-6
_COLUMNS_AT_A_TIME = 64
_SEARCHED_ELEMENTS = 1 << 17  # few enough to stay in the processor's cache
_SCALE_FACTORS = [1.0, *(percent / 100 for percent in range(80, 117, 2) if percent != 100)]


class InputStatistics:
    """Of the rows that a matrix multiplies."""

    def __init__(self, columns: int) -> None:
        self.products = torch.zeros(columns, columns)
        self.tokens = 0

    def add(self, inputs: Tensor) -> None:
        self.products.addmm_(inputs.T, inputs)
        self.tokens += len(inputs)


class ErrorFeedback:
    """A quantizer for the rows of one matrix. It uses `statistics` up."""

    def __init__(self, format: WeightFormat, statistics: InputStatistics) -> None:
        self._format, self._codec, self._grid = format, grouped_codec(format), _grid(format)
        products, columns = statistics.products, len(statistics.products)
        energy = products.diagonal().clamp(min=_LEAST_ENERGY * float(products.diagonal().mean()) or 1)
        # The strongest columns are rounded first, while most others can still make up for them.
        self._order = energy.argsort(stable=True)
        self._places = self._order.argsort()
        # As correlations, since energies differ by more than a factorization in float32 bears.
        sizes = energy.sqrt()
        products.div_(sizes).div_(sizes[:, None])
        torch.index_select(products[self._order], 1, self._order, out=products)
        damping = _LEAST_DAMPING + _SHRINKAGE * columns / max(statistics.tokens, 1)
        products.fill_diagonal_(1 + damping)
        factor = torch.linalg.cholesky(products).mul_(sizes[self._order, None])
        self._costs = factor.diagonal().square()[self._places]
        self._costs /= self._costs.mean()
        self._shares = factor.div_(factor.diagonal().clone()).T  # [column, earlier error]

    def quantize(self, weight: Tensor) -> Tensor:
        """Canonical bytes from float32 [rows, columns]."""
        size, columns = self._format.group_size, weight.shape[1]
        assert size is not None
        short = -columns % size
        costs = torch.nn.functional.pad(self._costs, (0, short)).view(-1, size)
        # Scales are fixed beforehand, so that groups stay runs of columns whatever the order of rounding.
        strips = weight.split(max(1, _SEARCHED_ELEMENTS // columns))
        header = torch.cat([self._best_header(strip, costs) for strip in strips])
        levels = self._levels(weight.T[self._order], header.permute(2, 1, 0).contiguous(), size)
        codes = torch.nn.functional.pad(self._grid.codes(levels)[self._places].T, (0, short))
        packed = pack_codes(codes.contiguous().unflatten(1, (-1, size)), self._format.bits)
        return self._codec.join(header.half(), packed)

    def _best_header(self, weight: Tensor, costs: Tensor) -> Tensor:
        """Rounding's own header, stretched or shrunk. Candidates are judged as float16 will hold them."""
        usual = self._codec.split(self._codec.quantize(weight))[0].float()
        groups = torch.nn.functional.pad(weight, (0, costs.numel() - weight.shape[1])).view(-1, *costs.shape)
        best, least = usual, torch.full_like(usual[..., :1], math.inf)
        for factor in _SCALE_FACTORS:
            header = usual * factor
            if self._format.has_minimum:  # the range keeps its middle
                header[..., 1] = usual[..., 1] + usual[..., 0] * (1 - factor) * self._grid.highest / 2
            header = header.half().float()
            scales, values = header[..., :1], groups - header[..., 1:] if self._format.has_minimum else groups
            rounded = self._grid.nearest(values * _reciprocal(scales))
            cost = rounded.mul_(scales).sub_(values).square_().mul_(costs).sum(-1, keepdim=True)
            best, least = torch.where(cost < least, header, best), torch.fmin(cost, least)
        return best

    def _levels(self, weight: Tensor, header: Tensor, group_size: int) -> Tensor:
        """From weights as [ordered column, row], which it overwrites, and [scale or minimum, group, row]."""
        errors, groups = weight, self._order // group_size
        if self._format.has_minimum:
            errors -= header[1, groups]
        levels = torch.empty_like(weight)
        for end in range(len(weight), 0, -_COLUMNS_AT_A_TIME):
            run = slice(max(0, end - _COLUMNS_AT_A_TIME), end)
            targets = torch.addmm(errors[run], self._shares[run, end:], errors[end:])
            scales, shares = header[0, groups[run]], self._shares[run, run].T.contiguous()
            rows = (
                t.unbind() for t in (targets, errors[run], levels[run], scales, _reciprocal(scales), shares)
            )
            for target, error, level, scale, reciprocal, share in reversed(list(zip(*rows, strict=True))):
                self._grid.nearest(torch.mul(target, reciprocal, out=level))
                targets.addr_(share, error.addcmul_(level, scale, value=-1))
        return levels


def _reciprocal(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, 1 / scales)


class _Grid:
    """The levels that a format's codes stand for."""

    def __init__(self, format: WeightFormat) -> None:
        levels = grouped_codec(format).levels
        # Neither the 8-bit floats' infinities and NaNs, nor -128, which rounding never writes either.
        usable = (levels.abs() < 128).nonzero().squeeze(1)
        self._levels, order = levels[usable].sort(stable=True)
        self._codes = usable[order].to(torch.uint8)
        self._boundaries = (self._levels[1:] + self._levels[:-1]) / 2
        self._is_integer = format.is_integer
        self.lowest, self.highest = float(self._levels[0]), float(self._levels[-1])

    def nearest(self, values: Tensor) -> Tensor:
        """In place."""
        if self._is_integer:
            return values.round_().clamp_(self.lowest, self.highest)
        return torch.take(self._levels, torch.bucketize(values, self._boundaries), out=values)

    def codes(self, levels: Tensor) -> Tensor:
        return self._codes[torch.bucketize(levels, self._boundaries, out_int32=True)]


@cache
def _grid(format: WeightFormat) -> _Grid:
    return _Grid(format)
