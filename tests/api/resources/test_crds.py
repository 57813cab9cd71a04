"""The CRDs on a real API server, and `validate` beside it on the same files."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpupoold.api.resources.crds import (
    KINDS,
    POOL,
    PROFILE,
    WORKLOAD,
    cluster_manifests,
    definition,
)
from gpupoold.cli.main import main
from gpupoold.settings.files import read_documents
from tests.support import NAMESPACE

CRDS = Path(__file__).parents[3] / "crds" / "gpupoold.yaml"


def window(text):
    return f"schedule: {{mode: scheduled, windows: [{{{text}}}]}}"


def blackout(start, end):
    return f"schedule: {{blackouts: [{{start: {start}, end: {end}}}]}}"


def pod(text, field=None):
    return f"podTemplate: {{spec: {{{text}}}}}", field and f"podTemplate.spec.{field}"


def engine(text, field=None):
    return pod(f"containers: [{{name: engine, {text}}}]", field and f"containers[0].{field}")


TEMPLATES = [
    ("podTemplate: {metadata: {creationTimestamp: null}, spec: {}}", None),
    ("podTemplate: {metadata: {finalizers: [a/b]}}", "podTemplate.metadata.finalizers"),
    ("podTemplate: {metadata: {labels: {a: b c}}}", "podTemplate.metadata.labels"),
    engine("resources: {}, env: []"),
    engine("resources: {limits: {cpu: 0.5, memory: 1e9, rdma/hca: 1}, requests: {cpu: 100m}}"),
    engine("image: a/b", "image"),
    engine("command: [sh]", "command"),
    engine("lifecycle: {preStop: {sleep: {seconds: 9}}}", "lifecycle"),
    engine("readinessProbe: {httpGet: {port: 1}}", "readinessProbe.httpGet"),
    engine("startupProbe: {periodSeconds: 0}", "startupProbe.periodSeconds"),
    engine("env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]", "env[0].name"),
    engine("env: [{name: A, value: 1}]", "env[0].value"),
    engine("envFrom: [{prefix: A}]", "envFrom[0]"),
    engine("volumeMounts: [{name: a, mountPath: a}]", "volumeMounts[0].mountPath"),
    pod("containers: [{name: logs}]", "containers[0].name"),
    pod("initContainers: [{name: own-cache}]", "initContainers[0].name"),
    pod("initContainers: [{name: a}, {name: a}]", "initContainers"),
    pod(
        "initContainers: [{name: a, ports: [{containerPort: 1, hostPort: 1}]}]",
        "initContainers[0].ports[0].hostPort",
    ),
    pod("volumes: [{name: a, configMap: {name: a, defaultMode: 0644}}]"),
    pod("volumes: [{name: a, emptyDir: {}, configMap: {name: a}}]", "volumes[0]"),
    pod("hostNetwork: true", "hostNetwork"),
    pod("nodeName: a", "nodeName"),
    pod("priorityClassName: high", "priorityClassName"),
    pod("terminationGracePeriodSeconds: 600", "terminationGracePeriodSeconds"),
    pod("tolerations: [{operator: Exists}]", "tolerations"),
    pod("affinity: {podAntiAffinity: {}}", "affinity.podAntiAffinity"),
]
FOR_POOLS = [
    pod("serviceAccountName: a", "serviceAccountName"),
    pod("automountServiceAccountToken: true", "automountServiceAccountToken"),
    pod("securityContext: {runAsUser: 0}", "securityContext"),
    pod("volumes: [{name: a, hostPath: {path: /a}}]", "volumes[0].hostPath"),
    pod(
        "volumes: [{name: a, projected: {sources: [{serviceAccountToken: {path: a}}]}}]",
        "volumes[0].projected.sources[0].serviceAccountToken",
    ),
    pod("initContainers: [{name: a, securityContext: {}}]", "initContainers[0].securityContext"),
    engine("securityContext: {privileged: true}", "securityContext"),
]
# The spec as it is typed, and the field at fault if there is one.
POOLS = [
    ("", None),
    ("capacity: null, nodeSelector: {a: null}, cache: {enabled: ~}", None),
    ("nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3, spot: ''}", None),
    ("nodeSelector: {gpu: true}", "nodeSelector.gpu"),
    ("nodeSelector: {country: no}", "nodeSelector.country"),
    ("nodeSelector: {axis: y}", "nodeSelector.axis"),
    ("nodeSelector: {axis: !!str y, on: tRUE, 7: 1.2.3, day: 2027-03-01}", None),
    ("nodeSelector: {rack: 1e3}", "nodeSelector.rack"),
    ("nodeSelector: {rack: 08}", "nodeSelector.rack"),
    ("nodeSelector: {rack: 1e999, row: 0x}", None),
    ("nodeSelector: {product: NVIDIA H100}", "nodeSelector.product"),
    ("nodeSelector: {'two words': x}", "nodeSelector"),
    ("nodeSelector: {matchLabels: {a: b}}", "nodeSelector.matchLabels"),
    ("nodeExpressions: [{key: a/b, operator: NotIn, values: [x, '']}], precedence: -5", None),
    ("nodeExpressions: [{key: a, operator: Exists}, {key: b, operator: DoesNotExist}]", None),
    ("nodeExpressions: [{key: a, operator: In}]", "nodeExpressions[0].values"),
    ("nodeExpressions: [{key: a, operator: NotIn, values: []}]", "nodeExpressions[0].values"),
    ("nodeExpressions: [{key: a, operator: Exists, values: [x]}]", "nodeExpressions[0].values"),
    ("nodeExpressions: [{key: a, operator: In, values: [no]}]", "nodeExpressions[0].values[0]"),
    ("nodeExpressions: [{key: a, operator: In, values: [x y]}]", "nodeExpressions[0].values[0]"),
    ("nodeExpressions: [{key: a, operator: in, values: [x]}]", "nodeExpressions[0].operator"),
    ("nodeExpressions: [{key: a, values: [x]}]", "nodeExpressions[0].operator"),
    ("nodeExpressions: [{key: a b, operator: Exists}]", "nodeExpressions[0].key"),
    ("precedence: 1.5", "precedence"),
    ("precedence: high", "precedence"),
    ("precedence: 2147483648", "precedence"),
    ("resourceName: nvidia.com/mig-3g.40gb", None),
    ("resourceName: cpu", "resourceName"),
    ('resourceName: "nvidia.com/gpu\\n"', "resourceName"),
    ("tolerations: [{operator: Exists}, {key: a, value: b, effect: NoExecute}]", None),
    ("tolerations: [{key: a, operator: Exists, value: b}]", "tolerations[0].value"),
    ("tolerations: [{value: b}]", "tolerations[0].key"),
    ("tolerations: [{key: a, effect: noschedule}]", "tolerations[0].effect"),
    ("tolerations: [null]", "tolerations[0]"),
    ("tolerations: {key: a}", "tolerations"),
    ("capacity: {maxGPUs: 0, maxUtilizationPct: 100, reserveGPUs: 2.0}", None),
    ("capacity: {maxGPUs: 1_000, maxUtilizationPct: 0144, reserveGPUs: 0x10}", None),
    ("capacity: {maxGPUs: 1e3, maxUtilizationPct: 0o144, reserveGPUs: +0b11}", None),
    ("capacity: {maxUtilizationPct: 0145}", "capacity.maxUtilizationPct"),
    ("capacity: {maxUtilizationPct: 90%}", "capacity.maxUtilizationPct"),
    ("capacity: {maxUtilizationPct: 0.9}", "capacity.maxUtilizationPct"),
    ("capacity: {maxGPUs: -1}", "capacity.maxGPUs"),
    ("capacity: {maxGPUs: '8'}", "capacity.maxGPUs"),
    ("capacity: {maxGPUs: true}", "capacity.maxGPUs"),
    ("capacity: {maxGPUs: 1:30}", "capacity.maxGPUs"),
    ("capacity: {maxGPUs: 99999999999999999999999}", "capacity.maxGPUs"),
    ("capacity: {maxGpus: 8}", "capacity.maxGpus"),
    ("capacity: {maxGPUs: -1, maxGPUs: 8}", None),
    ("capacity: {<<: {maxGPUs: -1}, maxGPUs: &n 8, reserveGPUs: *n}", None),
    ("capacity: {maxGPUs: 8, <<: {maxGPUs: -1}}", "capacity.maxGPUs"),
    (window("days: [mon], start: 18:00, end: 08:00"), None),
    (window("start: 00:00, end: 24:00"), None),
    (window("days: [sat, sun]"), None),
    (window("days: [Monday]"), "schedule.windows[0].days[0]"),
    (window("days: []"), "schedule.windows[0].days"),
    (window("days: mon"), "schedule.windows[0].days"),
    (window("start: 8:00, end: 09:00"), "schedule.windows[0].start"),
    (window("start: 1800, end: 09:00"), "schedule.windows[0].start"),
    (window("start: 24:00, end: 09:00"), "schedule.windows[0].start"),
    (window("start: 18:00, end: 24:01"), "schedule.windows[0].end"),
    (window("start: 18:00"), "schedule.windows[0].end"),
    (window("end: 18:00"), "schedule.windows[0].start"),
    (window("start: 18:00, end: 18:00"), "schedule.windows[0].end"),
    ("schedule: {mode: scheduled}", "schedule.windows"),
    ("schedule: {mode: Scheduled}", "schedule.mode"),
    ("schedule: {windows: [{days: [sat]}]}", "schedule.mode"),
    ("schedule: {mode: always, windows: [{days: [sat]}], timezone: Asia/Kolkata}", None),
    (blackout("2028-02-29T00:00", "2028-03-04T12:00"), None),
    (blackout("2027-02-29T00:00", "2027-03-04T12:00"), "schedule.blackouts[0]"),
    (blackout("2027-03-04T12:00", "2027-03-04T12:00"), "schedule.blackouts[0].end"),
    (blackout("2027-03-01T00:00:00Z", "2027-03-04T12:00"), "schedule.blackouts[0].start"),
    (blackout("2027-03-01", "2027-03-04T12:00"), "schedule.blackouts[0].start"),
    (blackout("2027-03-01T00:00", "null"), "schedule.blackouts[0].end"),
    ("preemption: {gracePeriod: 1m30s, cooldown: '0', priority: tenant, forceDelete: off}", None),
    ("preemption: {gracePeriod: 1000ms, cooldown: .5h}", None),
    ("preemption: {gracePeriod: 999ms}", "preemption.gracePeriod"),
    ("preemption: {gracePeriod: 1h1s}", "preemption.gracePeriod"),
    ("preemption: {gracePeriod: 30}", "preemption.gracePeriod"),
    ("preemption: {gracePeriod: 30 s}", "preemption.gracePeriod"),
    ("preemption: {cooldown: -1s}", "preemption.cooldown"),
    ("preemption: {cooldown: 1d}", "preemption.cooldown"),
    ("preemption: {cooldown: 99999999999999h}", "preemption.cooldown"),
    ("preemption: {priority: inference}", "preemption.priority"),
    ("cache: {enabled: Y, capacity: 1.5Ti, hostPath: /mnt/.cache/models/}", None),
    ("cache: {capacity: 500GB}", "cache.capacity"),
    ("cache: {capacity: 500}", "cache.capacity"),
    ("cache: {capacity: '500'}", "cache.capacity"),
    ("cache: {hostPath: /}", "cache.hostPath"),
    ("cache: {hostPath: /mnt/../etc}", "cache.hostPath"),
    ("cache: {hostPath: /mnt, claimName: models}", "cache.hostPath"),
    ("hfTokenSecretRef: {name: hf}", None),
    ("hfTokenSecretRef: {key: token}", "hfTokenSecretRef.name"),
    ("workloads: {inference: yes}", None),
    ("workloads: {inference: 'true'}", "workloads.inference"),
    ("workloads: {inference: 1}", "workloads.inference"),
    *TEMPLATES,
    *((spec, None) for spec, _ in FOR_POOLS),
]
WORKLOADS = [
    ("replicas: 0, pool: a.b, qos: critical, gpus: 8, startupTimeout: 1h", None),
    ("image: registry.example:5000/vllm@sha256:00, args: [--seed, '1'], env: [{name: A}]", None),
    ("model: --help", "model"),
    ("model: null", "model"),
    ("model: null, profile: shared", None),
    ("replicas: -1", "replicas"),
    ("gpus: 0", "gpus"),
    ("gpus: 0.5", "gpus"),
    ("qos: urgent", "qos"),
    ("pool: Night", "pool"),
    ("args: --seed=1", "args"),
    ("args: [--seed, 1]", "args[1]"),
    ("env: {A: b}", "env"),
    ("env: [{name: A, value: 1}]", "env[0].value"),
    ("env: [{name: A}, {name: A}]", "env"),
    ("env: [{name: A, valueFrom: {secretKeyRef: {name: s}}}]", "env[0].valueFrom"),
    ("cpu: 4, memory: 16G", None),
    ("cpu: 500m", None),
    ("cpu: '1.5'", None),
    ("cpu: 1.5", "cpu"),
    ("cpu: -1", "cpu"),
    ("cpu: 4 cores", "cpu"),
    ("memory: 16m", "memory"),
    ("startupTimeout: 0s", "startupTimeout"),
    ("allocations: [{gpus: 2, minVRAM: 1024Mi, maxVRAM: 1Gi, minComputeCapability: '10.0'}]", None),
    ("allocations: [{gpus: 2, minVRAM: 1025Mi, maxVRAM: 1Gi}]", "allocations[0].minVRAM"),
    ("allocations: [{gpus: 1, minComputeCapability: 8.9}]", "allocations[0].minComputeCapability"),
    ("allocations: [{minVRAM: 1Gi}]", "allocations[0].gpus"),
    ("allocations: []", "allocations"),
    ("allocations: [{gpus: 1}], gpus: 1", "gpus"),
    ("resources: {tflops: {request: 9, limit: '10.5'}, vram: {limit: 4Gi}}", None),
    ("resources: {tflops: {request: '10', limit: 9}}", "resources.tflops.request"),
    ("resources: {vram: {request: 10Gi, limit: 9Gi}}", "resources.vram.request"),
    ("resources: {computePercent: {request: 50}}, gpuModel: H100, vendor: NVIDIA", None),
    ("resources: {computePercent: {limit: 101}}", "resources.computePercent.limit"),
    ("resources: {computePercent: {limit: 5}, tflops: {limit: 5}}", "resources.computePercent"),
    ("resources: {limits: {nvidia.com/gpu: 1}}", "resources.limits"),
    ("replicas: 2, autoscaling: {mode: recommend, minReplicas: 2, targetRequests: 8}", None),
    ("replicas: 0, autoscaling: {minReplicas: 2}, rollout: {enabledReplicas: 0}", None),
    ("replicas: 1, autoscaling: {minReplicas: 2}", "replicas"),
    ("autoscaling: {mode: off}", "autoscaling.mode"),
    *TEMPLATES,
    *FOR_POOLS,
]
PROFILES = [
    ("qos: high, replicas: 3, allocations: [{gpus: 1, minVRAM: 43400Mi}]", None),
    ("pool: night", "pool"),
    ("profile: another", "profile"),
    *FOR_POOLS,
]
# What follows apiVersion and kind in a pool.
ENVELOPES = [
    ("metadata: {name: NAME, labels: {a: b}, creationTimestamp: null}\nspec: {}\nstatus: {}", None),
    ("metadata: {name: NAME}", "spec"),
    ("metadata: {name: NAME}\nspec: {}\nworkloads: {inference: true}", "workloads"),
    ("metadata: {name: NAME, label: {a: b}}\nspec: {}", "metadata.label"),
    ("metadata: {name: NAME, labels: {a: b c}}\nspec: {}", "metadata.labels"),
    ("metadata: {name: NAME_}\nspec: {}", "metadata.name"),
    (f"metadata: {{name: NAME{'x' * 55}}}\nspec: {{}}", None),
    (f"metadata: {{name: NAME{'x' * 56}}}\nspec: {{}}", "metadata.name"),
    ("metadata: {name: NAME, annotations: {Example.com/a: b c}}\nspec: {}", None),
    ("metadata: {name: NAME, annotations: {a/paused: true}}\nspec: {}", "metadata.annotations"),
]


def cases():
    for kind, table in ((POOL, POOLS), (WORKLOAD, WORKLOADS), (PROFILE, PROFILES)):
        for spec, field in table:
            model = "model: org/m, " if kind is WORKLOAD and "model:" not in spec else ""
            yield (
                kind,
                f"metadata: {{name: NAME}}\nspec: {{{model}{spec}}}",
                field and f"spec.{field}",
            )
    for body, field in ENVELOPES:
        yield POOL, body, field


def manifest(kind, body, name):
    return f"apiVersion: {kind.api_version}\nkind: {kind.name}\n{body.replace('NAME', name)}\n"


async def test_validate_and_the_api_server_refuse_the_same_files_for_the_same_field(
    cluster, tmp_path
):
    table = {f"case-{number:03}": case for number, case in enumerate(cases())}
    for name, (kind, body, _) in table.items():
        (tmp_path / f"{name}.yaml").write_text(manifest(kind, body, name))

    server = await cluster.kubectl("create", "--dry-run=server", "-n", NAMESPACE, "-f", tmp_path)
    offline = await cluster.cli("validate", "-o", "json", tmp_path)

    refusals = re.split(r"\n(?=Error from server|unable to|error)", server.stderr)
    disagreements = []
    for name, (_, body, field) in table.items():
        ours = [
            error["field"]
            for each in json.loads(offline.stdout)["objects"]
            for error in each["errors"]
            if name in each["file"]
        ]
        theirs = " ".join(refusal for refusal in refusals if name in refusal)
        if field is None:
            agreed = name in server.stdout and not ours
        else:
            agreed = field in theirs and len(ours) == 1 and ours[0].startswith(field)
        if not agreed:
            disagreements.append((body, ours, theirs))
    assert disagreements == []
    assert offline.returncode == 1


async def test_a_workload_gets_no_defaults_and_scales_through_its_subresource(cluster):
    body = "metadata: {name: NAME}\nspec: {model: org/m}"
    kubectl = ("-n", NAMESPACE, "inferenceworkload/chat")
    await cluster.kubectl("apply", "-n", NAMESPACE, "-f-", stdin=manifest(WORKLOAD, body, "chat"))

    async def get(*flags):
        return json.loads((await cluster.kubectl("get", *kubectl, "-ojson", *flags)).stdout)

    assert (await get())["spec"] == {"model": "org/m"}
    await cluster.kubectl("scale", *kubectl, "--replicas=3")
    status = {"replicas": 2, "selector": "gpupoold.dev/workload=chat"}
    patch = json.dumps({"status": status})
    await cluster.kubectl("patch", *kubectl, "--subresource=status", "--type=merge", "-p", patch)

    scale = await get("--subresource=scale")
    assert (scale["spec"], scale["status"]) == ({"replicas": 3}, status)


async def test_kubectl_lists_a_pool_in_the_promised_columns(cluster):
    pool = manifest(POOL, "metadata: {name: NAME}\nspec: {}", "night")
    status = json.dumps({"status": {"phase": "Active", "gpus": 8, "idle": 6, "workloads": 3}})
    kubectl = ("-n", NAMESPACE, "gpupool/night")
    await cluster.kubectl("apply", "-n", NAMESPACE, "-f-", stdin=pool)
    await cluster.kubectl("patch", *kubectl, "--subresource=status", "--type=merge", "-p", status)

    header, row = (await cluster.kubectl("get", *kubectl)).stdout.splitlines()

    assert header.split() == ["NAME", "PHASE", "GPUS", "IDLE", "WORKLOADS", "AGE", "OVERLAP"]
    assert row.split()[:5] == ["night", "Active", "8", "6", "3"]


def test_the_checked_in_crds_are_what_the_command_prints():
    printed = CliRunner().invoke(main, ["manifests"]).stdout
    assert CRDS.read_text() == printed, "run: gpupoold manifests > crds/gpupoold.yaml"
    assert read_documents(CRDS) == cluster_manifests()
    as_json = CliRunner().invoke(main, ["manifests", "-o", "json"]).stdout
    assert json.loads(as_json)["items"] == cluster_manifests()


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_a_crd_fits_in_the_annotation_that_kubectl_apply_keeps_it_in(kind):
    assert len(json.dumps(definition(kind))) < (256 << 10) / 2


def test_the_priority_classes_are_below_any_tenant_and_never_preempt():
    assert [
        (each["metadata"]["name"], each["value"], each["preemptionPolicy"])
        for each in cluster_manifests()
        if each["kind"] == "PriorityClass"
    ] == [
        ("gpupoold-low", -1000000400, "Never"),
        ("gpupoold-medium", -1000000300, "Never"),
        ("gpupoold-high", -1000000200, "Never"),
        ("gpupoold-critical", -1000000100, "Never"),
        ("gpupoold-low-beside-tenant", -1000000450, "Never"),
        ("gpupoold-medium-beside-tenant", -1000000350, "Never"),
        ("gpupoold-high-beside-tenant", -1000000250, "Never"),
        ("gpupoold-critical-beside-tenant", -1000000150, "Never"),
        ("gpupoold-lowest", -2147483648, "Never"),
    ]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_kubectl_explain_has_a_description_for_every_field(kind):
    def undescribed(schema, path):
        for name, member in schema.get("items", schema).get("properties", {}).items():
            if "description" not in member:
                yield f"{path}.{name}"
            yield from undescribed(member, f"{path}.{name}")

    schema = definition(kind)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert set(undescribed(schema, "")) == {".apiVersion", ".kind", ".metadata", ".metadata.name"}
