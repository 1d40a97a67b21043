"""Chooses a matrix's codes for the least error in its outputs, as GPTQ does (Frantar et al., 2022).

With H the sum of x xᵀ over the inputs and H = L Lᵀ, a row's errors d cost |Lᵀ d|². L is triangular, so going
from the last column to the first, each code can cancel what the earlier errors left in its term of that sum.
It works on any of torch's devices.
"""

import math
from functools import cache

import torch
from torch import Tensor

from xpu_llm.quant.bit_planes import pack_codes
from xpu_llm.quant.codecs import grouped_codec
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.quant.hadamard import hadamard
from xpu_llm.quant.levels import ROTATED_STEPS

# Correlations from few tokens are mostly chance, so the diagonal is raised by this times columns per token.
_SHRINKAGE = 0.5
_LEAST_DAMPING = 0.01
# Of the mean column's energy: what is assumed for a column that the text left silent.
_LEAST_ENERGY = 1e-6
# Of the median column's energy: what the rotated formats assume that other texts have in every direction.
_UNSEEN_ENERGY = 0.15
_ROTATED_DAMPING = 1e-4  # only so that they can be factored
_SUMMED_COLUMNS = 512  # at a time, so that most of the upper triangle is left out
_COLUMNS_AT_A_TIME = 128
_SEARCHED_ELEMENTS = 1 << 17  # on the CPU: few enough to stay in its cache
_SCALE_FACTORS = [1.0, *(percent / 100 for percent in range(80, 117, 2) if percent != 100)]
_ROTATED_SCALE_FACTORS = [1.0, 0.95, 1.05]  # their groups are all much alike


def in_rotated_groups(values: Tensor, format: WeightFormat) -> Tensor:
    """Rows, padded to whole groups, each of which has gone through the Hadamard transform."""
    size = format.group_size or 1
    padded = torch.nn.functional.pad(values, (0, -values.shape[1] % size))
    return (padded.reshape(-1, size) @ _hadamard_matrix(size, values.device)).view(padded.shape)


@cache
def _hadamard_matrix(size: int, device: torch.device) -> Tensor:
    return hadamard(torch.eye(size)).to(device)


class InputStatistics:
    """Of the rows that a matrix multiplies."""

    def __init__(self, columns: int, device: torch.device | None = None) -> None:
        self._products = torch.zeros(columns, columns, device=device)
        self._runs = [slice(first, first + _SUMMED_COLUMNS) for first in range(0, columns, _SUMMED_COLUMNS)]
        self.tokens = 0

    def add(self, inputs: Tensor) -> None:
        for run in self._runs:
            self._products[run, : run.stop].addmm_(inputs[:, run].T, inputs[:, : run.stop])
        self.tokens += len(inputs)

    @property
    def is_finite(self) -> bool:
        return bool(self._products.diagonal().isfinite().all())

    def products(self) -> Tensor:
        for run in self._runs:
            self._products[: run.start, run] = self._products[run, : run.start].T
        return self._products


