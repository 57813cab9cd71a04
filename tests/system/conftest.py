"""The images and the node, made once, and the figures that are printed after the tests."""

import pytest
import pytest_asyncio

from gpupoold.api.names import NVIDIA_GPU
from gpupoold.sandbox.objects import NEVER_PREEMPTS
from tests.support import NAMESPACE, eventually, namespace
from tests.support.cluster import Testbed
from tests.system import images, node
from tests.system.installation import KEY, POD_SECURITY, secret


@pytest.fixture(scope="session")
def image_archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in images.podman_environment(folder).items():
            patch.setenv(name, value)
        yield images.build(folder)


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def real_node(binaries, image_archive):
    """A cluster whose one node has two GPUs. A module that installs the chart also removes it."""
    async with (
        node.real_cluster(binaries, image_archive) as plane,
        Testbed.on(plane, label_selector="no-such-label") as cluster,  # no simulated kubelet
    ):
        (gpu_node,) = await eventually(lambda: cluster.items("v1", "Node"))
        gpus = {NVIDIA_GPU: "2"}
        await cluster.patch(gpu_node, status={"capacity": gpus, "allocatable": gpus})
        home = await cluster.create(NEVER_PREEMPTS, namespace(NAMESPACE))
        await cluster.patch(home, metadata={"labels": {POD_SECURITY: "restricted"}})
        await cluster.create(secret("gpupoold-gateway-keys", {"keys": f"tests:{KEY}"}))
        yield cluster
        assert not cluster.trespasses()


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", ()):
        for name, seconds in report.user_properties:
            terminalreporter.write_line(f"{name}: {seconds:.1f} s")
