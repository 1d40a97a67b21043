"""What calibrating and measuring hold beside the low-bit model. The command reads this without torch."""

from collections.abc import Iterator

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
_STRIP_COPIES = 5  # of the floats: their errors, their levels, and the indices that turn those into codes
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
    """On the host: what the text's sequences carry from layer to layer, and a strip of rows."""
    length = limits.max_model_len
    floats = sequences * length * model.hidden_size + max(map(_strip_floats, _matrices(model, precision)))
    shared = (
        model.layers[index].mixer.kv_bytes_per_token(precision.kv_dtype) for index in model.shared_caches
    )
    floats += sequences * limits.kv_tokens * sum(shared) // _FLOAT_BYTES
    networks = {layer.feed_forward for layer in model.layers}
    floats += max(network.calibration_floats(model.hidden_size, sequences, length) for network in networks)
    return floats * _FLOAT_BYTES


def fitting_bytes(model: ModelSpec, precision: Precision) -> int:
    """Where the codes are chosen: the products of the inputs and their factor; then that and a strip."""
    return _FLOAT_BYTES * max(
        w.columns**2 + max(w.columns**2, _STRIP_COPIES * _strip_floats(w))
        for w in _matrices(model, precision)
    )


def _matrices(model: ModelSpec, precision: Precision) -> Iterator[Weight]:
    return (w for w in model_weights(model, precision) if w.layer is not None and w.format is not None)


def _strip_floats(weight: Weight) -> int:
    return min(weight.rows, rows_at_a_time(weight.columns)) * weight.columns
