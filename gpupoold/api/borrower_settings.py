"""`operator.borrowers` in the settings: how this cluster's pods reach images and weights."""

from typing import Annotated, ClassVar

import attrs

from gpupoold.api.schema.fields import Field, ObjectName, Rule, exclusive

_Registry = Annotated[
    str,
    Field(
        # Without a dot or a port, a node would take it for a name on Docker Hub.
        pattern=r"((localhost|[-A-Za-z0-9]+\.[-A-Za-z0-9.]+|\[[0-9a-fA-F:]+\])(:[0-9]+)?"
        r"|[-A-Za-z0-9]+:[0-9]+)(/[a-z0-9][-a-z0-9._]*)*",
        expects="a host with a dot or a port, and any path, such as registry.example.com/mirror",
        secret=True,  # it may have been given with a password
    ),
]
_ProxyUrl = Annotated[
    str,
    Field(
        pattern=r"https?://[-A-Za-z0-9._:\[\]]+/?",
        expects="a URL such as http://proxy.example.com:3128. One with a password goes in `secret`",
        secret=True,
    ),
]
_Host = Annotated[
    str,
    Field(pattern=r"[-A-Za-z0-9._:/*\[\]]+", expects="one host, domain, address or address range"),
]
_Key = Annotated[
    str, Field(pattern="[-A-Za-z0-9._]+", expects="a key of letters, digits, -, _ and .")
]


@attrs.frozen
class Proxy:
    http_proxy: _ProxyUrl | None = None
    https_proxy: _ProxyUrl | None = None
    secret: ObjectName | None = None  # with the key HTTPS_PROXY, and optionally HTTP_PROXY
    no_proxy: tuple[_Host, ...] = ()

    RULES: ClassVar[tuple[Rule, ...]] = (
        exclusive("httpProxy", "secret"),
        exclusive("httpsProxy", "secret"),
    )


@attrs.frozen
class CaBundle:
    config_map: ObjectName
    key: _Key = "ca.crt"


@attrs.frozen
class BorrowerSettings:
    """These are no part of a revision, so a change reaches only new borrowers."""

    image_registry: _Registry | None = None
    image_pull_secrets: tuple[ObjectName, ...] = ()
    proxy: Proxy = Proxy()
    ca_bundle: CaBundle | None = None
