"""Watches borrowers for their addresses, and workloads and pools for their models."""

from collections import defaultdict
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec

from gpupoold.api import names
from gpupoold.api.resources.serving import Serving, stored_servings
from gpupoold.engines.names import served_names
from gpupoold.gateway.routing.catalog import Status
from gpupoold.gateway.routing.router import Router
from gpupoold.kube.client import Client, path_of
from gpupoold.kube.informer import Informer
from gpupoold.kube.wire import Meta, Wire
from gpupoold.objects.pods import Pod, read_borrower
from gpupoold.objects.resources import CustomObject, read_workload


class _Declared(NamedTuple):
    uid: str = ""
    names: tuple[str, ...] = ()
    status: Status | None = None


class _PoolStatus(Wire):
    models: msgspec.Raw = msgspec.Raw()


class _Pool(Wire):
    metadata: Meta
    status: _PoolStatus | None = None


class Discovery:
    def __init__(self, client: Client, namespace: str, router: Router) -> None:
        self._catalog = router.catalog
        self._borrowers = Informer(
            client,
            path_of("v1", "pods", namespace),
            Pod,
            partial(read_borrower, namespace=namespace),
            router.borrower_changed,
            query={"labelSelector": f"{names.MANAGED_BY}={names.MANAGER}"},
        )
        # An API server that has just restarted refuses everyone, until it has read the roles.
        watch = partial(Informer, client, on_change=self._changed, optional=True, keep=True)
        workloads = path_of(names.WORKLOAD_API, "inferenceworkloads", namespace)
        self._all: tuple[Informer[Any], ...] = (
            self._borrowers,
            watch(workloads, CustomObject, _of_workload),
            watch(path_of(names.POOL_API, "gpupools", namespace), _Pool, _of_pool),
        )
        self.jobs = tuple(each.run for each in self._all)

    def synced(self) -> bool:
        return all(each.synced.is_set() for each in self._all)

    def unready(self) -> str | None:
        """It stays ready when the API server is lost, since the known replicas can still serve."""
        if self.synced():
            return None
        return f"borrowers are not listed yet: {self._borrowers.error or 'starting'}"

    def _changed(self, old: _Declared | None, new: _Declared | None) -> None:
        old, new = old or _Declared(), new or _Declared()
        if old.names != new.names:
            self._catalog.workload_changed(old.names, new.names)
        self._catalog.status_changed(old.uid or new.uid, new.status)


def _of_workload(wire: CustomObject) -> _Declared:
    workload, meta = read_workload(wire), wire.metadata
    status, own = workload.status, tuple(served_names(workload.spec))
    if workload.spec.profile:  # what that adds is known only from the operator's status
        own = tuple(status.get("servedNames") or own or filter(None, [status.get("model")]))
    if not (servings := stored_servings(status)):
        return _Declared(meta.uid, own)
    return _Declared(meta.uid, own, Status(int(meta.created), dict.fromkeys(own, servings)))


def _of_pool(pool: _Pool) -> _Declared | None:
    """Its status names a hub's workloads, which have no objects."""
    if not (pool.status and pool.status.models):
        return None
    meta, by_name = pool.metadata, _by_name(bytes(pool.status.models))
    return _Declared(meta.uid, tuple(by_name), Status(int(meta.created), by_name))


@lru_cache(maxsize=16)  # most writes to a pool's status leave this part alone
def _by_name(models: bytes) -> dict[str, list[Serving]]:
    by_name = defaultdict[str, list[Serving]](list)
    for each in stored_servings({"models": msgspec.json.decode(models)}):
        for name in each.served_names or ():
            by_name[name].append(each)
    return dict(by_name)
