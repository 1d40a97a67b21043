"""What the planner knows of the reference backend. No torch."""

from xpu_llm.base.run import Limits
from xpu_llm.spec.backends import BASIC_OPS, BackendTraits


class ReferenceTraits(BackendTraits):
    implementation = "xpu_llm.backends.reference.backend:ReferenceBackend"
    kernels = BASIC_OPS
    slice_elements = 1 << 20  # of a weight matrix, expanded at a time

    def temporary_bytes(self, widest_activation: int, head_dim: int, limits: Limits) -> int:
        tokens, context = limits.max_num_batched_tokens, limits.max_model_len
        one_head = context * (tokens + head_dim)
        # No op holds more than four float32 copies of its largest operand.
        return 4 * 4 * max(self.slice_elements, tokens * widest_activation, one_head)


REFERENCE = ReferenceTraits()
