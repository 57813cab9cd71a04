"""What a valid `spec.podTemplate` costs, that its author may not know."""

import posixpath
import re
from collections.abc import Iterator

from gpupoold.api import Json
from gpupoold.api.resources.pod_template import Template
from gpupoold.api.schema.convert import Problem

# Those that Pod Security's level baseline lets a container add.
_USUAL_CAPABILITIES = {
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD"),
    *("NET_BIND_SERVICE", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
}
_USUAL_SELINUX_TYPES = {f"container{kind}_t" for kind in ("", "_init", "_kvm", "_engine")}
_LEVEL = "needs the Pod Security level {} in the operator's namespace"
_DEAF = (
    "ignores SIGTERM as a container's first process, so a tenant would wait the whole grace "
    "period: use exec, or trap 'exit 0' TERM"
)


def advise_template(template: Template | None) -> Iterator[Problem]:
    spec = template.data.get("spec", {}) if template else {}
    for field, message in _advice(spec):
        yield Problem(f"spec.podTemplate.spec.{field}", message)


def _advice(spec: Json) -> Iterator[tuple[str, str]]:
    for index, volume in enumerate(spec.get("volumes", ())):
        for kind, level in (("hostPath", "privileged"), ("nfs", "baseline")):
            if kind in volume:
                yield f"volumes[{index}].{kind}", _LEVEL.format(level)
    contexts = {"securityContext": spec.get("securityContext", {})}
    for kind in ("containers", "initContainers"):
        for index, container in enumerate(spec.get(kind, ())):
            contexts[f"{kind}[{index}].securityContext"] = container.get("securityContext", {})
            if container.get("restartPolicy") and _ignores_sigterm(container):
                yield f"{kind}[{index}].command", _DEAF
    for field, context in contexts.items():
        if context.get("privileged"):
            yield f"{field}.privileged", "lets the container use every GPU of its node"
        if needed := _level(context):
            yield field, _LEVEL.format(needed)


def _level(context: Json) -> str | None:
    """The strictest level that admits it, unless that is restricted."""
    capabilities, label = context.get("capabilities", {}), context.get("seLinuxOptions", {})
    added = set(capabilities.get("add", ()))
    profiles = (context.get(each, {}).get("type") for each in ("seccompProfile", "appArmorProfile"))
    if (
        context.get("privileged")
        or added - _USUAL_CAPABILITIES
        or "Unconfined" in profiles
        or label.keys() & {"user", "role"}
        or label.get("type", "container_t") not in _USUAL_SELINUX_TYPES
    ):
        return "privileged"
    is_root = context.get("runAsUser") == 0 or context.get("runAsNonRoot") is False
    keeps = added - {"NET_BIND_SERVICE"} or "ALL" not in capabilities.get("drop", ["ALL"])
    return "baseline" if is_root or keeps or context.get("allowPrivilegeEscalation") else None


def _ignores_sigterm(container: Json) -> bool:
    """The kernel gives a first process no signal that it has no handler for."""
    program, *rest = container.get("command", [""])
    name, script = posixpath.basename(program), " ".join([*rest, *container.get("args", ())])
    if name in ("sh", "bash", "ash", "dash"):
        waits = re.search(r"\b(while|until|sleep|tail)\b", script)
        return bool(waits) and not re.search(r"\b(trap|exec(?!\s+(sleep|tail)\b))\b", script)
    return name in ("sleep", "tail")
