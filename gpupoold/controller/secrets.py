"""Checks that the secrets that pools name exist, since a borrower without one could never start."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

from gpupoold.api.resources.pool import GPUPool, SecretRef
from gpupoold.kube.client import ApiError, Client, path_of

_FIELD = "spec.hfTokenSecretRef"
_UNCHECKED = f"{_FIELD}: not checked yet"
# Polled, because a watch would need the right to list every secret of the namespace.
_RECHECK_MISSING, _RECHECK_PRESENT = 3.0, 30.0

_Key = tuple[str, SecretRef]


class SecretCheck:
    def __init__(
        self, client: Client, pools: Callable[[], Iterable[GPUPool]], on_change: Callable[[], None]
    ) -> None:
        self._client = client
        self._pools = pools
        self._on_change = on_change
        self._problems: dict[_Key, str] = {}
        self._poked = asyncio.Event()

    def problem(self, pool: GPUPool) -> str:
        """Why the pool must start no borrower, or ""."""
        reference = pool.spec.hf_token_secret_ref
        return self._problems.get((pool.namespace, reference), _UNCHECKED) if reference else ""

    def poke(self) -> None:
        """Call when a pool changes. Only a new reference costs a request."""
        if self._wanted() != self._problems.keys():
            self._poked.set()

    async def run(self) -> None:
        while True:
            self._poked.clear()
            problems = {key: await self._check(key) for key in self._wanted()}
            if problems != self._problems:
                self._problems = problems
                self._on_change()
            pause = _RECHECK_MISSING if any(problems.values()) else _RECHECK_PRESENT
            with suppress(TimeoutError):
                await asyncio.wait_for(self._poked.wait(), pause)

    def _wanted(self) -> set[_Key]:
        return {(p.namespace, ref) for p in self._pools() if (ref := p.spec.hf_token_secret_ref)}

    async def _check(self, key: _Key) -> str:
        namespace, reference = key
        name = repr(reference.name)
        try:
            secret = await self._client.get(path_of("v1", "secrets", namespace, reference.name))
        except ApiError as error:
            if error.status == 404:
                return f"{_FIELD}: there is no Secret {name} in {namespace}"
            if error.status == 403:
                return f"{_FIELD}: grant the operator `get` on Secret {name} in {namespace}"
            # A failed request says nothing new about the secret.
            return self._problems.get(key, f"{_FIELD}: cannot read Secret {name}: {error}")
        if not (secret.get("data") or {}).get(reference.key):
            return f"{_FIELD}.key: Secret {name} has no value for {reference.key!r}"
        return ""
