import asyncio
from collections import Counter

from gpupoold.gateway.pacer import TOKEN, TURN, Pacer


async def turns_of(costs):
    """The turn of the loop in which each cost is admitted, when all ask at once."""
    pacer, turn = Pacer(), 0

    async def work(cost):
        await pacer.admit(cost)
        return turn

    everything = asyncio.gather(*map(work, costs))
    while not everything.done():
        await asyncio.sleep(0)
        turn += 1
    return everything.result()


async def test_work_that_fits_does_not_wait():
    assert await turns_of([TURN // 10] * 10) == [0] * 10


async def test_a_burst_is_spread_over_turns_in_order():
    turns = await turns_of([TURN // 4] * 100)
    assert turns == sorted(turns)
    assert set(Counter(turns).values()) == {4}


async def test_a_token_never_waits_and_a_small_body_goes_ahead_of_large_ones():
    *large, small, token = await turns_of([TURN] * 50 + [TOKEN + 1, TOKEN])
    assert token == 0 < small <= large[1]


async def test_endless_small_work_does_not_keep_a_large_body_waiting():
    pacer = Pacer()

    async def flood():
        while True:
            await pacer.admit(TURN // 10)

    floods = [asyncio.create_task(flood()) for _ in range(50)]
    await asyncio.sleep(0)
    await pacer.admit(TURN)
    assert all(each.cancel() for each in floods)


async def test_a_waiter_that_is_cancelled_holds_up_nobody():
    pacer = Pacer()
    await pacer.admit(TURN)
    first, second = (asyncio.create_task(pacer.admit(TURN)) for _ in range(2))
    await asyncio.sleep(0)
    first.cancel()
    await second
    assert first.cancelled()
