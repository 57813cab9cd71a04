"""The engine's container, and the init containers and sidecars that a template adds."""

import re
from typing import Annotated, Any, ClassVar, Literal

import attrs

from gpupoold.api.names import ENGINE_CONTAINER
from gpupoold.api.resources.pod_template.resources import Requirements
from gpupoold.api.resources.pod_template.security import SecurityContext
from gpupoold.api.resources.pod_template.values import (
    POOL_ONLY,
    FieldRef,
    Image,
    Key,
    MayBeMissing,
    Name,
    OptionalReference,
    Path,
    RelativePath,
    ResourceFieldRef,
    SourceName,
    Word,
    pod_fields,
    refusal,
)
from gpupoold.api.resources.pod_template.volumes import PullPolicy
from gpupoold.api.schema.fields import Field, Rule, Strict, exclusive, one_of

# With these, a vendor's container runtime hands out cards that the kubelet has not allocated.
GPU_VARIABLES = tuple(f"{each}_VISIBLE_DEVICES" for each in ("NVIDIA", "AMD", "HABANA", "ASCEND"))
PROBES = "startupProbe", "readinessProbe", "livenessProbe"
PROBE_ACTIONS = "exec", "httpGet", "tcpSocket", "grpc"

_Text = Annotated[str, Field(max_size=16_384, secret=True)]
_Command = Annotated[tuple[_Text, ...], Field(max_size=256)]
_Variable = Annotated[
    str,
    Field(
        pattern="[-._A-Za-z][-._A-Za-z0-9]*",
        expects="a name of letters, digits, _, - and .",
        max_size=253,
    ),
]
_PortNumber = Annotated[int, "The port's number.", Field(minimum=1, maximum=65535)]
_PORT_NAME = "([0-9]+-)*[0-9]*[a-z][a-z0-9]*(-[a-z0-9]+)*"
_POD_FIELDS = pod_fields(
    *("spec.nodeName", "spec.serviceAccountName"),
    *("status.hostIP", "status.hostIPs", "status.podIP", "status.podIPs"),
)


