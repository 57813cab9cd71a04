"""Fixtures for tests against a real control plane; docs/contributing.md describes them.

Their imports are late, so that a run of pure tests does not pay for the Kubernetes client.
"""

import asyncio
import signal

import hypothesis
import pytest
from hypothesis.internal.conjecture import providers

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws the constants of every module imported so far, which makes its examples
# depend on the tests that ran before. It has no setting for that.
pytest.MonkeyPatch().setattr(providers, "_get_local_constants", providers.Constants)
# A script's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def run_alone(coroutine):
    """In a loop of its own, leaving pytest-asyncio's current one alone."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(coroutine)


@pytest.fixture(scope="session")
def binaries():
    """The folder of etcd, the Kubernetes programs, kubectl and helm."""
    from gpupoold.sandbox.binaries import find_binaries

    return run_alone(find_binaries())


@pytest.fixture(scope="session")
def plane(binaries):
    from tests.support.lifecycle import new_plane

    plane = run_alone(new_plane(binaries))
    yield plane
    plane.close()


@pytest.fixture
async def cluster(plane):
    """An empty cluster with gpupoold's CRDs, PriorityClasses and RBAC, and fast kubelets."""
    from tests.support.lifecycle import testbed

    async with testbed(plane) as cluster:
        yield cluster


@pytest.fixture
async def second_cluster(binaries):
    """Another, on a control plane of its own, which takes some seconds to start."""
    from tests.support.lifecycle import new_plane, testbed

    plane = await new_plane(binaries)
    try:
        async with testbed(plane) as cluster:
            yield cluster
    finally:
        plane.close()


@pytest.fixture
async def operator(cluster):
    """`gpupoold run`, ready. For flags or an overlay, call `cluster.operator(...)` instead."""
    return await cluster.operator()
