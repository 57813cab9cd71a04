"""What is read from a kubeconfig, from the API server and from an engine's /metrics."""

import base64
import json
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import msgspec
import structlog
import trustme
from hypothesis import example, given
from hypothesis import strategies as st

from gpupoold.borrower.scripts.await_idle import shows_load
from gpupoold.controller.informers import Informers
from gpupoold.controller.remote.syncer import _unix_time
from gpupoold.engines.gauges import read_load
from gpupoold.engines.vllm import VLLM
from gpupoold.kube.client import ApiError, read_refusal
from gpupoold.kube.credentials import Credentials
from gpupoold.kube.exec_plugin import Issued, read_issued
from gpupoold.kube.kubeconfig import Kubeconfig
from gpupoold.kube.nesting import decode_shallow
from gpupoold.kube.wire import Lines, WatchEvent
from gpupoold.settings.errors import UserError
from gpupoold.settings.units import format_time
from tests.support import tenant
from tests.support.fuzz import ODD_TEXTS, damaged, edited, edited_text, encoded, json_values
from tests.support.world import World

_LEAF = trustme.CA().issue_cert("a.test")
CERT, KEY = _LEAF.cert_chain_pems[0].bytes(), _LEAF.private_key_pem.bytes()
CLUSTER = {
    "server": "https://127.0.0.1:6443",
    "certificate-authority-data": base64.b64encode(CERT).decode(),
    "insecure-skip-tls-verify": False,
    "tls-server-name": "a",
    "proxy-url": "http://me:s3cret@127.0.0.1:1",
}
USERS = (
    {"token": "s3cret", "username": "me", "password": "s3cret"},
    {"client-certificate-data": base64.b64encode(CERT + KEY).decode()},
    {"exec": {"apiVersion": "v1", "command": "a", "env": [{"name": "A", "value": "s3cret"}]}},
)
KUBECONFIGS = [
    {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": CLUSTER}],
        "users": [{"name": "a", "user": user}],
    }
    for user in USERS
]
ISSUED = {
    "apiVersion": "v1",
    "status": {
        "token": "s3cret",
        "clientCertificateData": CERT.decode(),
        "clientKeyData": KEY.decode(),
        "expirationTimestamp": "2027-03-01T00:00:00Z",
    },
}
STATUS = {"kind": "Status", "code": 429, "message": "slow down", "details": {"causes": [{}]}}
PAGE = b'# HELP a\nvllm:num_requests_running{a="b} 1"} 0.0\nvllm:num_requests_waiting 0 17\nb 1\n'


@given(damaged(KUBECONFIGS), encoded(ISSUED))
def test_a_kubeconfig_and_its_plugin_give_access_or_a_line_without_secrets(document, output):
    try:
        kubeconfig = Kubeconfig({Path("config"): document})
        cluster, user = kubeconfig.select(kubeconfig.current_context())
        issued = read_issued(output, user.exec.api_version) if user.exec else Issued()
        access = Credentials(None).access(cluster, user, issued)
    except UserError as error:
        assert str(error).isprintable() and len(str(error)) < 500
        assert "s3cret" not in str(error) and KEY.decode()[40:60] not in str(error)
    else:
        assert access.authorization.isascii() and access.authorization.isprintable()
        assert access.server.lower().startswith("http") and "s3cret" not in repr(access)


@given(encoded(STATUS), st.sampled_from(ODD_TEXTS), st.lists(st.integers(0, 200), max_size=5))
def test_any_reply_gives_a_short_error_and_the_same_lines_however_it_is_cut(body, wait, cuts):
    error = read_refusal(429, "Too Many Requests", body, wait)
    assert error.status == 429 and 0 <= error.retry_after <= 60
    assert 0 < len(str(error).encode()) < 20_000

    stream, lines = body.replace(b",", b"\n"), Lines()
    chunks = (stream[start:end] for start, end in pairwise([0, *sorted(cuts), None]))
    found = [line for chunk in chunks for line in lines.feed(chunk)]
    assert found == [line for line in stream.split(b"\n")[:-1] if line.strip()]


EVENTS = (
    {"type": "ADDED", "object": tenant("a", 1) | {"metadata": {"name": "a", "uid": "a"}}},
    {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "7"}}},
    {"type": "ERROR", "object": STATUS},
)


@given(st.one_of(*map(encoded, EVENTS)))
def test_a_watch_line_is_applied_or_breaks_only_the_watch(line):
    world = World(a=4)
    pods = Informers(None, world.core).pods
    with structlog.testing.capture_logs(), suppress(ApiError, msgspec.DecodeError, UnicodeError):
        assert isinstance(pods._apply_event(line), str)
    world.think()


@given(json_values, edited_text(['"]}\\"']), st.sampled_from([90, 990, 10_000]))
def test_deep_nesting_hides_nothing_that_lies_beside_it(value, text, depth):
    kind = text.encode(errors="replace").decode()
    deep = '[{"a":' * (depth // 2) + json.dumps([kind, value]) + "}]" * (depth // 2)
    line = f'{{"a": {deep}, "type": {json.dumps(kind)}, "b": {deep}, "object": [1]}}'
    event = decode_shallow(line.encode(), WatchEvent)
    assert (event.type, bytes(event.object)) == (kind, b"[1]")


@given(edited_text(["2027-03-01T00:00:00Z", "9999-12-31T23:59:59-23:59"]))
def test_a_stored_sync_time_is_none_or_can_be_stored_again(text):
    if (at := _unix_time(text)) is not None:
        assert format_time(min(at, 2e9)) >= "1970"  # the syncer takes a later time as now


@given(edited([PAGE]))
@example(PAGE.replace(b' 1"}', b" \x00"))
def test_an_engines_load_is_bounded_and_no_request_is_missed(page):
    load = read_load(page + b"\nvllm:num_requests_waiting 1", VLLM.load_gauges)
    assert load is None or 1 <= load <= 1e18
    with suppress(ValueError, IndexError):  # the hook then lets the engine stop
        gauges = b"vllm:num_requests_running", b"vllm:num_requests_waiting"
        assert shows_load([*page.split(b"\n"), b"vllm:num_requests_waiting 1"], gauges)
