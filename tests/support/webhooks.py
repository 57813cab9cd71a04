"""Real mutating webhooks on the creation of pods in our namespace."""

import base64
import json
import ssl
from contextlib import asynccontextmanager

import trustme
from aiohttp import web

from gpupoold.kube.client import ApiError
from gpupoold.net.serving import serving
from gpupoold.settings.address import Address
from tests.support import NAMESPACE, eventually, tenant


def _configuration(**client):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    hook = {
        "name": "rewrite.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": client,
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": NAMESPACE}},
        "rules": [rule | {"operations": ["CREATE"]}],
    }
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": "rewrite"},
        "webhooks": [hook],
    }


async def admitted(cluster):
    """What admission makes of a pod, or None if it refuses it."""
    path, probe = f"/api/v1/namespaces/{NAMESPACE}/pods", tenant("probe", 0, namespace=NAMESPACE)
    try:
        return await cluster.client.call("POST", path, probe, query={"dryRun": "All"})
    except ApiError:
        return None


@asynccontextmanager
async def webhook(cluster, patch, spares=None):
    """One that applies a JSON patch, but not to the pod named `spares`."""

    async def review(request):
        asked = await request.json()
        changes = [] if asked["request"].get("name", "") == spares else patch
        encoded = base64.b64encode(json.dumps(changes).encode()).decode()
        verdict = {"uid": asked["request"]["uid"], "allowed": True}
        verdict |= {"patchType": "JSONPatch", "patch": encoded}
        return web.json_response({**asked, "request": None, "response": verdict})

    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    app = web.Application()
    app.router.add_post("/", review)
    async with serving(app, Address("127.0.0.1", 0), "webhook", tls) as address:
        bundle = base64.b64encode(authority.cert_pem.bytes()).decode()
        configuration = _configuration(url=f"https://{address}/", caBundle=bundle)
        await cluster.create(configuration)

        async def is_in_force():
            return (await admitted(cluster) or {})["spec"].get("hostname")

        patch.append({"op": "add", "path": "/spec/hostname", "value": "rewritten"})
        await eventually(is_in_force)
        yield
        await cluster.delete(configuration)


@asynccontextmanager
async def webhook_that_is_down(cluster):
    port = cluster.plane.processes.reserve_port("127.0.0.1")
    configuration = await cluster.create(_configuration(url=f"https://127.0.0.1:{port}/"))
    await eventually(lambda: admitted(cluster), None)
    yield
    await cluster.delete(configuration)
