from contextlib import AsyncExitStack

import pytest

from tests.batch.rig import BatchRig


@pytest.fixture
async def unstarted(tmp_path):
    stack = AsyncExitStack()
    yield BatchRig(stack, tmp_path)
    await stack.aclose()


@pytest.fixture
def start(unstarted):
    """Starts a gateway with the given keys and settings, and a batch service behind it."""

    async def start(keys=None, cap=1 << 30, max_requests=2048, **settings):
        await unstarted.start_gateway(keys, **settings)
        return await unstarted.start_service(cap, max_requests)

    return start


@pytest.fixture
async def rig(start):
    return await start()
