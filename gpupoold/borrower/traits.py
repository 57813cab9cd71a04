"""What a new borrower tells the gateway that its engine can do."""

import hashlib
import json
import math
import re

import attrs

from gpupoold.api.records import EngineTraits
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.start import Start
from gpupoold.engines.choice import engine_of

# Scheduling by priority, an earlier vLLM can crash when it preempts a request or gets one with n=2.
_PRIORITY_SINCE = 13
_RELEASE = re.compile(r"(?<![0-9.])0\.([0-9]{1,3})\.[0-9]")


def planned_traits(start: Start) -> EngineTraits:
    spec, size = start.workload.spec, start.size
    return attrs.evolve(
        engine_of(spec).traits,
        takes_priority=takes_priority(spec),
        card_tflops=math.floor((size.device.tflops or 0) * (size.compute_limit or 100) / 100),
        tokenizer=_tokenizer(start),
    )


def takes_priority(spec: WorkloadSpec) -> bool:
    """Only where we choose the policy. Under a workload's own, priorities are its clients'."""
    flags = engine_of(spec).flags
    theirs = flags.parser.parse(spec.args).flags
    chosen = any(flag in theirs for flag in (*flags.for_priority, *flags.scheduler_flags))
    return bool(flags.for_priority) and not chosen and (not spec.image or _is_recent(spec.image))


def _is_recent(image: str) -> bool:
    """A tag that names no release may stand for any."""
    tag = image.partition("@")[0].rpartition("/")[2].partition(":")[2]
    release = _RELEASE.search(tag)
    return bool(release and int(release[1]) >= _PRIORITY_SINCE)


def _tokenizer(start: Start) -> str:
    workload = start.workload
    flags = engine_of(workload.spec).flags
    if not flags.tokenizer_flags:
        return ""
    theirs = flags.parser.parse(workload.spec.args)
    sources = [workload.model, *(theirs.value(flag) for flag in flags.tokenizer_flags)]
    # What a file holds depends on the image and on the volumes.
    if "--config" in theirs.flags or any(each.startswith(("/", ".")) for each in sources):
        sources += [workload.revision, start.pool.name]
    return hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:16]
