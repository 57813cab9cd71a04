"""Why an engine's default image cannot run on a kind of node. What is unknown is no objection."""

from collections.abc import Iterator

from gpupoold.api.resources.pool import PoolSpec
from gpupoold.api.resources.workload import WorkloadSpec
from gpupoold.api.start import Device
from gpupoold.borrower.template import engine_template, merged_templates
from gpupoold.engines import Engine, Needs
from gpupoold.engines.choice import engine_of
from gpupoold.policy.cards import CARDS, is_model, named_card, parse_capability
from gpupoold.policy.reasons import Cause, Why


def default_image_vendor(image: str, engine: Engine) -> str | None:
    """For whose cards it is the default, or a mirror of that under another registry."""
    path = "/" + image.partition("@")[0]
    mirrored = (vendor for vendor, default in engine.images.items() if path.endswith(f"/{default}"))
    return next(mirrored, None)


def image_objections(spec: WorkloadSpec, pool: PoolSpec, device: Device) -> Iterator[Cause]:
    engine = engine_of(spec)
    if not (vendor := default_image_vendor(spec.image, engine) if spec.image else device.vendor):
        return
    if vendor != device.vendor and device.vendor in engine.images:
        yield Why.IMAGE_FOR_OTHER_VENDOR(vendor, device.vendor)
    needs = engine.needs.get(vendor, Needs())
    built_for_it = any(is_model(device.product, model) for model in needs.models)
    if needs.models and device.product and not built_for_it:
        yield Why.IMAGE_FOR_OTHER_CARDS(", ".join(needs.models), device.product)
    if (capability := _capability(device)) and capability < needs.capability:
        yield Why.CARD_TOO_OLD_FOR_IMAGE(
            "{}.{}".format(*needs.capability), "{}.{}".format(*capability)
        )
    variable = engine.forward_compatibility
    if device.driver and device.driver < needs.driver and not _may_be_on(variable, spec, pool):
        remedy = f"set {variable}=1 in spec.env, " if variable else ""
        yield Why.DRIVER_TOO_OLD_FOR_IMAGE(needs.driver, device.driver, remedy)


def _capability(device: Device) -> tuple[int, int] | None:
    card = None if device.capability else named_card(device.product, CARDS)
    return parse_capability(card.compute_capability or "") if card else device.capability


def _may_be_on(name: str, spec: WorkloadSpec, pool: PoolSpec) -> bool:
    """A template's variable wins over spec.env, and its `valueFrom` may hold anything."""
    template = engine_template(merged_templates(pool.pod_template, spec.pod_template))
    values = {each.name: each.value for each in spec.env or ()}
    for each in template.get("env", ()):
        values[each["name"]] = "1" if "valueFrom" in each else each.get("value", "")
    return values.get(name, "").strip().lower() in ("1", "true")
