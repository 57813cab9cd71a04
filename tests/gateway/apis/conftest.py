import pytest

from tests.gateway.apis.clients import anthropic_client, openai_client


@pytest.fixture
async def messages(rig):
    async with anthropic_client(rig) as client:
        yield client.messages


@pytest.fixture
async def responses(rig):
    async with openai_client(rig) as client:
        yield client.responses
