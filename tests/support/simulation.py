"""Runs step plans on a cache whose slots hold the context that wrote them, and checks every read."""

BLOCK = 4


def next_token(context):
    return hash(tuple(context)) % 5


class SimulatedCache:
    def __init__(self, budget, running):
        self._budget, self._running = budget, running
        self._slots, self._swap = {}, {}

    def run(self, plan, chosen):
        """The context of each of the step's tokens, itself included."""
        assert 0 < sum(row.length for row in plan.rows) <= self._budget
        assert len({row.request_id for row in plan.rows}) == len(plan.rows) <= self._running
        (swaps,) = plan.swaps
        _copy(swaps.out, self._slots, self._swap)
        _copy(swaps.back, self._swap, self._slots)
        contexts, writers = [], {}
        for row in plan.rows:
            assert all(row.start <= position < row.end for position in row.scored)
            context = self._slots[_slot(row, row.start - 1)] if row.start else ()
            for position, token in enumerate(row.token_ids or chosen[row.request_id], row.start):
                contexts.append(context := (*context, token))
                self._slots[_slot(row, position)] = context
                assert writers.setdefault(_slot(row, position)[0], row) is row, "two writers for one block"
        last = -1
        for row in plan.rows:
            last += row.length
            assert all(self._slots[_slot(row, p)] == contexts[last][: p + 1] for p in range(row.end))
        return contexts


def _slot(row, position):
    return row.block_tables[0][position // BLOCK], position % BLOCK


def _copy(pairs, source, target):
    assert len({written for _, written in pairs}) == len(pairs), "two writers for one block"
    for read, written in pairs:
        target.update({(written, offset): source.get((read, offset)) for offset in range(BLOCK)})
