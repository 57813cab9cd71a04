import pytest

from tests.support.prometheus import running_prometheus


@pytest.fixture
async def store():
    async with running_prometheus() as store:
        yield store
