"""Checks that the Secrets that pools name exist, and notices when their values change."""

import asyncio
import hashlib
from contextlib import suppress

from gpupoold.api.resources.pool import GPUPool, SecretRef
from gpupoold.controller.informers import Act
from gpupoold.kube.client import ApiError, Client, path_of
from gpupoold.policy.core import Core
from gpupoold.policy.reasons import Cause, Why

# They are polled, because a watch would need the right to list every Secret of the namespace.
_RECHECK_DOUBTED, _RECHECK = 3.0, 30.0


class SecretCheck:
    def __init__(self, client: Client, core: Core, act: Act) -> None:
        self._client = client
        self._core = core
        self._act = act
        self._faults: dict[SecretRef, Cause | None] = {}
        self._digests: dict[SecretRef, bytes] = {}
        self._doubted = False
        self._changed = asyncio.Event()

    def notice_changes(self) -> None:
        if self._named() != self._faults.keys() or self._is_doubted() != self._doubted:
            self._changed.set()

    async def run(self) -> None:
        while True:
            self._changed.clear()
            faults = {reference: await self._check(reference) for reference in self._named()}
            if faults != self._faults:
                self._faults = faults
                self._digests = {ref: each for ref, each in self._digests.items() if ref in faults}
                self._core.observe_secrets(faults)
                self._act([])
            self._doubted = self._is_doubted()
            pause = _RECHECK_DOUBTED if self._doubted else _RECHECK
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), pause)

    def _is_doubted(self) -> bool:
        """A value that is there may be wrong, and be why replicas fail."""
        return any(self._faults.values()) or bool(self._core.observed.health.errors)

    def _named(self) -> set[SecretRef]:
        pools = self._core.observed.resources.served(GPUPool).values()
        return {reference for pool in pools if (reference := pool.spec.hf_token_secret_ref)}

    async def _check(self, reference: SecretRef) -> Cause | None:
        namespace, name = self._core.observed.resources.namespace, reference.name
        try:
            secret = await self._client.get(path_of("v1", "secrets", namespace, name))
        except ApiError as error:
            if error.status in (403, 404):
                why = Why.SECRET_FORBIDDEN if error.status == 403 else Why.SECRET_ABSENT
                return why(name, namespace)
            # A failed request says nothing new about the Secret.
            return self._faults.get(reference, Why.SECRET_UNREADABLE(name, str(error)))
        value = (secret.get("data") or {}).get(reference.key) or ""
        digest = hashlib.sha256(value.encode()).digest()
        if self._digests.get(reference, digest) != digest:
            self._core.secret_changed(reference)
            self._act([])
        self._digests[reference] = digest
        return None if value else Why.SECRET_EMPTY(name, reference.key)
