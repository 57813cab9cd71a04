"""HTTPS_PROXY and NO_PROXY, as Kubernetes' own programs read them.

aiohttp's `trust_env` knows no address ranges, and also takes credentials from ~/.netrc.
"""

import ipaddress
import urllib.request
from contextlib import suppress
from urllib.parse import urlsplit

from gpupoold.settings.address import is_loopback


def proxy_for(url: str) -> str | None:
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    host = parts.hostname or ""
    direct = (entry.strip().lower() for entry in proxies.get("no", "").split(","))
    if is_loopback(host) or any(_covers(entry, host, parts.netloc) for entry in direct if entry):
        return None
    proxy = proxies.get(parts.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _covers(entry: str, host: str, with_port: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    domain = "." + entry.lstrip("*.")
    return entry == "*" or f".{host}".endswith(domain) or f".{with_port}".endswith(domain)
