"""Finds a context's cluster and user in kubeconfig files. No error quotes a secret.

kubernetes-asyncio's reader has no limits, quotes whole entries in its errors, and leaves private
keys in temporary files.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpupoold.api import Json
from gpupoold.kube.exec_plugin import ExecPlugin
from gpupoold.settings.errors import UserError

T = TypeVar("T")

_Name = str | int | float | bool | None  # a name may have no quotes
_LISTED = 100  # contexts, in an error
_FILES = ("certificate_authority", "token_file", "client_certificate", "client_key")


class Cluster(msgspec.Struct, rename="kebab"):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool | None = None
    tls_server_name: str | None = None
    proxy_url: str | None = None


class User(msgspec.Struct, rename="kebab"):
    auth_provider: Json | None = None
    exec: ExecPlugin | None = None
    token: str | int | None = None
    token_file: str | None = msgspec.field(default=None, name="tokenFile")
    username: str | int | None = None
    password: str | int | None = None
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None


class _Context(msgspec.Struct):
    cluster: _Name
    user: _Name = None


class _File(msgspec.Struct, rename="kebab"):
    current_context: _Name = None
    # Entries stay raw, so that a fault in one that is not used does no harm.
    contexts: list[Json] | None = None
    clusters: list[Json] | None = None
    users: list[Json] | None = None


class Kubeconfig:
    """Where several files set the same thing the first wins, as with kubectl."""

    def __init__(self, documents: Mapping[Path, Any]) -> None:
        self._files = {path: _convert(each, _File, path.name) for path, each in documents.items()}

    def current_context(self) -> _Name:
        names = (file.current_context for file in self._files.values())
        if (name := next((each for each in names if each not in (None, "")), None)) is None:
            raise UserError(f"no current-context is set, nor --context ({self._known_contexts()})")
        return name

    def select(self, name: _Name) -> tuple[Cluster, User]:
        """The files that they name are given as absolute paths."""
        if not (context := self._find("context", name, _Context)):
            raise UserError(f"there is no context {name!r:.253} ({self._known_contexts()})")
        if not (cluster := self._find("cluster", context.cluster, Cluster)):
            raise UserError(f"there is no cluster {context.cluster!r:.64}")
        return cluster, self._find("user", context.user, User) or User()

    def _known_contexts(self) -> str:
        entries = (each for file in self._files.values() for each in file.contexts or ())
        names = sorted({str(each["name"]) for each in entries if "name" in each})
        listed = ", ".join(f"{name!r:.253}" for name in names[:_LISTED])
        more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        return f"the contexts are {listed}{more}" if names else "there are no contexts"

    def _find(self, kind: str, name: _Name, cls: type[T]) -> T | None:
        for path, file in self._files.items():
            for entry in getattr(file, f"{kind}s") or ():
                if str(entry.get("name")) == str(name):  # --context is always text
                    if kind not in entry:
                        raise UserError(f"the entry {name!r:.64} of {kind}s has no {kind}")
                    found = _convert(entry[kind], cls, f"{kind} {name!r:.64}")
                    for key in _FILES:
                        if relative := getattr(found, key, None):
                            setattr(found, key, str(path.parent / relative))
                    return found
        return None


def _convert(data: Any, cls: type[T], what: str) -> T:
    try:
        return msgspec.convert(data, cls)
    except msgspec.ValidationError as error:  # it names the field and the types
        raise UserError(f"{what}: {error}") from None
