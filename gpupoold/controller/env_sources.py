"""Keeps reserved variables from reaching a borrower's containers through `envFrom`.

A container's own variable wins over `envFrom`, but one that the device plugin sets does not. So a
key NVIDIA_VISIBLE_DEVICES in a Secret would give the engine every GPU of its node.
"""

from gpupoold.api import Json
from gpupoold.api.names import ENGINE_CONTAINER
from gpupoold.api.resources.pod_template.containers import GPU_VARIABLES
from gpupoold.api.start import Workload
from gpupoold.engines.choice import engine_of
from gpupoold.kube.client import ApiError, Client, path_of

_KINDS = {"secretRef": "Secret", "configMapRef": "ConfigMap"}


class SourceRefused(ApiError):
    """The pod was not sent."""

    def __init__(self, container: Json, message: str) -> None:
        super().__init__(422, f"envFrom of container {container['name']}: {message}")


async def check_env_sources(client: Client, pod: Json, workload: Workload) -> None:
    """Raises `SourceRefused`, or `ApiError` if a source cannot be read."""
    for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
        reserved = set(GPU_VARIABLES)
        if container["name"] == ENGINE_CONTAINER:
            reserved.update(engine_of(workload.spec).flags.reserved_env)
        reserved -= {each["name"] for each in container.get("env", ())}
        await _check(client, pod["metadata"]["namespace"], container, reserved)


async def _check(client: Client, namespace: str, container: Json, reserved: set[str]) -> None:
    for source in container.get("envFrom", ()):
        (field,) = source.keys() & _KINDS.keys()
        kind, name, prefix = _KINDS[field], source[field]["name"], source.get("prefix", "")
        if not any(each.startswith(prefix) for each in reserved):
            continue
        try:
            found = await client.get(path_of("v1", f"{kind.lower()}s", namespace, name))
        except ApiError as error:
            if error.status != 404:
                raise
            if source[field].get("optional"):
                continue
            # It would hold a GPU while it waited, and then read keys that nobody has checked.
            raise SourceRefused(container, f"there is no {kind} {name!r}") from None
        if keys := sorted(reserved & {prefix + key for key in found.get("data") or ()}):
            why = f"{kind} {name!r} would set {keys[0]}, which is not allowed"
            raise SourceRefused(container, why)
