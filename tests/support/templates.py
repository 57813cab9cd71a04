"""Values of `spec.podTemplate`."""

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def template(engine=None, labels=None, annotations=None, **spec):
    """`engine` has the fields of the engine's container, and other keywords those of the pod."""
    containers = {"containers": [{"name": "engine", **engine}]} if engine else {}
    metadata = {"labels": labels or {}, "annotations": annotations or {}}
    return {"metadata": metadata, "spec": spec | containers}


def init(name, **fields):
    return {"name": name, "image": "example.com/tools:1", **fields}


def sidecar(name, **fields):
    return init(name, restartPolicy="Always", **fields)


def limits(**amounts):
    return {"resources": {"limits": amounts}}


def mounts(**paths):
    """The path of each volume."""
    return {"volumeMounts": [{"name": name, "mountPath": path} for name, path in paths.items()]}


def affinity(key, *alternatives):
    terms = [
        {"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}
        for value in alternatives
    ]
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}


def claim_volume(name):
    return {"name": name, "persistentVolumeClaim": {"claimName": name}}


RDMA = "rdma/hca"
FROM_SECRET = {"secretKeyRef": {"name": "s3", "key": "id", "optional": True}}
POD_NAME = {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.name"}}
KEYS = [{"key": "a", "path": "a.txt", "mode": 0o440}]
# Between them, these two use nearly every field.
OF_POOL = template(
    {
        "imagePullPolicy": "IfNotPresent",
        "resources": {"limits": {"cpu": 6, RDMA: 1}},
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
        "volumeMounts": [{"name": "weights", "mountPath": "/weights", "readOnly": True}],
    },
    labels={"cost-center": "ml"},
    annotations={"sidecar.istio.io/inject": "false"},
    imagePullSecrets=[{"name": "registry"}],
    serviceAccountName="default",
    securityContext={"fsGroup": 2000, "supplementalGroups": [44]},
    nodeSelector={"kubernetes.io/os": "linux"},
    affinity=affinity("kubernetes.io/arch", "amd64", "arm64"),
    volumes=[
        {"name": "weights", "hostPath": {"path": "/mnt/weights", "type": "Directory"}},
        {"name": "token", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}},
    ],
    initContainers=[
        sidecar(
            "agent",
            securityContext={"capabilities": {"add": ["SYS_ADMIN"]}, "runAsUser": 0},
            resources={"requests": {"cpu": 0.25, "memory": "64Mi"}},
            ports=[{"name": "http", "containerPort": 9000, "protocol": "TCP"}],
            startupProbe={"httpGet": {"path": "/", "port": "http"}, "periodSeconds": 1},
            livenessProbe={"tcpSocket": {"port": 9000}},
            **mounts(token="/token"),
        )
    ],
)
OF_WORKLOAD = template(
    {
        "env": [{"name": "KEY_ID", "valueFrom": FROM_SECRET}, {"name": "A", "value": "$(KEY_ID)"}],
        "envFrom": [{"configMapRef": {"name": "tuning", "optional": True}, "prefix": "X_"}],
        "startupProbe": {"periodSeconds": 1, "timeoutSeconds": 120},
        "readinessProbe": {"failureThreshold": 5},
        **mounts(scratch="/scratch", files="/etc/files"),
    },
    labels={"team": "search"},
    imagePullSecrets=[{"name": "team"}],
    volumes=[
        {"name": "scratch", "emptyDir": {"sizeLimit": "10Gi"}},
        {"name": "files", "configMap": {"name": "files", "items": KEYS, "defaultMode": 0o444}},
        {"name": "keys", "secret": {"secretName": "keys", "optional": True}},
        {"name": "facts", "downwardAPI": {"items": [{"path": "name", **POD_NAME}]}},
        {"name": "bucket", "csi": {"driver": "example.com", "volumeAttributes": {"a": "b"}}},
        {"name": "export", "nfs": {"server": "nfs.example.com", "path": "/models"}},
    ],
    initContainers=[
        init(
            "fetch",
            command=["fetch"],
            args=["/scratch"],
            env=[{"name": "POD", "valueFrom": POD_NAME}],
            resources={"limits": {"cpu": 8, "memory": "1Gi"}},
            **mounts(scratch="/scratch"),
        ),
        sidecar("logs", resources={}),
    ],
)
