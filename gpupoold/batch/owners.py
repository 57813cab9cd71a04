"""Whose files and batches a caller makes, and whose it may see."""

from collections.abc import Mapping
from typing import NamedTuple

from gpupoold.batch.records import Submitter
from gpupoold.gateway.auth.authenticator import Caller
from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.settings import Team
from gpupoold.gateway.teams.membership import DEFAULT, member_of


class Access(NamedTuple):
    submitter: Submitter
    sees: tuple[str, ...]  # owners


def access_of(teams: Mapping[str, Team], caller: Caller) -> Access:
    """An owner is named by what the caller shows, so it stays the same as teams come and go."""
    member = member_of(teams, caller)
    is_listed = member.label != DEFAULT
    personal = [f"subject:{caller.subject}"] if caller.subject else []
    claimed: tuple[str, ...] | None
    if caller.claimed is None:
        claimed, owners = None, [f"key:{caller.name}"]
    elif is_listed or len(caller.claimed) == 1:
        claimed, owners = (member.name,), [f"claim:{member.name}", *personal]
    elif personal:  # or everyone who is in no team would see the same files
        claimed, owners = (), personal
    else:
        raise RequestError(403, "no_owner", "The token names neither one team nor a subject.")
    if is_listed and not member.team.only:
        owners += f"key:{member.name}", f"claim:{member.name}"
    return Access(Submitter(owners[0], member.label, caller.name, claimed), tuple(owners))
