"""Restarts of the control plane, and what the fixtures check and undo around every test."""

import pytest

from benchmarks.replay.arm import most_allocated
from gpupoold.kube.client import ApiError, Client
from gpupoold.sandbox.cluster import path_to
from gpupoold.sandbox.control_plane import ControlPlane
from gpupoold.settings.errors import UserError
from tests.support import NAMESPACE, eventually, lifecycle, node, pool, priority_class, tenant
from tests.support.chart import OPERATOR, OPERATOR_USER


async def test_every_part_restarts_in_place_and_the_scheduler_takes_a_new_configuration(cluster):
    first = await cluster.create(node("a"), node("b"), node("c"), tenant("first", nodeName="b"))
    await cluster.running(first)
    plane = cluster.plane
    await plane.apiserver.kill()
    await plane.etcd.restart()
    await plane.apiserver.start()
    await plane.restart_scheduler(most_allocated("nvidia.com/gpu"))

    assert (await cluster.get(first))["metadata"]["uid"] == first["metadata"]["uid"]
    for name in "xyz":
        assert await cluster.running(await cluster.create(tenant(name))) == "b"


async def test_a_test_leaves_nothing_behind_and_fails_if_the_operator_touched_a_tenant(plane):
    job, low = tenant("job", namespace=NAMESPACE), priority_class("gpupoold-low", 0)
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "s", "finalizers": ["a/b"]},
    }
    made = [node("a"), pool(), secret, tenant("stuck", behaviour="never-exits"), job]
    with pytest.raises(AssertionError, match="wrote to a tenant or a node"):
        async with lifecycle.testbed(plane) as cluster:
            await cluster.create(*made)
            await cluster.delete(low)
            async with Client.connect(await cluster.kubeconfig_of(OPERATOR)) as operator:
                await operator.delete(path_to(job))
                with pytest.raises(ApiError, match="forbidden"):
                    await operator.patch(path_to(node("a")), {})
            await eventually(lambda: len(cluster.trespasses()) >= 2)  # logged after the response
            trespasses = [(w.user, w.verb, w.name, w.code) for w in cluster.trespasses()]
    assert trespasses == [(OPERATOR_USER, "delete", "job", 200), (OPERATOR_USER, "patch", "a", 403)]

    async with lifecycle.testbed(plane) as cluster:
        assert [await cluster.get(each) for each in made] == [None] * len(made)
        assert (await cluster.get(low))["value"] < 0
        assert cluster.operator_writes() == []


async def test_a_program_that_does_not_start_is_quoted_and_nothing_is_left(binaries):
    plane = ControlPlane(binaries, apiserver_flags={"no-such-flag": 1})
    with pytest.raises(UserError, match=r"kube-apiserver did not start: .*no-such-flag"):
        async with plane:
            pass
    assert not plane.etcd.running
    assert not plane.folder.exists()
