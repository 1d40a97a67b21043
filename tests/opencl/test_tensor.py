"""The device's memory beside a host tensor that is treated alike."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.opencl import present_card
from xpu_llm.backends.opencl.device import open_device

SHAPE = 3, 4, 5, 6
cuts = st.builds(slice, st.integers(0, 2), st.integers(2, 6), st.integers(1, 2)) | st.just(slice(None))


@settings(max_examples=60)
@given(
    st.tuples(*[cuts] * 4),
    st.permutations(range(4)),
    st.sampled_from([torch.int8, torch.bfloat16, torch.float32]),
)
def test_any_view_is_written_and_read_as_on_the_host(cut, order, dtype):
    host = torch.zeros(SHAPE, dtype=dtype)
    device = open_device(present_card()).allocate(host.nbytes).view(dtype).view(SHAPE)
    values = torch.randint(1, 100, host[cut].permute(order).shape)
    for tensor in (host, device):
        tensor[cut].permute(order).copy_(values)
        tensor[0, 1].zero_()
        tensor[2, :, 1] = tensor[1, :, 2]
        tensor[1, 0, 0, 0] = 7
    assert torch.equal(device.clone(), host)
    assert torch.equal(device[cut].permute(order).to("cpu", copy=True), host[cut].permute(order))


def test_arithmetic_is_refused():
    with pytest.raises(NotImplementedError, match="OpenCL device"):
        open_device(present_card()).allocate(8).add_(1)
