"""What calibrating and measuring hold beside the low-bit model. The command reads this without torch."""

from xpu_llm.backends.reference.traits import REFERENCE
from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import MIB
from xpu_llm.layers.weight import Weight
from xpu_llm.quant.formats import Precision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.weights import model_weights

_FLOAT_BYTES = 4
# Rounding goes column by column, so it is fastest on many rows at once.
_STRIP_ELEMENTS = 1 << 23
_STRIP_COPIES = 6  # the floats, their errors, their levels, and the indices that turn those into codes
_KEPT_BYTES = 48 * MIB  # freed blocks that the allocator keeps
_MATMUL_BYTES_PER_THREAD = 12 * MIB  # in which torch's matrix library packs its operands


def rows_at_a_time(columns: int) -> int:
    return max(1, _STRIP_ELEMENTS // columns)


def measuring_bytes(model: ModelSpec, precision: Precision, sequences: int, limits: Limits) -> int:
    """The float model's ops; its final states and those of two low-bit ones; slices of their logits."""
    widest = max(w.columns for w in model_weights(model, precision))
    floats = (
        3 * sequences * limits.max_model_len * model.hidden_size + 3 * limits.logit_rows * model.vocab_size
    )
    libraries = _KEPT_BYTES + _MATMUL_BYTES_PER_THREAD * limits.threads
    return floats * _FLOAT_BYTES + REFERENCE.temporary_bytes(widest, 0, limits) + libraries


def calibration_bytes(model: ModelSpec, precision: Precision, sequences: int, limits: Limits) -> int:
    length = limits.max_model_len
    weights = (w for w in model_weights(model, precision) if w.layer is not None and w.format is not None)
    floats = sequences * length * model.hidden_size + max(map(_working_floats, weights))
    networks = {layer.feed_forward for layer in model.layers}
    floats += max(network.calibration_floats(model.hidden_size, sequences, length) for network in networks)
    return floats * _FLOAT_BYTES


def _working_floats(weight: Weight) -> int:
    """The products of the inputs and their factor; then the factor and a strip of rows."""
    square = weight.columns**2
    strip = min(weight.rows, rows_at_a_time(weight.columns)) * weight.columns
    return square + max(square, _STRIP_COPIES * strip)
