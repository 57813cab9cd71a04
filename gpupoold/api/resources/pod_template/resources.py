"""What a template's containers may request."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import attrs

from gpupoold.api.resources.pod_template.values import Quantity, refusal
from gpupoold.api.schema.checks import Wrong, as_member
from gpupoold.api.schema.fields import DNS_NAME, LABEL_WORD, Field, Strict
from gpupoold.settings.units import parse_quantity

DISK = "ephemeral-storage"
_ELASTIC = "cpu", "memory", DISK  # of these, a request may be below its limit
_DEVICE = re.compile(rf"hugepages-[1-9][0-9]{{0,6}}[KMG]i|(?!requests\.){DNS_NAME}/{LABEL_WORD}")
_ACCELERATOR = re.compile(
    r"gpu|cuda|vram|neuron|ascend|gaudi|/[a-z]*(tpu|npu|xpu|mlu|gcu|dcu)"
    r"|^(nvidia\.com|amd\.com|habana\.ai|tensor-fusion\.ai)/",
    re.IGNORECASE,
)
# NVIDIA also makes network cards, and a network is often named after the GPUs that it serves.
_NETWORK = re.compile(
    r"rdma|roce(?!ss)|infiniband|sriov|hostdev|mlnx|gpudirect|network|(\b|_)(v?nic|ib(\b|_|[0-9]))",
    re.IGNORECASE,
)


def is_device(resource: str) -> bool:
    """Whether it is held whole, so that its request is its limit."""
    return resource not in _ELASTIC


def amount(resource: str, quantity: Any) -> int:
    """In the units of `records.Resources`."""
    return parse_quantity(str(quantity), 1000 if resource == "cpu" else 1)


def _fault(name: str, quantity: Any) -> str | None:
    if not is_device(name):
        return None
    if len(name) > 253 or not _DEVICE.fullmatch(name):
        return f"must be {', '.join(_ELASTIC)}, huge pages, or a device such as rdma/hca"
    if _ACCELERATOR.search(name) and not _NETWORK.search(name):
        return "is not allowed: only the engine gets GPUs, as many as spec.gpus says"
    page = name.removeprefix("hugepages-")
    if "/" not in name and amount(name, quantity) % parse_quantity(page):
        return f"must be a multiple of {page}"
    return "must be a whole number" if parse_quantity(str(quantity), 1000) % 1000 else None


def _request_fault(name: str, request: Any, limit: Any) -> str | None:
    if name == DISK and amount(name, request):
        return "must be 0, so that the kubelet evicts a borrower before any tenant; set a limit"
    if name == "memory" and not amount(name, request):  # it would stand in for the limit
        return "must be above 0"
    if is_device(name) and (limit is None or amount(name, request) != amount(name, limit)):
        return "needs a limit of the same amount"
    above = limit is not None and amount(name, request) > amount(name, limit)
    return "must not exceed its limit" if above else None


_Amounts = Annotated[Mapping[str, Quantity] | None, Field(max_size=16)]


@attrs.frozen
class Requirements(Strict):
    requests: Annotated[_Amounts, "What is set aside for it."] = None
    limits: Annotated[_Amounts, "The most that it may use, and its devices."] = None

    REFUSED: ClassVar = {"claims": refusal("gpupoold cannot count DRA devices", "array")}

    def __attrs_post_init__(self) -> None:
        limits = self.limits or {}
        faults = [("limits", name, _fault(name, each)) for name, each in limits.items()]
        for name in _ELASTIC:
            if name in limits and not amount(
                name, limits[name]
            ):  # which the kubelet takes for no limit
                faults.append(("limits", name, "must be above 0"))
        for name, each in (self.requests or {}).items():
            if not (name in limits and _fault(name, limits[name])):
                fault = _fault(name, each) or _request_fault(name, each, limits.get(name))
                faults.append(("requests", name, fault))
        for kind, name, fault in faults:
            if fault:
                raise Wrong(fault, f"{kind}.{as_member(name)}")
