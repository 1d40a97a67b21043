"""Both ways to sum through the host, over real sockets."""

from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import pytest
import torch
import torch.distributed as dist

from xpu_llm.backends.faults import is_link_lost
from xpu_llm.base.run import ParallelConfig
from xpu_llm.distributed.direct import Direct, connect_stage
from xpu_llm.distributed.transport import ThroughHost, host_group

SPLIT = ParallelConfig(3, 2)
SLOT_BYTES = 8 << 20  # more than a socket buffers


@pytest.mark.parametrize("is_direct", [False, True])
def test_each_stage_sums_in_rank_order(is_direct):
    store, generator = dist.HashStore(), torch.Generator().manual_seed(0)
    terms = torch.randn(SPLIT.ranks, SLOT_BYTES // 4 + 5, generator=generator)

    def summed(rank):
        slots = torch.zeros(SPLIT.tensor, SLOT_BYTES, dtype=torch.uint8)
        shared = host_group(store, rank, SPLIT.ranks, "127.0.0.1"), SPLIT, rank, slots
        peers = connect_stage(store, SPLIT, rank, "127.0.0.1")
        transport = Direct(*shared, peers) if is_direct else ThroughHost(*shared)
        transport.sum(values := terms[rank].clone())
        return values, transport  # which stays open until all have finished

    with ThreadPoolExecutor(SPLIT.ranks) as threads:
        for rank, (values, _) in enumerate(list(threads.map(summed, range(SPLIT.ranks)))):
            assert torch.equal(values, reduce(torch.add, terms.split(3)[rank // 3]))


def test_a_rank_that_has_gone_is_a_lost_link():
    store, parallel = dist.HashStore(), ParallelConfig(2, 1)
    with ThreadPoolExecutor(2) as threads:
        own, theirs = threads.map(lambda rank: connect_stage(store, parallel, rank, "127.0.0.1"), range(2))
    theirs[0].close()
    with pytest.raises(ConnectionError) as raised:
        Direct(None, parallel, 0, torch.zeros(2, 64, dtype=torch.uint8), own).sum(torch.ones(4))
    assert is_link_lost(raised.value)
