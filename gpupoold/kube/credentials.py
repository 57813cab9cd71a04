"""Loads the API server's address, our credentials and our namespace."""

import asyncio
import base64
import math
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import attrs
from yarl import URL

from gpupoold.api import Json
from gpupoold.api.names import DEFAULT_NAMESPACE
from gpupoold.kube.exec_plugin import Issued, run_plugin
from gpupoold.kube.kubeconfig import Cluster, Kubeconfig, User
from gpupoold.kube.library import Configuration, config
from gpupoold.settings.address import is_host
from gpupoold.settings.errors import UserError
from gpupoold.settings.files import read_documents, read_text
from gpupoold.settings.proxy import proxy_for

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def own_namespace() -> str:
    return _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else DEFAULT_NAMESPACE


@attrs.frozen(repr=False)
class Access:
    """All that a request needs to reach the API server and be let in."""

    server: str
    server_name: str | None
    proxy: str | None
    authorization: str
    # The same object until a certificate changes, since aiohttp keeps connections by it.
    tls: ssl.SSLContext | bool
    anonymous: bool
    expires: float  # Unix time, if an exec plugin gave one


class Credentials:
    """Stays with the context that was named or current at first, so no token goes elsewhere."""

    def __init__(self, kubeconfig: Path | None, context: str | None = None) -> None:
        self._in_cluster = not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ
        if self._in_cluster and context:
            raise UserError(
                "--context needs --kubeconfig in a pod, whose service account has no contexts"
            )
        self._files = str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
        self._context: Any = context or None
        self._tls = lru_cache(maxsize=1)(_tls)

    async def load(self, timeout: float, *, interactive: bool = False) -> Access:
        """Reads the files, and runs any exec plugin, afresh at each call."""
        try:
            cluster, user = _service_account() if self._in_cluster else self._from_files()
            async with asyncio.timeout(timeout):
                issued = await run_plugin(user.exec, interactive=interactive) if user.exec else None
                provided = await _provided(user.auth_provider or {})
            return self.access(cluster, user, issued or Issued(), provided)
        except (UserError, TimeoutError) as error:
            cause = str(error) or f"the exec plugin or auth-provider took over {timeout:g}s"
            source = "the pod's service account" if self._in_cluster else self._files
            raise UserError(
                f"cannot load credentials from {source}: {cause}; name a file with --kubeconfig"
            ) from None

    def _from_files(self) -> tuple[Cluster, User]:
        named = (os.path.expanduser(each) for each in self._files.split(os.pathsep))  # noqa: PTH111
        paths = [Path(each).absolute() for each in named if os.path.exists(each)]  # noqa: PTH110
        if not paths:
            raise UserError("no such file")
        # An empty file is an empty kubeconfig.
        kubeconfig = Kubeconfig({path: next(iter(read_documents(path)), {}) for path in paths})
        if self._context is None:
            self._context = kubeconfig.current_context()
        return kubeconfig.select(self._context)

    def access(self, cluster: Cluster, user: User, issued: Issued, provided: str = "") -> Access:
        """What a plugin `issued` or an auth-provider `provided` wins over what `user` holds."""
        server = cluster.server.rstrip("/")
        authorization = provided or _authorization(user, issued)
        if not re.fullmatch("[ -~]*", authorization):
            raise UserError("the token must be one line of ASCII")
        if cluster.tls_server_name and not is_host(cluster.tls_server_name):
            raise UserError("tls-server-name must be a host's name")
        cert, secure = "", _url(server, has_token=bool(authorization)).scheme == "https"
        if secure:
            ca = _pem(cluster, "certificate-authority")
            cert = issued.client_certificate_data or _pem(user, "client-certificate")
            key = issued.client_key_data or _pem(user, "client-key")
            tls = self._tls(ca, cert, key, verify=not cluster.insecure_skip_tls_verify)
        expires = issued.expiration_timestamp
        return Access(
            server=server,
            server_name=(cluster.tls_server_name or None) if secure else None,
            proxy=cluster.proxy_url or proxy_for(server),
            authorization=authorization,
            tls=tls if secure else True,
            anonymous=not (authorization or cert),
            expires=expires.timestamp() if expires else math.inf,
        )


def _service_account() -> tuple[Cluster, User]:
    found = Configuration()
    try:
        config.load_incluster_config(found, try_refresh_token=False)
    except (config.ConfigException, OSError) as error:
        raise UserError(str(error).rstrip(".")) from None
    token = found.api_key["BearerToken"].removeprefix("Bearer ")
    return Cluster(str(found.host), certificate_authority=found.ssl_ca_cert), User(token=token)


async def _provided(provider: Json) -> str:
    """The Authorization header from an `auth-provider`, which exec plugins have replaced."""
    if provider.get("name") not in ("gcp", "oidc"):
        return ""
    alone = {
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": ""}}],
        "users": [{"name": "it", "user": {"auth-provider": provider}}],
    }
    found = Configuration()
    try:
        await config.load_kube_config_from_dict(alone, "it", found)
    except Exception as error:  # the loader raises whatever its parts do
        safe = isinstance(error, config.ConfigException)
        cause = str(error) if safe else type(error).__name__
        raise UserError(f"the auth-provider gave no token: {cause}") from None
    return str(found.api_key["BearerToken"])


def _authorization(user: User, issued: Issued) -> str:
    if user.exec:
        token = issued.token
    elif user.token is None and user.token_file:
        token = _filled(user.token_file)
    else:
        token = "" if user.token is None else str(user.token)
    if token := (token or "").strip():
        return f"Bearer {token}"
    if user.exec or user.username is None or user.password is None:
        return ""
    return f"Basic {base64.b64encode(f'{user.username}:{user.password}'.encode()).decode()}"


def _url(text: str, *, has_token: bool) -> URL:
    with suppress(ValueError):
        url = URL(text)
        if (
            url.scheme in ("http", "https")
            and is_host(url.raw_host or "")
            and not (has_token and url.user)
        ):
            return url
    raise UserError("server must be a URL such as https://HOST:6443")


def _filled(file: str) -> str:
    if not (text := read_text(Path(file))).strip():  # it may be half written
        raise UserError(f"{file}: is empty")
    return text


def _pem(entry: Cluster | User, field: str) -> str:
    """From `FIELD-data`, or else from the file that `FIELD` names."""
    attribute = field.replace("-", "_")
    if data := getattr(entry, f"{attribute}_data"):
        try:
            return base64.b64decode(data).decode(errors="replace")
        except ValueError:
            raise UserError(f"{field}-data is not base64") from None
    return _filled(file) if (file := getattr(entry, attribute)) else ""


def _tls(ca: str, cert: str, key: str, *, verify: bool) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cadata=ca.encode("ascii", "replace").decode() or None)
        if cert:
            with _piped(cert) as cert_file, _piped(key or cert) as key_file:
                context.load_cert_chain(cert_file, key_file, password="")
    except (OSError, ValueError) as error:
        raise UserError(f"the certificates cannot be used: {error}") from None
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


@contextmanager
def _piped(text: str) -> Iterator[str]:
    """A path from which `text` can be read once. `ssl` wants one, and no key may reach a disk."""
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb") as pipe:
            os.set_blocking(writer, False)  # raises for more than a pipe holds
            pipe.write(text.encode())
        yield f"/dev/fd/{reader}"
