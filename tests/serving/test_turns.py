import asyncio

import pytest

from xpu_llm.serving.http.turns import Turns


@pytest.mark.parametrize(("place", "amount"), [(0, 10), (100, 10), (50, 5)])
def test_the_oldest_the_newest_and_the_smallest_pass_a_crowd(place, amount):
    async def served():
        turns, order = Turns(10), []

        async def client(index):
            own = amount if index == place else 8
            await turns.acquire(own)
            order.append(index)
            turns.release(own)

        await turns.acquire(10)
        clients = asyncio.gather(*map(client, range(101)))
        await asyncio.sleep(0)
        turns.release(10)
        await clients
        return order

    assert asyncio.run(served()).index(place) < 3
