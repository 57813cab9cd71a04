"""A template that gpupoold accepts makes a pod that the API server accepts."""

import itertools

import pytest

from gpupoold.api.schema.convert import Invalid
from gpupoold.api.start import Fetch
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.kube.client import path_of
from gpupoold.objects.pods import read_admitted
from gpupoold.policy.specs.templates import template_conflicts
from tests.support import NAMESPACE
from tests.support.engines import custom
from tests.support.prefetch import prefetch_start
from tests.support.templates import KEYS, OF_POOL, OF_WORKLOAD, limits, sidecar, template
from tests.support.workloads import pool_record, resolved


def variable(**source):
    return template({"env": [{"name": "A", "valueFrom": source}]})


def volume(**source):
    return template(volumes=[{"name": "a", **source}])


def pod_file(**source):
    return volume(downwardAPI={"items": [{"path": "a", **source}]})


def beside(**fields):
    return template(initContainers=[sidecar("a", **fields)])


def ports(*names):
    return beside(ports=[{"containerPort": n, "name": name} for n, name in enumerate(names, 1)])


SHARED = {"name": "a", "mountPath": "/a", "mountPropagation": "Bidirectional"}
NO_ESCALATION = {"allowPrivilegeEscalation": False}
REFUSED = [
    (variable(fieldRef={"fieldPath": "spec.nodename"}), "fieldPath"),
    (variable(fieldRef={"fieldPath": "metadata.labels"}), "fieldPath"),
    (variable(fieldRef={"fieldPath": "metadata.name", "apiVersion": "v2"}), "apiVersion"),
    (variable(resourceFieldRef={"resource": "limits.nvidia.com/gpu"}), "resource"),
    (variable(resourceFieldRef={"resource": "limits.cpu", "divisor": "1Mi"}), "divisor"),
    (variable(secretKeyRef={"name": "a", "key": "a/b"}), "key"),
    (pod_file(fieldRef={"fieldPath": "spec.nodeName"}), "fieldPath"),
    (pod_file(resourceFieldRef={"resource": "limits.cpu"}), "containerName"),
    (volume(configMap={"name": "a", "items": [{"key": "a", "path": "..data"}]}), "path"),
    (volume(projected={"sources": [{"secret": {"name": "a"}, "configMap": {"name": "a"}}]}), "[0]"),
    (volume(projected={"sources": [{"secret": {"name": "a", "items": KEYS}}] * 2}), "sources"),
    (volume(csi={"driver": "a b"}), "driver"),
    (template({"volumeMounts": [SHARED]}, volumes=[{"name": "a", "emptyDir": {}}]), "volumeMounts"),
    (template({"startupProbe": {"successThreshold": 2}}), "successThreshold"),
    (beside(livenessProbe={"tcpSocket": {"port": 1}, "successThreshold": 2}), "successThreshold"),
    (ports("80"), "name"),
    (ports("a--b"), "name"),
    (ports("a", "a"), "ports"),
    (template(limits(**{"hugepages-2Mi": "3Mi"})), "hugepages-2Mi"),
    (template(securityContext={"seccompProfile": {"type": "Localhost"}}), "localhostProfile"),
    (beside(securityContext={"privileged": True, **NO_ESCALATION}), "allowPrivilegeEscalation"),
]
ACCEPTED = [
    variable(fieldRef={"fieldPath": "metadata.labels['app.kubernetes.io/name']"}),
    variable(fieldRef={"fieldPath": "spec.nodeName"}),
    variable(resourceFieldRef={"resource": "limits.memory", "divisor": "1Mi"}),
    variable(resourceFieldRef={"resource": "requests.cpu", "divisor": "0"}),  # as kubectl prints it
    variable(secretKeyRef={"name": "a", "key": ".dockerconfigjson"}),
    pod_file(fieldRef={"fieldPath": "metadata.labels"}),
    pod_file(resourceFieldRef={"resource": "limits.cpu", "containerName": "engine"}),
    template({"startupProbe": {"successThreshold": 1}, "readinessProbe": {"successThreshold": 2}}),
    ports("9090-tcp", "h2c", "grpc-web"),
    template(limits(**{"hugepages-2Mi": "1Gi"})),
    beside(securityContext={"capabilities": {"add": ["SYS_ADMIN"]}, **NO_ESCALATION}),
]


@pytest.mark.parametrize(("written", "field"), REFUSED)
def test_what_the_api_server_would_refuse_in_a_pod_is_refused_first(written, field):
    try:
        problems = template_conflicts(resolved().spec, pool_record(podTemplate=written).spec)
    except Invalid as error:
        problems = error.problems
    (problem,) = problems
    assert problem.field.endswith(field)


async def test_the_pod_is_admitted_and_asks_for_what_was_planned(cluster):
    starts = [prefetch_start(resolved(), pool_record(podTemplate=each), None) for each in ACCEPTED]
    engines = {}, {"engine": "sglang"}, custom()
    caches = {}, {"enabled": True}, {"enabled": True, "claimName": "models"}
    for engine, cache, fetch in itertools.product(engines, caches, (None, *Fetch)):
        workload = resolved(podTemplate=OF_WORKLOAD, gpus=2, **engine)
        starts.append(
            prefetch_start(workload, pool_record(podTemplate=OF_POOL, cache=cache), fetch)
        )
    for start in starts:
        pod, path = borrower_manifest(start, 0), path_of("v1", "pods", NAMESPACE)
        admitted = await cluster.client.call("POST", path, pod, query={"dryRun": "All"})
        if start.fetch is not Fetch.IMAGE:  # which has none of the init containers that it counts
            assert read_admitted(admitted, NAMESPACE).shape.requests == start.size.shape.requests
