"""The choice of engine, through `gpupoold run`."""

from tests.controller.test_models import reports, says
from tests.support import namespace, node, pool, tenant, workload
from tests.support.engines import custom


async def test_each_engine_is_admitted_and_gives_its_gpu_back(cluster, operator):
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    await cluster.patch(namespace("lilac-system"), metadata={"labels": restricted})
    own = workload("own", **custom(port=9000, healthPath="/up"))
    await cluster.create(node("a", 2), pool(preemption={"gracePeriod": "1s"}))
    await cluster.create(own, workload("other", engine="sglang"))
    pods = await cluster.lent(2)
    assert {pod["spec"]["containers"][0]["command"][0] for pod in pods} == {"serve", "sglang"}
    await cluster.running(await cluster.create(tenant("job", 2, preempts=False)))

    await cluster.patch(own, spec={"autoscaling": {"targetRequests": 4}})
    await says(cluster, own, "spec.autoscaling: needs customEngine.loadMetrics")


async def test_status_says_that_the_driver_is_too_old_until_it_is_upgraded(cluster, operator):
    driver, chat = "cloud.google.com/cuda.driver-version.major", workload()
    await cluster.create(node("a", 1, annotations={driver: "535"}), pool(), chat)
    await says(cluster, chat, "needs NVIDIA driver 580 or later, not 535")
    await cluster.patch(node("a"), metadata={"annotations": {driver: "580"}})
    await reports(cluster, chat, readyReplicas=1, unplaced=None)
