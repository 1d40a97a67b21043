"""What the planner knows of the Triton kernels. No torch."""

from types import MappingProxyType

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import MIB, ceil_div, round_up
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.formats import GROUP_SIZES, WeightFormat
from xpu_llm.spec.backends import BASIC_OPS, BackendTraits


class TritonTraits(BackendTraits):
    """The scratch of the kernels in backends/triton."""

    kernels = BASIC_OPS
    context_parts = 16
    few_tokens = 16  # a step of so many always has room to cut its contexts into all those parts
    # Sampling deals a row of logits out in shares of so many lanes, and keeps each lane's best.
    share_lanes, lane_tokens, lane_leaders = 8, 256, 8

    def linear_scratch_bytes(self, format: WeightFormat, tokens: int, columns: int) -> int:
        # The input in 16 bits: rotated, or for few tokens as integers with two words for every 16.
        if format.group_size is None:
            return 0
        padded, few = round_up(columns, format.group_size), min(tokens, self.few_tokens)
        return 2 * (tokens if format.is_rotated else few) * padded + few * padded // 2 + 64

    def attention_scratch_bytes(self, attention: Attention, limits: Limits) -> int:
        # Each part of each query's context has an output, a maximum and a sum.
        tokens = max(limits.sequences_per_step, min(self.few_tokens, limits.max_num_batched_tokens))
        queries = tokens * attention.query_heads
        return queries * self.context_parts * (attention.head_dim + 2) * 4

    def experts_scratch_bytes(self, experts: MoE, hidden: int, tokens: int, element_bytes: int) -> int:
        # Per pair of a token and an expert: its routing, its activated row and its result.
        per_pair = 12 + element_bytes * (experts.width + hidden)
        rotated = self.rotated_experts_bytes(experts, hidden, tokens)
        return tokens * experts.active * per_pair + rotated + 4 * (experts.count + 1) + 6 * 64

    @staticmethod
    def rotated_experts_bytes(experts: MoE, hidden: int, tokens: int) -> int:
        """The input of either product, in 16 bits and whole groups."""
        group = GROUP_SIZES[-1]
        return 2 * tokens * max(round_up(hidden, group), experts.active * round_up(experts.width, group))

    def low_rank_scratch_bytes(self, tokens: int, rank: int) -> int:
        return 4 * tokens * rank

    def sample_scratch_bytes(self, vocab_size: int, limits: Limits) -> int:
        # For each row and token: its penalties, its bias and whether it is masked.
        # For each share: its leaders, and up to 16 notes and sums.
        per_row = vocab_size + self.logit_shares(vocab_size) * (self.share_lanes * self.lane_leaders + 16)
        return limits.logit_rows * per_row * 4 + 4 * 64

    @classmethod
    def logit_shares(cls, vocab_size: int) -> int:
        return ceil_div(vocab_size, cls.share_lanes * cls.lane_tokens)


class InterpretedTraits(TritonTraits):
    implementation = "xpu_llm.backends.triton.interpreted:InterpretedBackend"
    environment = MappingProxyType({"TRITON_INTERPRET": "1"})

    def device_reserves(self, limits: Limits) -> dict[str, int]:
        return {"Triton": 64 * MIB}

    def temporary_bytes(self, widest_activation: int, head_dim: int, limits: Limits) -> int:
        # The interpreter holds a tile's values, addresses and masks as arrays.
        return 128 * MIB


INTERPRETED = InterpretedTraits()
