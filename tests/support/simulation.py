"""Runs step plans on caches whose slots hold the context that wrote them, and checks every read."""

from xpu_llm.layers.caches import PagedCache

BLOCK = 4


def next_token(context):
    return hash(tuple(context)) % 5


class SimulatedCaches:
    def __init__(self, limits, caches, second_tier=None):
        """`second_tier` outlives it, and has each slot's digest and content by the cache's name."""
        self._limits, second_tier = limits, {} if second_tier is None else second_tier
        self._caches = [
            (_Paged if isinstance(cache, PagedCache) else _States)(
                cache, second_tier.setdefault(cache.name, {})
            )
            for cache in caches
        ]

    def saved(self, slots):
        return [[cache.tier.get(slot, [None])[0] for slot in range(slots)] for cache in self._caches]

    def run(self, plan, chosen):
        """The context of each of the step's tokens, itself included, on which all caches must agree."""
        assert 0 < sum(row.length for row in plan.rows) <= self._limits.max_num_batched_tokens
        assert len({row.request_id for row in plan.rows}) == len(plan.rows) <= self._limits.sequences_per_step
        rows = [(row, row.token_ids or chosen[row.request_id]) for row in plan.rows]
        assert all(row.start <= position < row.end for row in plan.rows for position in row.scored)
        first, *others = (
            cache.run(swaps, [(row, row.blocks[group], tokens) for row, tokens in rows])
            for group, (cache, swaps) in enumerate(zip(self._caches, plan.swaps, strict=True))
        )
        assert all(other == first for other in others)
        return [context for _, context in first]


class _Cache:
    """An entry is whether it was computed as a long request's, and its context."""

    def __init__(self, spec, tier):
        self.spec, self.blocks, self._swap, self.tier = spec, {}, {}, tier

    def run(self, swaps, rows):
        for copies in (swaps.out, swaps.saves, swaps.back + swaps.loads):
            assert len({copy[1] for copy in copies}) == len(copies), "two writers for one block"
        self._swap |= {written: dict(self.blocks.get(read, {})) for read, written in swaps.out}
        self.tier |= {slot: (digest, dict(self.blocks[block])) for block, slot, digest in swaps.saves}
        self.blocks |= {written: dict(self._swap[read]) for read, written in swaps.back}
        self.blocks |= {block: dict(self.tier[slot][1]) for slot, block in swaps.loads}
        self._writers = {}
        return self.run_rows(rows)

    def write(self, row, block, offset, entry):
        assert 0 <= block < self.spec.blocks
        assert self._writers.setdefault(block, row) is row, "two writers for one block"
        self.blocks.setdefault(block, {})[offset] = entry


class _Paged(_Cache):
    def run_rows(self, rows):
        entries = []
        for row, table, tokens in rows:
            context = self._read(table, row.start - 1)[1] if row.start else ()
            for position, token in enumerate(tokens, row.start):
                entries.append((row.is_long, context := (*context, token)))
                self.write(row, table[position // BLOCK], position % BLOCK, entries[-1])
        last = -1
        for row, table, _ in rows:
            last += row.length
            seen = range(max(0, row.start + 1 - (self.spec.window or row.end)), row.end)
            assert all(self._read(table, p) == (row.is_long, entries[last][1][: p + 1]) for p in seen)
        return entries

    def _read(self, table, position):
        return self.blocks[table[position // BLOCK]][position % BLOCK]


class _States(_Cache):
    def run_rows(self, rows):
        entries = []
        for row, blocks, tokens in rows:
            is_long, context = (row.is_long, ()) if blocks.source is None else self.blocks[blocks.source][0]
            assert (is_long, len(context)) == (row.is_long, row.start)
            entries += [(is_long, (*context, *tokens[:count])) for count in range(1, len(tokens) + 1)]
            assert len(dict(blocks.snapshots)) == len(blocks.snapshots), "a token has one snapshot at most"
            written = [blocks.target, *(block for _, block in blocks.snapshots)]
            assert len(set(written)) == len(written)
            for length, block in (*blocks.snapshots, (row.end, blocks.target)):
                assert row.start < length <= row.end
                self.write(row, block, 0, entries[length - row.end - 1])
        assert all(self._writers.get(blocks.source, row) is row for row, blocks, _ in rows), (
            "read while written"
        )
        return entries
