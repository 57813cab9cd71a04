"""What a borrower's pod tells the gateway, a later operator and people about itself."""

import json

from gpupoold.api import names
from gpupoold.api.records import Borrower, EngineTraits, Share
from gpupoold.api.schema.convert import unstructure
from gpupoold.api.start import Start
from gpupoold.settings.units import format_time


def borrower_annotations(start: Start, planned: Borrower) -> dict[str, str]:
    workload, size, device = start.workload, start.size, start.size.device
    allocation = unstructure(size.allocation) if size.allocation else {"gpus": size.gpus}
    resources = workload.spec.resources
    served = dict(planned.served_names)
    first = next(iter(served), "")
    annotations = {
        names.MODEL: first,
        names.SOURCE: planned.model != first and planned.model,
        names.SERVED_NAMES: served != {first: first} and served and json.dumps(served),
        names.REVISION: planned.revision,
        names.NODE: planned.node,
        names.RESOURCE: planned.resource,
        names.SHARE: planned.share and _spelled_share(planned.share),
        names.WARMS: " ".join(planned.warms),
        names.GRACE: planned.grace,
        names.CLOSES_AT: planned.closes_at and format_time(planned.closes_at),
        names.MOVABLE: "true",
        names.TAKES_PRIORITY: planned.traits.takes_priority and "true",
        names.TOKENIZER: planned.traits.tokenizer,
        "gpupoold.dev/profile": workload.profile,
        "gpupoold.dev/qos": workload.qos,
        "gpupoold.dev/allocation": json.dumps(allocation),
        "gpupoold.dev/resources": resources and json.dumps(unstructure(resources)),
        "gpupoold.dev/card": device.product,
        "gpupoold.dev/card-vram": device.vram and f"{device.vram >> 20}Mi",
        names.CARD_TFLOPS: planned.traits.card_tflops,
        "gpupoold.dev/memory-fraction": size.memory_fraction,
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "true",
    }
    unusual = dict(sorted(_spelled(planned.traits) - _spelled(EngineTraits())))
    return {key: str(value) for key, value in annotations.items() if value} | unusual


def _spelled_share(share: Share) -> str:
    amounts = {"vramMiB": share.vram, "cardMiB": share.card_vram, "computePercent": share.compute}
    return json.dumps({"isolation": share.isolation, **amounts})


def _spelled(engine: EngineTraits) -> set[tuple[str, str]]:
    return {
        (names.CONTINUES, json.dumps(engine.continues)),
        (names.HEALTH_PATH, engine.health_path),
        (names.LOAD_METRICS, ",".join(engine.load_gauges)),
    }
