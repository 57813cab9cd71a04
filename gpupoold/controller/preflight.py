"""Finds at start-up what would otherwise fail later, and says in one line what to do."""

from gpupoold.controller.informers import Informers, crd_missing
from gpupoold.kube.client import ApiError, Client
from gpupoold.kube.lease import NAME as LEASE
from gpupoold.settings.errors import UserError

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_WRITES = (
    ("create", "", "pods"),
    ("delete", "", "pods"),
    ("get", "", "pods"),
    ("create", "", "events"),
    ("get", "gpu.getlilac.com", "gpupools"),
    ("patch", "gpu.getlilac.com", "gpupools/status"),
    ("patch", "gpupoold.dev", "inferenceworkloads/status"),
)
_LEASE = tuple((verb, "coordination.k8s.io", "leases") for verb in ("get", "create", "update"))
_ROLES = "the Helm chart's roles list all that is needed"


async def check_reads(client: Client, informers: Informers, *, needs_crds: bool = True) -> None:
    for informer in informers.required:
        try:
            await informer.peek()
        except ApiError as error:
            problem = read_problem(client.server, informer.name, error)
            if problem and (needs_crds or error.status != 404):
                raise UserError(problem) from None


def read_problem(server: str, name: str, error: ApiError) -> str | None:
    """Any other error is a busy server's, which informers outlast."""
    return {
        0: f"cannot reach the cluster at {server} ({error}); check --kubeconfig",
        401: f"{server} does not accept the credentials; check --kubeconfig",
        403: f"not allowed to list {name}; grant list and watch: {_ROLES}",
        404: crd_missing(name),
    }.get(error.status)


async def check_writes(client: Client, namespace: str, *, lease: bool) -> None:
    missing = []
    for verb, group, name in _WRITES + (_LEASE if lease else ()):
        try:
            if not await is_allowed(client, verb, group, name, namespace):
                missing.append(f"{verb} {name}")
        except ApiError:
            return
    if missing:
        raise UserError(f"not allowed to {', '.join(missing)} in {namespace}; grant that: {_ROLES}")


async def is_allowed(client: Client, verb: str, group: str, name: str, namespace: str) -> bool:
    resource, _, subresource = name.partition("/")
    attributes = {
        "verb": verb,
        "group": group,
        "resource": resource,
        "subresource": subresource,
        "namespace": namespace,
        "name": LEASE if resource == "leases" and verb != "create" else "",
    }
    review = await client.create(_REVIEWS, {"spec": {"resourceAttributes": attributes}})
    return bool(review["status"]["allowed"])
