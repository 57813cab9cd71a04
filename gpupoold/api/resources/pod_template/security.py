"""Security contexts, which only a pool's template has."""

from typing import Annotated, ClassVar, Literal

import attrs

from gpupoold.api.resources.pod_template.values import Word
from gpupoold.api.schema.fields import Field, Rule, Strict

_Id = Annotated[int, Field(minimum=0, maximum=2**31 - 1)]
_Names = Annotated[tuple[Word, ...] | None, Field(max_size=64)]


@attrs.frozen
class Profile(Strict):
    type: Annotated[Literal["RuntimeDefault", "Localhost", "Unconfined"], "Which profile."]
    localhost_profile: Annotated[Word | None, "For Localhost: its name on the node."] = None

    RULES: ClassVar = (
        Rule(
            "must be set for type Localhost, and for no other",
            lambda self: (self["type"] == "Localhost") == ("localhostProfile" in self),
            field="localhostProfile",
        ),
    )


@attrs.frozen
class SELinux(Strict):
    user: Annotated[Word | None, "The label's user."] = None
    role: Annotated[Word | None, "The label's role."] = None
    type: Annotated[Word | None, "The label's type."] = None
    level: Annotated[Word | None, "The label's level."] = None


@attrs.frozen
class Capabilities(Strict):
    add: Annotated[_Names, "Those to add, such as IPC_LOCK."] = None
    drop: Annotated[_Names, "Those to drop. Default: ALL."] = None


@attrs.frozen
class _Context(Strict):
    run_as_user: Annotated[_Id | None, "The UID."] = None
    run_as_group: Annotated[_Id | None, "The GID."] = None
    run_as_non_root: Annotated[bool | None, "Default: true, unless runAsUser is 0."] = None
    seccomp_profile: Annotated[Profile | None, "Default: RuntimeDefault."] = None
    app_armor_profile: Annotated[Profile | None, "The AppArmor profile."] = None
    se_linux_options: Annotated[SELinux | None, "The SELinux label."] = None


@attrs.frozen
class PodSecurityContext(_Context):
    fs_group: Annotated[_Id | None, "The group that is given the volumes."] = None
    fs_group_change_policy: Annotated[
        Literal["Always", "OnRootMismatch"] | None, "When the volumes are given to it."
    ] = None
    supplemental_groups: Annotated[tuple[_Id, ...] | None, "More GIDs.", Field(max_size=64)] = None


@attrs.frozen
class SecurityContext(_Context):
    capabilities: Annotated[Capabilities | None, "Linux capabilities."] = None
    privileged: Annotated[bool | None, "Gives it the node, and every GPU there."] = None
    allow_privilege_escalation: Annotated[
        bool | None, "Default: false, unless it is privileged or has SYS_ADMIN."
    ] = None
    read_only_root_filesystem: Annotated[bool | None, "Default: false."] = None

    RULES: ClassVar = (
        Rule(
            "cannot be false beside privileged or CAP_SYS_ADMIN",
            lambda self: (
                self.get("allowPrivilegeEscalation", True)
                or not (
                    self.get("privileged")
                    or "CAP_SYS_ADMIN" in (self.get("capabilities", {}).get("add") or ())
                )
            ),
            field="allowPrivilegeEscalation",
        ),
    )
