"""Which team a caller is in."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

import attrs

from gpupoold.gateway.auth.authenticator import Caller
from gpupoold.gateway.settings import Team

DEFAULT = "default"
_UNLIMITED = Team()


@attrs.frozen
class Member:
    name: str  # for the log
    label: str  # for metrics: only ever a name in the settings, or DEFAULT
    account: str  # whose count it adds to. Empty if there are no teams
    team: Team

    def may_use(self, model: str) -> bool:
        globs = self.team.models
        return globs is None or any(fnmatchcase(model, glob) for glob in globs)


def member_of(teams: Mapping[str, Team], caller: Caller) -> Member:
    kind, names = ("keys", (caller.name,)) if caller.claimed is None else ("tokens", caller.claimed)
    for name in names:
        if name != DEFAULT and (team := teams.get(name)) and team.only in (None, kind):
            return Member(name, name, f"team:{name}", team)
    # A list of groups does not say which of them is the caller's own.
    own = names[0] if len(names) == 1 else ""
    account = f"{kind}:{own}" if teams else ""
    return Member(own or caller.name, DEFAULT, account, teams.get(DEFAULT, _UNLIMITED))
