"""A cluster with one real node: the sandbox's control plane, plus controllers and a kubelet."""

import json
import os
import resource
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

from gpupoold.sandbox.control_plane import ControlPlane
from tests.system import images

NAME = "gpu-1"
POD_NETWORK = "10.244.0.0/26"
# There is no kube-proxy, so the API server itself listens at the address of its Service.
ADDRESS = "10.96.0.1"
_RUNTIME = "/run/containerd/containerd.sock"

_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
disable_apparmor = true
disable_cgroup = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{folder}/runc" }}
"""
_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "isDefaultGateway": True,
            "ipam": {"type": "host-local", "subnet": POD_NETWORK},
        }
    ],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{_RUNTIME}",
    "enableServer": False,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "resolvConf": "",
    "volumePluginDir": "/run/volume-plugins",
    # It leaves the host's kernel as it is.
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failCgroupV1": False,
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    # However full the host's disk is, nothing is evicted.
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
}


@asynccontextmanager
async def real_cluster(binaries, archive):
    """Yields the control plane. The node registers a little later."""
    assert os.uname().nodename == NAME, "start the system tests with tests/system/run"
    _run("ip", "link", "add", "node", "up", "type", "bridge")
    _run("ip", "address", "add", f"{ADDRESS}/32", "dev", "node")
    every_admission_plugin = {"disable-admission-plugins": ""}
    plane = ControlPlane(binaries, host=ADDRESS, port=443, apiserver_flags=every_admission_plugin)
    _start_containerd(plane)
    async with plane:
        _run("ctr", "--namespace=k8s.io", "images", "import", archive)
        _start(
            plane,
            binaries / "kube-controller-manager",
            f"--kubeconfig={plane.kubeconfig}",
            "--leader-elect=false",
            "--secure-port=0",
            f"--root-ca-file={plane.ca_file}",
            f"--flex-volume-plugin-dir={_KUBELET['volumePluginDir']}",
        )
        _start(
            plane,
            binaries / "kubelet",
            f"--kubeconfig={plane.kubeconfig_for('kubelet')}",
            f"--config={_write(plane, 'kubelet.json', json.dumps(_KUBELET))}",
            f"--node-ip={ADDRESS}",
        )
        yield plane


def container_status(pod, name=None):
    """That of the named container, or else of the first that is no init container."""
    statuses = pod["status"]["containerStatuses"] + pod["status"].get("initContainerStatuses", [])
    return {each["name"]: each for each in statuses}[name] if name else statuses[0]


def main_process(pod, name=None):
    """The process that a pod's running container started with."""
    container = container_status(pod, name)["containerID"].removeprefix("containerd://")
    task = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io", container)
    return psutil.Process(int((task / "init.pid").read_text()))


def image_digests():
    """Of the images that the node has, by name."""
    listed = subprocess.check_output(["ctr", "--namespace=k8s.io", "images", "list"], text=True)
    return {row[0]: row[2] for row in map(str.split, listed.splitlines())}


def logs(pod_uid="*"):
    """What the pods' containers have printed, by file."""
    files = sorted(Path("/var/log/pods").glob(f"*_{pod_uid}/*/*.log"))
    return {
        file: [line.split(" ", 3)[3] for line in file.read_text().splitlines()] for file in files
    }


def _start_containerd(plane):
    _write(plane, "cni/pods.conflist", json.dumps(_NETWORK))
    # As a rootless runtime, runc does without the cgroups that it cannot write.
    _write(plane, "runc", '#!/bin/sh\nexec /usr/sbin/runc --rootless=true "$@"\n').chmod(0o755)
    config = _CONTAINERD.format(pause=images.BASE, folder=plane.folder)
    _start(plane, Path("containerd"), f"--config={_write(plane, 'containerd.toml', config)}")


def _start(plane, program, *flags):
    plane.processes.spawn([program, *flags], plane.folder / f"{program.name}.log")


def _write(plane, name, text):
    path = plane.folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def _run(*command):
    subprocess.run(command, check=True)
