"""A kernel that rotates its result for the next product must give the bits of the ops one by one."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.support.opencl import VARIANTS, VariantBackend
from tests.support.ops import PagedSequences, attention_spec, ints, matrix, scratch
from xpu_llm.backends.calls import Recorder
from xpu_llm.backends.opencl.commands import Commands, When
from xpu_llm.backends.opencl.lowering.calls import OPS_WITH_VARIANTS, lower
from xpu_llm.backends.opencl.lowering.fusion import Chain, chained, lower_chain
from xpu_llm.backends.opencl.lowering.step import Step
from xpu_llm.backends.opencl.traits import OPENCL
from xpu_llm.backends.opencl.variants import PLAIN
from xpu_llm.backends.selfcheck.trials import size_of
from xpu_llm.quant.formats import FORMATS

pytestmark = pytest.mark.slow
every_variant = pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "dp4a_8"])


def run(backend, calls, fuses):
    """Returns the last result, and the number of launches."""
    rows = int(calls[0].count)

    @cache
    def memory(storage):
        own = backend.device.allocate(storage.nbytes())
        return own.copy_(torch.empty(0, dtype=torch.uint8).set_(storage))

    def there(tensor):
        own = memory(tensor.untyped_storage()).view(tensor.dtype)
        return own.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def step_of(call):
        return Step(backend.variant if call.op in OPS_WITH_VARIANTS else PLAIN, size_of(rows), rows)

    # As in a model, counts and tables are the host's.
    calls = [call.with_tensors(lambda t: t if t.dtype == torch.int32 else there(t)) for call in calls]
    launches = [
        launch
        for call in (chained(calls) if fuses else calls)
        for launch in (lower_chain(call, step_of) if isinstance(call, Chain) else lower(call, step_of(call)))
    ]
    commands = Commands(
        backend.device,
        backend.programs,
        lambda t: there(t) if t.dtype == torch.int32 else t,
        backend.progress,
    )
    for launch in launches:
        commands.launch(launch, When(calls[0].count))
    commands.finish()
    commands()
    return calls[-1].operands["out"].to("cpu", copy=True), len(launches)


def assert_fusing_saves(backend, calls, launches):
    (fused, few), (expected, many) = (run(backend, calls, fuses) for fuses in (True, False))
    assert expected.abs().sum(1).all()
    assert torch.equal(fused, expected)
    assert many - few == launches


def random_matrix(backend, name, rows, columns):
    return matrix(backend, FORMATS[name].at_width(columns), torch.randn(rows, columns) * columns**-0.5)


@every_variant
@pytest.mark.parametrize("tokens", [1, 19, 261])
@pytest.mark.parametrize(
    ("first", "hidden", "second", "width"), [("rot4", 2176, "rot4", 256), ("rot5", 72, "rot3", 100)]
)
def test_an_mlp(variant, tokens, first, hidden, second, width):
    torch.manual_seed(0)
    backend, count, ops = VariantBackend(variant), ints(tokens), Recorder((calls := []).append)
    gate_up, down = (
        random_matrix(backend, first, 2 * width, hidden),
        random_matrix(backend, second, 40, width),
    )
    x, normed, both, activated, out = (
        torch.randn(tokens, columns).half() for columns in (hidden, hidden, 2 * width, width, 40)
    )
    space = scratch(max(OPENCL.linear_scratch_bytes(m.format, tokens, m.columns) for m in (gate_up, down)))
    ops.norm(count, x, torch.randn(hidden), 1e-6, normed)
    ops.linear(count, normed, gate_up, None, space, both)
    ops.gated_activation(count, *both.tensor_split(2, dim=1), "silu", activated)
    ops.linear(count, activated, down, None, space, out)
    assert_fusing_saves(backend, calls, 3)


@every_variant
@pytest.mark.parametrize("lengths", [[3], [37, 6]])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "has_whole_groups"),
    [(3, 1, 128, True), (12, 2, 64, True), (3, 1, 64, True), (6, 2, 64, False)],
)
def test_attention(variant, lengths, heads, kv_heads, head_dim, has_whole_groups):
    torch.manual_seed(0)
    backend, ops = VariantBackend(variant), Recorder((calls := []).append)
    ops.traits = OPENCL
    sequences = PagedSequences(ops, attention_spec(heads, kv_heads, head_dim), lengths, dtype=torch.float16)
    sequences.qkv = [qkv.half() for qkv in sequences.qkv]
    mixed = sequences.step(*((sequence, 0, length) for sequence, length in enumerate(lengths)))[1]
    weight, attend = random_matrix(backend, "rot4", 40, heads * head_dim), calls[-1].operands
    attend["scratch"] = space = scratch(
        max(attend["scratch"].nbytes, OPENCL.linear_scratch_bytes(weight.format, *mixed.shape))
    )
    ops.linear(attend["batch"].token_count, mixed, weight, None, space, torch.zeros(sum(lengths), 40).half())
    merges_too = sum(lengths) == 3 and variant != "plain"
    assert_fusing_saves(backend, calls, has_whole_groups + merges_too)


@pytest.mark.parametrize(("name", "factor", "saved"), [("rot4", None, 1), ("rot4", 2, 0), ("rot5", None, 0)])
def test_two_products_share_an_input_only_with_its_scales_and_format(name, factor, saved):
    backend, count, ops = VariantBackend("plain"), ints(1), Recorder((calls := []).append)
    first, x = random_matrix(backend, "rot4", 40, 128), torch.randn(1, 128).half()
    scales = first.column_scales * factor if factor else first.column_scales
    space = scratch(OPENCL.linear_scratch_bytes(first.format, *x.shape))
    for weight in (first, replace(random_matrix(backend, name, 40, 128), column_scales=scales)):
        ops.linear(count, x, weight, None, space, torch.zeros(1, 40).half())
    assert_fusing_saves(backend, calls, saved)
