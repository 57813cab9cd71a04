"""What only the operator and `validate` can refuse. `test_crds.py` has what the server can too."""

import pytest

from gpupoold.api.resources.pod_template import PodTemplate, PoolTemplate
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.schema.convert import Invalid, structure
from tests.support.templates import REQUIRED, init, limits, mounts, template

GPUS = (
    *("nvidia.com/gpu", "nvidia.com/mig-1g.5gb", "nvidia.com/A100", "amd.com/gpu"),
    *("gpu.intel.com/i915", "habana.ai/gaudi", "google.com/tpu", "aws.amazon.com/neuron"),
    *("volcano.sh/vgpu-number", "huawei.com/Ascend910"),
)
KEYS = (
    *("gpupoold.dev/workload", "x.gpupoold.dev/a", "app.kubernetes.io/managed-by"),
    *("cluster-autoscaler.kubernetes.io/safe-to-evict", "karpenter.sh/do-not-disrupt"),
    *("kueue.x-k8s.io/queue-name", "scheduling.k8s.io/group-name", "tensor-fusion.ai/enabled"),
    *("cdi.k8s.io/gpu", "gpu-fraction", "kubernetes.io/config.mirror"),
    *("cdi-devices.nri.io", "devices.nri.io/pod", "mounts.noderesource.dev/container.engine"),
)
LIMITS, REQUESTS = (f"spec.containers[0].resources.{each}" for each in ("limits", "requests"))


def requests(**amounts):
    return template({"resources": {"requests": amounts}})


@pytest.mark.parametrize("kind", [PodTemplate, PoolTemplate])
@pytest.mark.parametrize(
    ("written", "field"),
    [
        (template(shareProcessNamespace=True), "spec.shareProcessNamespace"),
        (template({"volumeMount": []}), "spec.containers[0].volumeMount"),
        (template(volumes=[{"name": "a", "iscsi": {}}]), "spec.volumes[0].iscsi"),
        (template(mounts(a="/a/../cache")), "spec.containers[0].volumeMounts[0].mountPath"),
        (template(limits(cpu="two")), f"{LIMITS}.cpu"),
        (template(limits(cpu=-1)), f"{LIMITS}.cpu"),
        (template(limits(memory=0)), f"{LIMITS}.memory"),
        (template(limits(memroy="1Gi")), f"{LIMITS}.memroy"),
        (template(limits(**{"rdma/hca": 0.5})), f"{LIMITS}.rdma/hca"),
        (requests(**{"rdma/hca": 1}), f"{REQUESTS}.rdma/hca"),
        (requests(**{"ephemeral-storage": "1Gi"}), f"{REQUESTS}.ephemeral-storage"),
        (
            template({"resources": {"requests": {"cpu": 2}, "limits": {"cpu": 1}}}),
            f"{REQUESTS}.cpu",
        ),
        *((template(limits(**{name: 1})), f"{LIMITS}.{name}") for name in GPUS),
        (
            template(initContainers=[init("a", **limits(**{GPUS[0]: 1}))]),
            f"spec.initContainers[0].resources.limits.{GPUS[0]}",
        ),
        *((template(labels={key: "a"}), f"metadata.labels.{key}") for key in KEYS),
        *((template(annotations={key: "a"}), f"metadata.annotations.{key}") for key in KEYS),
        (
            template(labels={"app.kubernetes.io/component": "gateway"}),
            "metadata.labels.app.kubernetes.io/component",
        ),
        (
            template(affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{}]}}}),
            f"spec.affinity.nodeAffinity.{REQUIRED}.nodeSelectorTerms[0]",
        ),
        (template(annotations={"note": "x" * 40_000}), ""),
    ],
)
def test_what_is_outside_the_subset_is_refused_by_its_field(written, field, kind):
    with pytest.raises(Invalid) as raised:
        structure(written, kind)
    assert [each.field for each in raised.value.problems] == [field]


@pytest.mark.parametrize(
    "device",
    [
        "rdma/hca",
        "nvidia.com/hostdev",
        "nvidia.com/mlnxnics",
        "vpc.amazonaws.com/efa",
        "hugepages-2Mi",
    ],
)
def test_a_device_that_is_no_gpu_is_accepted(device):
    (engine,) = structure(template(limits(**{device: 2 << 20})), PodTemplate).spec.containers
    assert engine.resources.limits == {device: 2 << 20}


def test_an_annotation_that_stands_for_a_security_context_is_for_pools_only():
    key = "container.apparmor.security.beta.kubernetes.io/engine"
    written = template(annotations={key: "unconfined"})
    assert structure(written, PoolTemplate).metadata.annotations == {key: "unconfined"}
    with pytest.raises(Invalid, match="only in a GPUPool's template"):
        structure(written, PodTemplate)


def test_a_template_is_read_strictly_even_where_other_unknown_fields_are_ignored():
    with pytest.raises(Invalid, match=r"^podTemplate\.spec\.dnsPolicy: unknown field$"):
        structure({"podTemplate": template(dnsPolicy="None")}, WorkloadSpec, ignore_unknown=True)
