"""Each test here runs against the sandbox's engine, and under `-m vllm` against the real one."""

from contextlib import AsyncExitStack

import pytest

from tests.contract.pod import SimulatedPod, kept_running
from tests.gateway.rig import Rig

REAL = pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.timeout(1800)])


@pytest.fixture(scope="session", params=["simulated", REAL])
def kind(request):
    if request.param == "simulated":
        return SimulatedPod
    from tests.real_engine.vllm_pod import VllmPod  # needs the `engine` extra

    return VllmPod


@pytest.fixture(scope="session")
def shared(kind):
    """Real vLLM takes a minute to start. The simulated engine lives in a test's own loop."""
    if kind is SimulatedPod:
        yield None
        return
    with kept_running(kind(adapter=True)) as pod:
        yield pod


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start(kind, stack):
    """Starts an engine that the test may end."""

    async def start(**spec):
        pod = kind(**spec)
        stack.push_async_callback(pod.kill)
        await pod.start()
        return pod

    return start


@pytest.fixture
async def pod(shared, start, stack):
    """An engine with an alias and an adapter, which the test must leave running."""
    pod = shared or await start(adapter=True)
    stack.callback(pod.release)
    return pod


@pytest.fixture
async def http(pod):
    async with pod.session() as session:
        yield session


@pytest.fixture
async def rig(stack):
    return await Rig.start(stack)
