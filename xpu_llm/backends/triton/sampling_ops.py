"""Launches the kernels that draw and score tokens."""

import torch
from torch import Tensor

from xpu_llm.backends.ops import Logprobs, SamplingRows
from xpu_llm.backends.triton.kernels import sampling
from xpu_llm.backends.triton.launcher import Launcher, carve
from xpu_llm.backends.triton.tiles import covering
from xpu_llm.backends.triton.traits import TritonTraits
from xpu_llm.base.sizes import ceil_div


class SamplingOps(Launcher):
    def sample(self, count: Tensor, logits: Tensor, rows: SamplingRows, scratch: Tensor, out: Tensor) -> None:
        bound = min(self.view.bound(count), len(logits))
        sizes = self._logit_sizes(logits)
        warps = self.tiles.logit_warps
        shares, lanes = TritonTraits.logit_shares(vocabulary := logits.shape[1]), TritonTraits.share_lanes
        tiles, leading = ceil_div(vocabulary, sizes["TILE"]), shares * lanes * TritonTraits.lane_leaders
        marks, floors, leaders, notes, sums = carve(
            scratch,
            *((torch.int32, bound * size) for size in (vocabulary, 1)),
            *((torch.float32, bound * size) for size in (leading, shares * sampling.NOTES.value, tiles)),
        )
        masks = (count, rows.history_length, rows.bias_count, rows.has_mask, rows.mask, marks)
        self._run(sampling.start_marks, (bound, tiles), warps, masks, **sizes)
        biases = {"BIASES": rows.bias_tokens.shape[1]}
        history = (rows.history, rows.history_length, rows.prompt_length)
        listed = (count, *history, rows.bias_tokens, rows.bias_count, marks)
        self._run(
            sampling.mark_tokens, (bound,), warps, listed, CAPACITY=rows.history.shape[1], **sizes, **biases
        )

        draws, cuts = (rows.temperature, rows.given_token), (rows.top_n_sigma, rows.top_k, rows.top_p)
        penalties = (rows.repetition_penalty, rows.presence_penalty, rows.frequency_penalty)
        adjustments = (rows.history_length, rows.bias_count, rows.bias_values, rows.has_mask)
        self._run(
            sampling.survey,
            (bound, shares),
            warps,
            (count, logits, marks, *draws, *cuts, *penalties, *adjustments, leaders, notes),
            **biases,
            VOCABULARY=vocabulary,
            SHARES=shares,
            LANES=lanes,
            DEPTH=covering(ceil_div(vocabulary, shares * lanes)),
            LEADERS=TritonTraits.lane_leaders,
        )
        sizes |= {"SHARES": shares, "TILE_SHARES": covering(shares)}
        given = (count, marks.view(torch.float32), *draws)
        search = {"LEADING": leading, "SEARCH_BITS": self.tiles.search_bits}
        self._run(sampling.cut, (bound,), warps, (*given, *cuts, leaders, notes, floors), **sizes, **search)
        kept = (*given, rows.min_p, notes, floors, sums)
        self._run(sampling.weigh, (bound, tiles), warps, kept, **sizes)
        self._run(
            sampling.sample, (bound,), warps, (*kept, rows.uniform, out), **sizes, TILE_SUMS=covering(tiles)
        )

    def log_probabilities(self, count: Tensor, logits: Tensor, tokens: Tensor, logprobs: Logprobs) -> None:
        results = (logprobs.chosen, logprobs.top_tokens, logprobs.top_values)
        operands = (count, logits, tokens, logprobs.top_logprobs, *results)
        sizes = self._logit_sizes(logits) | {"MAX_LOGPROBS": logprobs.top_tokens.shape[1]}
        grid = (self.view.bound(count),)
        self._run(sampling.log_probabilities, grid, self.tiles.logit_warps, operands, **sizes)

    def _logit_sizes(self, logits: Tensor) -> dict[str, int]:
        return {"VOCABULARY": logits.shape[1], "TILE": min(self.tiles.logits, covering(logits.shape[1]))}