def _is_port(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= 15 and bool(re.fullmatch(_PORT_NAME, value))
    return type(value) is int and 0 < value < 65536


_Port = Annotated[
    Any, "A port's number or name.", Field(rules=(Rule("must be a number or a name", _is_port),))
]


@attrs.frozen
class KeyRef(Strict):
    name: SourceName
    key: Key
    optional: MayBeMissing = None


@attrs.frozen
class ValueSource(Strict):
    secret_key_ref: Annotated[KeyRef | None, "A Secret's key."] = None
    config_map_key_ref: Annotated[KeyRef | None, "A ConfigMap's key."] = None
    field_ref: Annotated[FieldRef | None, "A field of the pod.", _POD_FIELDS] = None
    resource_field_ref: Annotated[ResourceFieldRef | None, "A request or a limit."] = None

    RULES: ClassVar = (one_of("secretKeyRef", "configMapKeyRef", "fieldRef", "resourceFieldRef"),)


@attrs.frozen
class Variable(Strict):
    name: Annotated[
        _Variable,
        "The variable's name.",
        Field(
            rules=(
                Rule(
                    "is not allowed: it would hand the container tenants' GPUs",
                    lambda self: self not in GPU_VARIABLES,
                    f"!(self in {list(GPU_VARIABLES)})",
                ),
            )
        ),
    ]
    value: Annotated[_Text | None, "Its value. $(NAME) stands for an earlier variable."] = None
    value_from: Annotated[ValueSource | None, "Where its value comes from."] = None

    RULES: ClassVar = (exclusive("valueFrom", "value"),)


@attrs.frozen
class VariableSource(Strict):
    secret_ref: Annotated[OptionalReference | None, "A Secret."] = None
    config_map_ref: Annotated[OptionalReference | None, "A ConfigMap."] = None
    prefix: Annotated[_Variable | None, "Put before each key."] = None

    RULES: ClassVar = (one_of("secretRef", "configMapRef"),)


@attrs.frozen
class Mount(Strict):
    name: Annotated[Name, "The volume."]
    mount_path: Annotated[Path, "Where it appears."]
    read_only: Annotated[bool | None, "Default: false."] = None
    sub_path: Annotated[RelativePath | None, "The part of the volume to mount."] = None
    sub_path_expr: Annotated[RelativePath | None, "The same, with $(NAME) expanded."] = None
    mount_propagation: Annotated[
        Literal["None", "HostToContainer", "Bidirectional"] | None, "Default: None."
    ] = None

    RULES: ClassVar = (exclusive("subPathExpr", "subPath"),)


@attrs.frozen
class Port(Strict):
    container_port: _PortNumber
    name: Annotated[
        str | None,
        "Its name.",
        Field(pattern=_PORT_NAME, expects="a name such as metrics", max_size=15),
    ] = None
    protocol: Annotated[Literal["TCP", "UDP", "SCTP"] | None, "Default: TCP."] = None

    REFUSED: ClassVar = {"hostPort": refusal("a tenant may need that port", "integer")}


_Count = Annotated[int | None, Field(minimum=1, maximum=86_400)]
_GRACE = refusal("the pool's spec.preemption.gracePeriod sets it", "integer")


@attrs.frozen
class Timings(Strict):
    initial_delay_seconds: Annotated[_Count, "The wait before the first try.", Field(minimum=0)] = (
        None
    )
    period_seconds: Annotated[_Count, "The time between tries."] = None
    timeout_seconds: Annotated[_Count, "How long a try may take."] = None
    failure_threshold: Annotated[_Count, "The failures in a row that count."] = None
    success_threshold: Annotated[_Count, "The successes in a row that count."] = None

    REFUSED: ClassVar = {
        **dict.fromkeys(PROBE_ACTIONS, refusal("only the timings of the engine's probes change")),
        "terminationGracePeriodSeconds": _GRACE,
    }


_ONE_SUCCESS = Field(
    rules=(
        Rule(
            "must be 1", lambda self: self.get("successThreshold", 1) == 1, field="successThreshold"
        ),
    )
)


@attrs.frozen
class Exec(Strict):
    command: Annotated[_Command, "The program and its arguments.", Field(min_size=1)]


@attrs.frozen
class TcpSocket(Strict):
    port: _Port


@attrs.frozen
class HttpGet(TcpSocket):
    path: Annotated[Word | None, "Default: /."] = None
    scheme: Annotated[Literal["HTTP", "HTTPS"] | None, "Default: HTTP."] = None


@attrs.frozen
class Grpc(Strict):
    port: _PortNumber
    service: Annotated[Word | None, "The service to ask about."] = None


@attrs.frozen
class Probe(Timings):
    exec: Annotated[Exec | None, "Runs a command."] = None
    http_get: Annotated[HttpGet | None, "Sends a request."] = None
    tcp_socket: Annotated[TcpSocket | None, "Opens a connection."] = None
    grpc: Annotated[Grpc | None, "Asks gRPC's health service."] = None


@attrs.frozen
class _Container(Strict):
    name: Annotated[Name, "Its name."]
    image_pull_policy: PullPolicy = None
    env: Annotated[
        tuple[Variable, ...] | None,
        "Variables, merged by name.",
        Field(max_size=128, unique="name"),
    ] = None
    env_from: Annotated[
        tuple[VariableSource, ...] | None,
        "Secrets and ConfigMaps whose keys become variables, after those of earlier templates.",
        Field(max_size=16),
    ] = None
    volume_mounts: Annotated[
        tuple[Mount, ...] | None,
        "Mounts, merged by mountPath.",
        Field(max_size=32, unique="mountPath"),
    ] = None
    resources: Annotated[Requirements | None, "CPU, memory, disk and devices, but no GPU."] = None

    REFUSED: ClassVar = {
        "securityContext": ("object", POOL_ONLY),
        "lifecycle": refusal("a hook could keep a tenant waiting"),
    }


_Security = Annotated[SecurityContext | None, "Its privileges."]


@attrs.frozen
class EngineContainer(_Container):
    startup_probe: Annotated[
        Timings | None, "Timings of the wait for its first answer.", _ONE_SUCCESS
    ] = None
    readiness_probe: Annotated[Timings | None, "Timings of the check of its health."] = None

    REFUSED: ClassVar = {
        **_Container.REFUSED,
        "image": refusal("set the workload's spec.image", "string"),
        "command": refusal("the workload's spec.engine decides it", "strings"),
        "args": refusal("set the workload's spec.args", "strings"),
        "ports": refusal("the workload's spec.engine decides the port", "array"),
        "livenessProbe": refusal("gpupoold replaces an engine that stops being ready"),
    }
    RULES: ClassVar = (
        Rule(
            f"must be {ENGINE_CONTAINER}; a sidecar goes in initContainers, "
            "with restartPolicy: Always",
            lambda self: self["name"] == ENGINE_CONTAINER,
            f"self.name == '{ENGINE_CONTAINER}'",
            "name",
        ),
    )


@attrs.frozen
class PoolEngineContainer(EngineContainer):
    security_context: _Security = None


_OURS = ENGINE_CONTAINER, "own-cache"


@attrs.frozen
class InitContainer(_Container):
    image: Annotated[Image | None, "Required, here or in an earlier template."] = None
    restart_policy: Annotated[Literal["Always"] | None, "Always makes it a sidecar."] = None
    command: Annotated[_Command | None, "Default: the image's entry point."] = None
    args: Annotated[_Command | None, "Its arguments."] = None
    working_dir: Annotated[Path | None, "Default: the image's."] = None
    ports: Annotated[
        tuple[Port, ...] | None,
        "Ports, merged by containerPort.",
        Field(max_size=16, unique="containerPort"),
    ] = None
    startup_probe: Annotated[
        Probe | None, "A sidecar's. The engine waits for it.", _ONE_SUCCESS
    ] = None
    readiness_probe: Annotated[Probe | None, "A sidecar's. The gateway ignores it."] = None
    liveness_probe: Annotated[Probe | None, "A sidecar's. A failure restarts it.", _ONE_SUCCESS] = (
        None
    )

    RULES: ClassVar = (
        Rule(
            "is that of one of gpupoold's own containers",
            lambda self: self["name"] not in _OURS,
            f"!(self.name in {list(_OURS)})",
            "name",
        ),
    )


@attrs.frozen
class PoolInitContainer(InitContainer):
    security_context: _Security = None