class ErrorFeedback:
    """A quantizer for the rows of one matrix. It uses `statistics` up."""

    def __init__(
        self, format: WeightFormat, statistics: InputStatistics, column_scales: Tensor | float = 1
    ) -> None:
        products, self._column_scales = statistics.products(), column_scales
        damping = _LEAST_DAMPING + _SHRINKAGE * len(products) / max(statistics.tokens, 1)
        if format.is_rotated:
            products, damping = _rotated(products, format, column_scales, damping), _ROTATED_DAMPING
        self._format, self._codec, self._grid = format, grouped_codec(format), _grid(format, products.device)
        energy = products.diagonal().clamp(min=_LEAST_ENERGY * float(products.diagonal().mean()) or 1)
        # The strongest columns are rounded first, while most others can still make up for them.
        self._order = energy.argsort(stable=True)
        self._places = self._order.argsort()
        # As correlations, since energies differ by more than a factorization in float32 bears.
        sizes = energy.sqrt()
        products.div_(sizes).div_(sizes[:, None])
        torch.index_select(products[self._order], 1, self._order, out=products)
        products.fill_diagonal_(1 + damping)
        factor = torch.linalg.cholesky(products).mul_(sizes[self._order, None])
        self._costs = factor.diagonal().square()[self._places]
        self._costs /= self._costs.mean()
        self._shares = factor.div_(factor.diagonal().clone()).T  # [column, earlier error]

    def quantize(self, weight: Tensor) -> Tensor:
        """Canonical bytes on the host, from float32 [rows, columns]."""
        if self._format.is_rotated:
            weight = in_rotated_groups(weight / self._column_scales, self._format)
        size, columns = self._format.group_size, weight.shape[1]
        assert size is not None
        short = -columns % size
        costs = torch.nn.functional.pad(self._costs, (0, short)).view(-1, size)
        # Scales are fixed beforehand, so that groups stay runs of columns whatever the order of rounding.
        strips = weight.split(max(1, _SEARCHED_ELEMENTS // columns)) if weight.is_cpu else [weight]
        header = torch.cat([self._best_header(strip, costs) for strip in strips])
        levels = self._levels(weight.T.contiguous()[self._order], header.permute(2, 1, 0).contiguous(), size)
        codes = torch.nn.functional.pad(self._grid.codes(levels)[self._places].T, (0, short))
        packed = pack_codes(codes.contiguous().unflatten(1, (-1, size)), self._format.bits)
        return self._codec.join(header.half(), packed).cpu()

    def _best_header(self, weight: Tensor, costs: Tensor) -> Tensor:
        """Rounding's own header, stretched or shrunk. Candidates are judged as float16 will hold them."""
        groups = torch.nn.functional.pad(weight, (0, costs.numel() - weight.shape[1])).view(-1, *costs.shape)
        if self._format.is_rotated:
            usual = groups.square().mean(-1, keepdim=True).sqrt_().mul_(ROTATED_STEPS[self._format.bits])
        else:
            usual = self._codec.split(self._codec.quantize(weight.cpu()))[0].float().to(weight.device)
        best, least = usual, torch.full_like(usual[..., :1], math.inf)
        for factor in _ROTATED_SCALE_FACTORS if self._format.is_rotated else _SCALE_FACTORS:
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
            scales, shares = header[0, groups[run]], self._shares[run, run].contiguous()
            own = errors[run]
            rows = (t.unbind() for t in (targets, own, levels[run], scales, _reciprocal(scales), shares))
            for at, (target, error, level, scale, reciprocal, share) in reversed(
                list(enumerate(zip(*rows, strict=True)))
            ):
                target.addmv_(own[at + 1 :].T, share[at + 1 :])
                self._grid.nearest(torch.mul(target, reciprocal, out=level))
                error.addcmul_(level, scale, value=-1)
        return levels


def _rotated(products: Tensor, format: WeightFormat, column_scales: Tensor | float, damping: float) -> Tensor:
    """The products of the inputs that the kernels see, in place unless they need padding.

    They are damped first: afterwards a few large inputs would set the damping of their whole group.
    """
    energy = products.diagonal()
    energy += damping * energy + _UNSEEN_ENERGY * energy.median()
    for _ in range(2):
        products = products.mul_(column_scales).T
    if short := -len(products) % (format.group_size or 1):
        products = torch.nn.functional.pad(products, (0, short, 0, short))
    for side in (products, products.T):
        for rows in side.split(_SUMMED_COLUMNS):
            rows.copy_(in_rotated_groups(rows, format))
    return products


def _reciprocal(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, 1 / scales)


class _Grid:
    """The levels that a format's codes stand for."""

    def __init__(self, format: WeightFormat, device: torch.device) -> None:
        levels = grouped_codec(format).levels.to(device)
        # Neither the 8-bit floats' infinities and NaNs, nor -128, which rounding never writes either.
        usable = (levels.abs() < 128).nonzero().squeeze(1)
        self._levels, order = levels[usable].sort(stable=True)
        self._codes = usable[order].to(torch.uint8)
        self._boundaries = (self._levels[1:] + self._levels[:-1]) / 2
        self._is_integer = format.is_integer
        self.lowest, self.highest = float(self._levels[0]), float(self._levels[-1])
        # Where all boundaries lie on half steps, a table is several times faster than a search.
        self._by_half_step: Tensor | None = None
        if format.is_integer or format.is_rotated:
            middles = torch.arange(self.lowest + 0.25, self.highest + 0.5, 0.5, device=device)
            self._by_half_step = torch.bucketize(middles, self._boundaries)
            self._nearest = self._levels[self._by_half_step]

    def nearest(self, values: Tensor) -> Tensor:
        """In place, for contiguous values."""
        if self._is_integer:
            return values.round_().clamp_(self.lowest, self.highest)
        if self._by_half_step is None:
            return torch.take(self._levels, torch.bucketize(values, self._boundaries), out=values)
        torch.index_select(self._nearest, 0, self._half_steps(values), out=values.view(-1))
        return values

    def codes(self, levels: Tensor) -> Tensor:
        """It overwrites the levels."""
        if self._by_half_step is None:
            return self._codes[torch.bucketize(levels, self._boundaries, out_int32=True)]
        return self._codes[self._by_half_step].index_select(0, self._half_steps(levels)).view(levels.shape)

    def _half_steps(self, values: Tensor) -> Tensor:
        steps = values.sub_(self.lowest).mul_(2).nan_to_num_().clamp_(0, 2 * (self.highest - self.lowest))
        return steps.int().view(-1)


@cache
def _grid(format: WeightFormat, device: torch.device) -> _Grid:
    return _Grid(format, device)
