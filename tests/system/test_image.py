"""The image, started through testcontainers against a real API server."""

import json
import shutil
from pathlib import Path

import pytest
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer

from tests.support import eventually, node, pool, tenant, workload
from tests.support.chart import OPERATOR
from tests.system import images


@pytest.fixture
async def podman(plane, image_archive, monkeypatch):
    socket = Path("/run/podman.sock")
    command = ["podman", "system", "service", "--time=0", f"unix://{socket}"]
    service = plane.processes.spawn(command, plane.folder / "podman.log")
    await eventually(socket.exists)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{socket}")
    monkeypatch.setattr(testcontainers_config, "ryuk_disabled", True)  # it would need a registry
    yield
    service.terminate()


@pytest.fixture
async def credentials(cluster, tmp_path):
    """A folder with the operator's kubeconfig, which the image's user may read."""
    config = json.loads((await cluster.kubeconfig_of(OPERATOR)).read_text())
    config["clusters"][0]["cluster"]["certificate-authority"] = "/mnt/ca.crt"
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    shutil.copyfile(cluster.plane.ca_file, tmp_path / "ca.crt")
    for path in (tmp_path, *tmp_path.iterdir()):
        path.chmod(0o755)
    return tmp_path


async def test_the_image_lends_and_reclaims_with_no_root_and_no_writable_file(
    cluster, podman, credentials
):
    # The base image has no zone data, so this also shows that gpupoold brings its own.
    all_week = [{"days": ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]}]
    schedule = {"mode": "scheduled", "timezone": "Europe/Berlin", "windows": all_week}
    await cluster.create(node("gpu-a", 1), pool(schedule=schedule), workload())
    container = (
        DockerContainer(images.GPUPOOLD)
        .with_env("GPUPOOLD_KUBECONFIG", "/mnt/kubeconfig")
        .with_volume_mapping(str(credentials), "/mnt")
        .with_kwargs(network_mode="host", read_only=True, cap_drop=["ALL"])
    )
    with container:
        try:
            await cluster.lent(1)
            await cluster.running(await cluster.create(tenant("train", preempts=False)))

            assert container.exec("id -u").output == b"65532\n"
            for unwanted in ("rattler", "pip"):
                failure = container.exec(["python3", "-c", f"import {unwanted}"]).output
                assert b"ModuleNotFoundError" in failure

            container.get_wrapped_container().stop(timeout=60)
            assert container.get_wrapped_container().wait()["StatusCode"] == 0
        finally:
            print(*(stream.decode() for stream in container.get_logs()))
