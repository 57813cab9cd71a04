import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupoold.gateway.errors import UpstreamError
from gpupoold.gateway.protocols.sse import MAX_EVENT, EventParser

PIECES = [
    b"data:",
    b"data: ",
    b"data",
    b":",
    b" ",
    b"\r",
    b"\n",
    b"\r\n",
    b"id: 1",
    b"\xef\xbb\xbf",
]
noise = st.lists(st.sampled_from(PIECES) | st.binary(max_size=4), max_size=40).map(b"".join)
cuts = st.lists(st.integers(0, 200), max_size=12)


def parse(stream, cuts=()):
    parser, edges = EventParser(), [0, *sorted(cuts), None]
    return [event for a, b in pairwise(edges) for event in parser.feed(stream[a:b])]


def by_the_standard(stream):
    """The HTML standard's rules, applied to the whole stream at once."""
    events, data = [], []
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(b"\xef\xbb\xbf"))[:-1]:
        name, _, value = line.partition(b":")
        if name == b"data":
            data.append(value.removeprefix(b" "))
        elif not line and data:
            events.append(b"\n".join(data))
            data = []
    return events


@pytest.mark.parametrize(
    ("stream", "events"),
    [
        (b"data: a\n\ndata:b\r\n\r\ndata:  c\r\r", [b"a", b"b", b" c"]),
        (b": ping\n\nevent: x\nid: 1\ndata: a\ndata: b\n\n", [b"a\nb"]),
        (b"\xef\xbb\xbfdata: a\n\n", [b"a"]),
        ("data: a\u2028b\x85c\x0c\n\n".encode(), ["a\u2028b\x85c\x0c".encode()]),
        (b'data: a\n\ndata: {"cut": "\xe6\x97', [b"a"]),
        (b"data: whole but not ended\n", []),
    ],
)
def test_only_whole_events_come_out_however_the_bytes_arrive(stream, events):
    assert parse(stream) == parse(stream, range(len(stream))) == events


@given(noise, cuts)
def test_any_bytes_in_any_pieces_are_read_as_the_standard_says(stream, cuts):
    assert parse(stream, cuts) == by_the_standard(stream)


@given(
    st.lists(st.text().map(lambda text: text.encode().replace(b"\r", b"")), max_size=5),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    cuts,
)
def test_events_survive_being_written_and_read(events, newline, cuts):
    stream = b"".join(
        b"".join(b"data: " + line + newline for line in event.split(b"\n")) + newline
        for event in events
    )
    assert parse(stream, cuts) == events


@pytest.mark.parametrize("piece", [b"x" * 65536, b"data: " + b"x" * 65536 + b"\n"])
def test_an_endless_event_is_not_kept(piece):
    parser = EventParser()
    with pytest.raises(UpstreamError, match="too large"):
        for _ in range(MAX_EVENT // 65536 + 1):
            parser.feed(piece)
