"""Gives a pod the cluster's registry, pull secrets, proxy and certificate authorities.

The chart's `_network.tpl` does the same for gpupoold's own pods.
"""

from gpupoold.api import Json
from gpupoold.api.borrower_settings import BorrowerSettings, CaBundle, Proxy

# An engine may call itself at the address that it listens on.
_DIRECT = ("localhost", "127.0.0.1", "::1", "0.0.0.0", ".svc", ".cluster.local")
_CA_VOLUME, _CA_FOLDER, _CA_FILE = "gpupoold-ca", "/etc/gpupoold/ca", "ca.crt"
_CA_VARIABLES = (
    "SSL_CERT_FILE",  # OpenSSL, httpx and hf_xet
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "AWS_CA_BUNDLE",  # boto3 and the Run:ai Model Streamer
)


def add_network_settings(spec: Json, settings: BorrowerSettings) -> None:
    """Call this last: it covers every container, and keeps whatever one already sets."""
    for name in settings.image_pull_secrets:
        _add(spec, "imagePullSecrets", {"name": name})
    for source in (each["image"] for each in spec.get("volumes", ()) if "image" in each):
        source["reference"] = _mirrored(source["reference"], settings.image_registry)
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        container["image"] = _mirrored(container["image"], settings.image_registry)
        _add_proxy(container, settings.proxy)
        if settings.ca_bundle:
            _add_ca_bundle(spec, container, settings.ca_bundle)


def _mirrored(image: str, registry: str | None) -> str:
    # This is how container runtimes tell a host from the first part of a name on Docker Hub.
    first, slash, _ = image.partition("/")
    names_registry = slash and (first == "localhost" or "." in first or ":" in first)
    return f"{registry}/{image}" if registry and not names_registry else image


def _add_proxy(container: Json, proxy: Proxy) -> None:
    if proxy.secret:
        variables = {
            "HTTP_PROXY": _from_secret(proxy.secret, "HTTP_PROXY", optional=True),
            "HTTPS_PROXY": _from_secret(proxy.secret, "HTTPS_PROXY"),
        }
    else:
        urls = {"HTTP_PROXY": proxy.http_proxy, "HTTPS_PROXY": proxy.https_proxy}
        variables = {name: {"value": url} for name, url in urls.items() if url}
    if not variables:
        return
    theirs = {each["name"].upper() for each in container.get("env", ())}
    itself = ["$(POD_IP)"] if "POD_IP" in theirs else []
    variables["NO_PROXY"] = {"value": ",".join([*_DIRECT, *itself, *proxy.no_proxy])}
    for name, source in variables.items():
        # Programs differ in which case they prefer, so ours in one could beat theirs in the other.
        if name not in theirs:
            _add(container, "env", {"name": name, **source})
            _add(container, "env", {"name": name.lower(), **source})


def _from_secret(name: str, key: str, **options: bool) -> Json:
    return {"valueFrom": {"secretKeyRef": {"name": name, "key": key, **options}}}


def _add_ca_bundle(spec: Json, container: Json, bundle: CaBundle) -> None:
    source = {"name": bundle.config_map, "items": [{"key": bundle.key, "path": _CA_FILE}]}
    _add(spec, "volumes", {"name": _CA_VOLUME, "configMap": source})
    mount = {"name": _CA_VOLUME, "mountPath": _CA_FOLDER, "readOnly": True}
    _add(container, "volumeMounts", mount, key="mountPath")
    for name in _CA_VARIABLES:
        _add(container, "env", {"name": name, "value": f"{_CA_FOLDER}/{_CA_FILE}"})


def _add(parent: Json, field: str, item: Json, key: str = "name") -> None:
    """Makes a new list, since containers may share the old one."""
    items = parent.get(field, ())
    if all(each[key] != item[key] for each in items):
        parent[field] = [*items, item]
