import gzip
import json
import random
from itertools import groupby

import pytest
from hypothesis import given

from gpupoold.batch import input_file
from gpupoold.batch.input_file import InputFile, Line, read_body
from tests.batch.rig import CHAT_URL, jsonl, request, requests
from tests.gateway.rig import MODEL
from tests.support.fuzz import edited

LINES = [request("a", "夜\u2028\x85"), request("é", "two\nlines")]
CLEAN = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in LINES).encode()
BOM = b"\xef\xbb\xbf"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(data):
        read.path.write_bytes(data)
        return list(InputFile(read.path, CHAT_URL, {MODEL}).read())

    read.path = tmp_path_factory.mktemp("input") / "in.jsonl"
    return read


@pytest.mark.parametrize(
    ("data", "numbers"),
    [
        (CLEAN, [1, 2]),
        (CLEAN.rstrip(), [1, 2]),
        (BOM + CLEAN.replace(b"\n", b"\r\n"), [1, 2]),
        (CLEAN.replace(b"\n", b"\r"), [1, 2]),
        (CLEAN.replace(b"\n", b"\n" + BOM), [1, 2]),
        (BOM + b"\r\n \t\n  " + CLEAN.replace(b"\n", b" \n\n"), [3, 5]),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, data, numbers):
    lines = read(data)
    assert [(each.number, each.custom_id) for each in lines] == [*zip(numbers, "aé", strict=True)]
    bodies = [json.loads(bytes(read_body(read.path, each))) for each in lines]
    assert bodies == [each["body"] for each in LINES]


def changed(**fields):
    return jsonl([{k: v for k, v in (request("secret") | fields).items() if v is not ...}])


@pytest.mark.parametrize(
    ("data", "code", "param", "words"),
    [
        (b'{"custom_id": "a",\n', "invalid_json_line", None, "not one whole JSON object"),
        (changed().rstrip() * 2, "invalid_json_line", None, "trailing characters"),
        (b"[" + changed().rstrip() + b"]", "invalid_json_line", None, "no list around them"),
        (changed().replace(b"secret", b"caf\xe9"), "invalid_json_line", None, "as UTF-8"),
        (changed().decode().encode("utf-16"), "invalid_json_line", None, "as UTF-8"),
        (changed().decode().encode("utf-16-le"), "invalid_json_line", None, "as UTF-8"),
        (gzip.compress(changed(), mtime=0), "invalid_json_line", None, "do not compress"),
        (b'{"x":' + b"[" * 100_000, "invalid_json_line", None, "nested too deeply"),
        (changed(custom_id=...), "invalid_request", "custom_id", "missing"),
        (changed(custom_id=7), "invalid_request", "custom_id", "Expected `str`, got `int`"),
        (changed(custom_id=""), "invalid_custom_id", "custom_id", "from 1 to 512"),
        (changed(custom_id="é" * 257), "invalid_custom_id", "custom_id", "from 1 to 512"),
        (changed(method="GET"), "invalid_method", "method", "POST"),
        (changed(url="/v1/files"), "invalid_url", "url", "one of"),
        (changed(url="/v1/embeddings"), "mismatched_endpoint", "url", CHAT_URL),
        (changed(body={}), "invalid_request", "body.model", "missing"),
        (changed(body={"model": "x\n" * 99}), "model_not_found", "body.model", "'x\\nx"),
        (
            changed(body={"model": MODEL, "stream": True}),
            "invalid_request",
            "body.stream",
            "stream",
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_line_is_named_with_its_cause_and_its_prompt_is_not(read, data, code, param, words):
    problem = read(jsonl(requests(2)) + b"\n" + data)[2]
    assert (problem.line, problem.code, problem.param) == (4, code, param)
    assert words in problem.message and "secret" not in problem.message


@pytest.mark.parametrize(
    ("limit", "value", "code", "line"),
    [
        ("MAX_REQUESTS", 2, "too_many_requests", 4),
        ("_MAX_LINES", 2, "too_many_requests", 3),
        ("MAX_LINE", 50, "line_too_long", 2),
    ],
)
def test_reading_stops_at_a_limit(read, monkeypatch, limit, value, code, line):
    monkeypatch.setattr(input_file, limit, value)
    last = read(b"\n" + jsonl(requests(9)))[-1]
    assert (last.code, last.line) == (code, line)


def test_a_file_of_blank_lines_is_empty(read):
    assert [each.code for each in read(BOM + b"\r\n\n")] == ["empty_file"]


@given(data=edited([CLEAN]))
def test_whatever_is_accepted_can_be_read_again(read, data):
    items = read(data)
    assert items
    for each in items:
        assert not isinstance(each, Line) or b"model" in bytes(read_body(read.path, each))


def test_the_order_brings_together_what_begins_alike_at_every_depth(read):
    starts = [(system, document) for system in "AB" for document in "cdef" for _ in range(5)]
    random.Random(1).shuffle(starts)
    lines = [
        request(f"{s}{d}{n}", s * 300 + d * 2000 + f"{n}? " * n) for n, (s, d) in enumerate(starts)
    ]
    order = [each.custom_id for each in sorted(read(jsonl(lines)))]
    assert [len([*groupby(each[:depth] for each in order)]) for depth in (1, 2)] == [2, 8]
