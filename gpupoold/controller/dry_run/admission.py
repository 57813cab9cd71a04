"""Asks the API server what admission would make of the borrowers' pods. Nothing is stored."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

import attrs
import structlog

from gpupoold.api import Json
from gpupoold.api.records import Borrower, Resources
from gpupoold.api.start import Start
from gpupoold.borrower.manifest import borrower_manifest
from gpupoold.borrower.record import as_borrower
from gpupoold.controller.dry_run.imaginary import IMAGINARY, DryRunCore
from gpupoold.controller.dry_run.quota import overruns
from gpupoold.controller.env_sources import SourceRefused, check_env_sources
from gpupoold.controller.preflight import is_allowed
from gpupoold.kube.client import ApiError, Client, path_of
from gpupoold.objects.pods import read_admitted
from gpupoold.policy.fit.filters import could_use
from gpupoold.policy.reasons import Why
from gpupoold.policy.state.admission import altered

log = structlog.get_logger(__name__)

_TIMEOUT = 35.0  # a webhook may take 30 s, and only then is it named
_RECHECK = 300.0


class Result(StrEnum):
    ADMITTED = "Admitted"
    REFUSED = "Refused"
    GATED = "Gated"
    ALTERED = "Altered"
    UNKNOWN = "Unknown"


class Verdict(NamedTuple):
    result: Result
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.result not in (Result.ADMITTED, Result.UNKNOWN)


_UNANSWERED = Verdict(Result.UNKNOWN, "the dry run ended before the answer came")


class Key(NamedTuple):
    """Pods that agree in these differ only in their node, so one is asked about for all."""

    pool: str
    workload: str
    gpus: int
    priority: int


@attrs.define
class _Sample:
    start: Start
    spare: Resources  # of its node, when it was planned
    verdict: Verdict = _UNANSWERED
    admitted: Json | None = None  # the pod's spec


class Admission:
    def __init__(self, client: Client, core: DryRunCore) -> None:
        self._client = client
        self._core = core
        self._namespace = core.observed.resources.namespace
        self._samples: dict[Key, _Sample] = {}
        self._quotas: list[Json] | ApiError = []
        self._added = asyncio.Event()

    def add(self, start: Start) -> None:
        key = Key(start.pool.name, start.workload.name, start.size.gpus, start.priority_class.value)
        if not (known := self._samples.get(key)) or _specs(known.start) != _specs(start):
            self._samples[key] = _Sample(start, dict(self._core.ledger.nodes[start.node].spare))
            self._added.set()

    @property
    def answered(self) -> bool:
        return all(each.verdict is not _UNANSWERED for each in self._samples.values())

    @property
    def verdicts(self) -> dict[Key, Verdict]:
        return {key: self._samples[key].verdict for key in sorted(self._samples)}

    def quota_verdicts(self) -> Iterator[Verdict]:
        """For the imaginary borrowers of this moment, together."""
        live = (each for each in self._core.ledger.live.values() if each.uid in ("", IMAGINARY))
        counts = Counter(Key(each.pool, each.workload, each.gpus, each.priority) for each in live)
        pods = [(s.admitted, counts[key]) for key, s in self._samples.items() if s.admitted]
        if not isinstance(self._quotas, ApiError):
            for quota in self._quotas:
                yield from (Verdict(Result.REFUSED, each) for each in overruns(quota, pods))
        elif pods:
            cause = f"whether ResourceQuotas have room for every borrower: {self._quotas}"
            yield Verdict(Result.UNKNOWN, cause)

    async def run(self) -> None:
        logged = set[Verdict]()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._added.wait(), _RECHECK)
            everything = not self._added.is_set()
            self._added.clear()
            for key, sample in list(self._samples.items()):
                if self._samples.get(key) is not sample:  # replaced while another was asked about
                    continue
                if not self._is_wanted(sample.start):
                    del self._samples[key]
                elif everything or sample.verdict is _UNANSWERED:
                    await self._check(key, sample)
            found = set(self.quota_verdicts())
            for verdict in found - logged:
                _log(verdict)
            logged = found

    def _is_wanted(self, start: Start) -> bool:
        wanted = self._core.leadership.desired.wanted.get(start.workload.name)
        revisions = [w.revision for w in (wanted.workload, wanted.stable) if w] if wanted else []
        pool = self._core.observed.resources.pool(start.pool.uid)
        return bool(pool) and start.workload.revision in revisions

    async def _check(self, key: Key, sample: _Sample) -> None:
        before, verdict = sample.verdict, await self._ask(sample)
        if sample.admitted:
            try:
                listed = await self._client.get(path_of("v1", "resourcequotas", self._namespace))
                self._quotas = listed.get("items") or []
            except ApiError as error:
                self._quotas = error
        sample.verdict = verdict
        if verdict != before:
            _log(verdict, **key._asdict())

    async def _ask(self, sample: _Sample) -> Verdict:
        sample.admitted, namespace, wall = None, self._namespace, self._core.wall()
        try:
            if not await is_allowed(self._client, "create", "", "pods", namespace):
                cause = (
                    f"asking needs the right to create pods in {namespace}, which is not granted"
                )
                return Verdict(Result.UNKNOWN, cause)
        except ApiError as error:
            return Verdict(Result.UNKNOWN, f"cannot tell whether it may ask: {error}")
        priority_class = sample.start.priority_class.name
        try:
            pod, installed = await self._rehearse(borrower_manifest(sample.start, wall))
        except ApiError as error:
            return read_refusal(error, namespace)
        sample.admitted = pod["spec"] | {"priorityClassName": priority_class}
        if fault := self._fault(pod, as_borrower(sample.start, wall), sample.spare, installed):
            return fault
        try:
            await check_env_sources(self._client, pod, sample.start.workload)
        except SourceRefused as error:
            return Verdict(Result.REFUSED, str(error))
        except ApiError as error:
            return Verdict(Result.UNKNOWN, f"cannot check envFrom: {error}")
        without = f"asked without PriorityClass {priority_class}, which installing gpupoold creates"
        return Verdict(Result.ADMITTED, "" if installed else without)

    async def _rehearse(self, manifest: Json) -> tuple[Json, bool]:
        """The pod as it would be stored, and whether its PriorityClass exists."""

        async def create() -> Json:
            path, query = path_of("v1", "pods", self._namespace), {"dryRun": "All"}
            return await self._client.call("POST", path, manifest, query=query, timeout=_TIMEOUT)

        try:
            return await create(), True
        except ApiError as error:
            if "no PriorityClass with name" not in str(error):
                raise
        # That check comes before Pod Security, webhooks and quotas, and would hide their answers.
        del manifest["spec"]["priorityClassName"]
        return await create(), False

    def _fault(
        self, pod: Json, planned: Borrower, spare: Resources, installed: bool
    ) -> Verdict | None:
        """What would keep a pod that was let in from serving."""
        try:
            seen = read_admitted(pod, self._namespace)
        except ValueError as error:
            return Verdict(Result.ALTERED, f"the admitted pod cannot be read: {error}")
        if seen and not installed:
            seen = attrs.evolve(seen, priority=planned.priority)
        parts = altered(planned, seen, spare) if seen else ["owner or labels"]
        info = self._core.ledger.nodes.get(planned.node)
        if seen and info and info.node:
            before, after = (attrs.evolve(each.shape, requests={}) for each in (planned, seen))
            if could_use(info, before) and not could_use(info, after):
                parts.append("node selector, affinity or tolerations")
        if parts:
            return Verdict(Result.ALTERED, str(Why.ALTERED(" and ".join(parts), self._namespace)))
        if gates := ", ".join(each["name"] for each in pod["spec"].get("schedulingGates", ())):
            advice = f"exempt namespace {self._namespace} from whatever adds it"
            return Verdict(Result.GATED, f"it would wait at the scheduling gate {gates}; {advice}")
        return None


def read_refusal(error: ApiError, namespace: str) -> Verdict:
    """Tells admission's answer from a failure to get one."""
    # Without its random name, one refusal reads the same for every pod.
    message = re.sub(r'^pods "[^"]*" is forbidden: ', "", str(error))
    if message == f'namespaces "{namespace}" not found':
        cause = f"namespace {namespace} does not exist, as is usual before installation"
        return Verdict(Result.UNKNOWN, f"{cause}; create it to have the pods checked")
    if "does not support dry run" in message:
        return Verdict(Result.UNKNOWN, message)
    # A webhook that is down gives a 500, and one that denies chooses its own status.
    refused = error.status in (400, 403, 413, 422) or "webhook" in message
    return Verdict(Result.REFUSED if refused else Result.UNKNOWN, message)


def _specs(start: Start) -> object:
    return start.pool.spec, start.workload.revision


def _log(verdict: Verdict, **subject: object) -> None:
    say = log.warning if verdict.is_fault else log.info
    say("admission", result=verdict.result, detail=verdict.detail, **subject)
