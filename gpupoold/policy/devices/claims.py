"""Finds the claims that a waiting pod refers to, and evaluates their selectors in small pieces."""

from collections.abc import Iterable

from gpupoold.api.records import ClaimRef, Shape
from gpupoold.api.records.devices import (
    ClaimSpec,
    DeviceObject,
    DeviceRequest,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
)
from gpupoold.policy.devices.catalog import Catalog
from gpupoold.policy.devices.needs import PodClaims

_AT_ONCE = 100.0  # plain selectors on one device each, which takes about 5 ms
_MOST_KEPT = 16_384  # kinds of pod
_MOST_RESULTS = 1_000_000

Implied = tuple[tuple[str, int], ...]  # classes that extended resources stand for, with the counts
_Key = tuple[tuple[ClaimRef, ...], Implied]


class Claims:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._found: dict[_Key, PodClaims] = {}
        self._naming: dict[str, set[_Key]] = {}  # those that refer to each claim or template
        self._results = 0  # of selectors, which those keep

    def of(self, refs: tuple[ClaimRef, ...], implied: Implied = ()) -> PodClaims:
        if (found := self._found.get(key := (refs, implied))) is None:
            if (
                max(len(self._found), len(self._naming)) >= _MOST_KEPT
                or self._results > _MOST_RESULTS
            ):
                self.forget()
            found = self._found[key] = self._find(refs, implied)
            for each in refs:
                self._naming.setdefault(each.name, set()).add(key)
        return found

    def changed(self, record: DeviceObject) -> bool:
        """Whether that can make a difference to a pod, on a node that it does not change."""
        if isinstance(record, ResourceClaim | ResourceClaimTemplate):
            keys = self._naming.pop(record.name, ())
            for key in keys:
                self._found.pop(key, None)
            return bool(keys)
        if isinstance(record, ResourceSlice) and record.node:
            return False
        for each in self._found.values():
            each.reset()
        return True

    def forget(self) -> None:
        self._found, self._naming, self._results = {}, {}, 0

    def evaluate(self, shapes: Iterable[Shape]) -> bool:
        """Evaluates some more of their selectors. Returns whether that was all."""
        left = _AT_ONCE
        for claims in [self.of(each.claims) for each in shapes if each.claims]:
            for cost in claims.evaluations():
                self._results += cost >= 1
                if (left := left - cost) <= 0:
                    return False
        return True

    def _find(self, refs: tuple[ClaimRef, ...], implied: Implied) -> PodClaims:
        catalog, missing, nodes = self.catalog, "", set()
        specs = [("", ClaimSpec(((DeviceRequest("", name, n),),))) for name, n in implied]
        for name, is_template in refs if catalog.visible else ():
            if not (found := (catalog.templates if is_template else catalog.claims).get(name)):
                missing = name
            elif found.spec:
                specs.append(("" if is_template else name, found.spec))
            elif isinstance(found, ResourceClaim) and found.node:
                nodes.add(found.node)
        claims = PodClaims(catalog, specs)
        claims.missing, claims.nodes = missing, nodes
        return claims
