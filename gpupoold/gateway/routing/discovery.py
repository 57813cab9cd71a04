"""Watches borrowers for their addresses, and workloads for the names of their models."""

from functools import partial

from gpupoold.api import names
from gpupoold.engines.names import served_names
from gpupoold.gateway.routing.router import Router
from gpupoold.kube.client import Client, path_of
from gpupoold.kube.informer import Informer
from gpupoold.objects.pods import Pod, read_borrower
from gpupoold.objects.resources import CustomObject, read_workload


class Discovery:
    def __init__(self, client: Client, namespace: str, router: Router) -> None:
        self._borrowers = Informer(
            client,
            path_of("v1", "pods", namespace),
            Pod,
            partial(read_borrower, namespace=namespace),
            router.borrower_changed,
            query={"labelSelector": f"{names.MANAGED_BY}={names.MANAGER}"},
        )
        self._models = Informer(
            client,
            path_of(names.WORKLOAD_API, "inferenceworkloads", namespace),
            CustomObject,
            _names_of,
            router.catalog.workload_changed,
            optional=True,
        )
        self.jobs = (self._borrowers.run, self._models.run)

    def synced(self) -> bool:
        return self._borrowers.synced.is_set() and self._models.synced.is_set()

    def unready(self) -> str | None:
        """It stays ready when the API server is lost, since the known replicas can still serve."""
        if self.synced():
            return None
        return f"borrowers are not listed yet: {self._borrowers.error or 'starting'}"


def _names_of(wire: CustomObject) -> tuple[str, ...]:
    """What a profile adds is known only from the operator's status."""
    workload = read_workload(wire)
    status, own = workload.status, tuple(served_names(workload.spec))
    if not workload.spec.profile:
        return own
    return tuple(status.get("servedNames") or own or filter(None, [status.get("model")]))
