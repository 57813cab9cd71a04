"""What a command takes from its arguments and its environment, and what it prints."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from unittest import mock

import click
from hypothesis import example, given
from hypothesis import strategies as st

from gpupoold.api.moment import Moment
from gpupoold.cli import explain, layout, remote_options
from gpupoold.settings.errors import UserError
from gpupoold.settings.proxy import proxy_for
from tests.support.fuzz import damaged, edited_text

URLS = ["https://hub.example.com:8443/a", "http://127.0.0.1:80", "https://[fd00::1]", "https://é.a"]
PROXY = "http://me:s3cret@proxy.example:3128"


@example("https://a..b", "")
@given(edited_text(URLS), edited_text(["10.0.0.0/8, .example.com,*.a:8443,fd00::/8"]))
def test_a_hubs_url_is_refused_or_can_be_dialled(text, no_proxy):
    try:
        url = remote_options._address(text)
    except UserError:
        return
    assert url.raw_host.encode("idna") and 0 <= url.port < 65536  # as the socket will take them
    variables = {"HTTPS_PROXY": PROXY, "NO_PROXY": no_proxy.replace("\0", "")}
    with mock.patch.dict(os.environ, variables, clear=True):
        proxy = proxy_for(str(url))
    assert proxy in (PROXY, None) and (url.scheme == "https" or not proxy)


@given(st.lists(edited_text(["pool", "gpupools.gpu.getlilac.com/a", "ns/a"]), max_size=3))
def test_explain_takes_a_subject_from_what_was_typed_or_shows_its_usage(words):
    with suppress(click.UsageError):
        kind, name = explain._parse(tuple(words))
        assert kind in (None, "pool", "node", "workload", "tenant")
        assert "/".join(words).endswith(name)


@given(edited_text(["out of memory"]), damaged([{"a": "b", "c": [1]}]))
def test_no_text_from_the_cluster_reaches_the_terminal_raw(text, spec):
    facts = {"summary": text, "spec": spec, "on": [text], "pools": [{"name": text, "gpus": 1}]}
    assert all(line.isprintable() for line in layout.describe(facts))


@given(edited_text(["2027-03-01T22:00:00+02:00", "sat 2am Europe/Berlin", "tomorrow 9:30 UTC-5"]))
def test_a_typed_time_is_refused_in_our_own_words_or_is_an_instant(text):
    try:
        moment = Moment.parse(text)
    except ValueError as error:
        assert str(error).startswith(repr(text[:100]))
        return
    assert moment.resolve(datetime(2027, 1, 31, tzinfo=moment.zone or UTC)).timestamp() > 0
