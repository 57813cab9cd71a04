import codecs
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupoold.settings.documents import Unreadable, parse_documents
from gpupoold.settings.errors import UserError
from gpupoold.settings.files import MAX_BYTES, read_documents

TEXT = "# café\na: 1\nnote: |\n  two\n  lines\n---\n---\nb:\t[é]\n"
DOCUMENTS = [{"a": 1, "note": "two\nlines\n"}, {"b": ["é"]}]
SAVED = {
    "clean": TEXT.encode(),
    "Notepad": codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
    "PowerShell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "carriage returns": TEXT.replace("\n", "\r").encode(),
    "two files joined": TEXT.replace("b:", "\ufeffb:").encode("utf-8-sig"),
    "JSON in a row": "\n".join(json.dumps(each, indent="\t") for each in DOCUMENTS).encode(),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "pool.yaml"


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_file_reads_the_same_however_it_was_saved(file, data):
    file.write_bytes(data)
    assert read_documents(file) == DOCUMENTS


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("18:00", "18:00"),
        ("2027-03-01", "2027-03-01"),
        ("y", True),
        ("Off", False),
        ("'no'", "no"),
        ("010", 8),
        ("08", 8.0),
        ("1_000", 1000),
        ("1e3", 1000.0),
        ("=", "="),
        ("1:30:00", "1:30:00"),
        ("1e999", "1e999"),
        pytest.param("9" * 5000, "9" * 5000, id="5000 digits"),
        ("!!python/name:os.system x", "x"),
        ("!!str 1", "1"),
        ("{on: ~}", {"true": None}),
    ],
)
def test_scalars_are_typed_as_kubectl_types_them(file, text, value):
    file.write_text(f"key: {text}")
    assert repr(read_documents(file)) == repr([{"key": value}])


def test_a_repeated_key_is_a_warning_and_the_last_wins(file):
    file.write_text("a: 1\nb: 2\na: 3\n")
    warnings = []
    assert read_documents(file, warnings.append) == [{"a": 3, "b": 2}]
    assert warnings == ["line 3: 'a' is set again; the last wins"]


def chain(first, link, length):
    """Anchors, each of which is `link` with the one before in place of `*`."""
    links = (f"a{n + 1}: &a{n + 1} {link.replace('*', f'*a{n} ')}\n" for n in range(length))
    return f"a0: &a0 {first}\n{''.join(links)}".encode()


def test_anchors_and_merge_keys_work(file):
    file.write_text("a: &a {x: 1, z: &z [2]}\nb: &b {<<: *a, x: 3}\nc: {<<: [*b, *a], w: *z}")
    b = {"x": 3, "z": [2]}
    assert read_documents(file) == [{"a": {"x": 1, "z": [2]}, "b": b, "c": b | {"w": [2]}}]


def test_an_alias_is_as_deep_as_its_own_value_and_no_deeper(file):
    file.write_text(f"- {'[' * 63}x{']' * 63}\n- &a [x]\n- {'[' * 62}*a {']' * 62}")
    ((written, _, aliased),) = read_documents(file)
    assert written == aliased


UNREADABLE = {
    "line 2: not valid YAML.*not tabs": b"a:\n\tb: s3cret",
    "no-break space": "a:\xa0s3cret\nb: 1".encode(),
    "Markdown fence": b"```yaml\na: 1\n```",
    "line 1: \\* begins an alias": b"a: *s3cret",
    "line 1: a key must be a word": b"a: {{ .Values.a }}",
    "line 2: save the file as UTF-8": "a: 1\nb: é".encode("cp1252"),
    "holds NUL bytes": "a: 1".encode("utf-16-le"),
    "nested more than 64 deep": b"[" * 200,
    "line 3: is nested more than 64 deep": chain("x", "[" * 60 + "*" + "]" * 60, 29),
    "line 2: is nested more than 64": chain(
        f"[&b {'[' * 40}{']' * 40}]", "[" * 40 + "*" + "]" * 40, 1
    ),
    "is nested more than 64 deep": b"{}" + b'{"a":' * 400 + b"1" + b"}" * 400,
    "aliases stand for more than 100000 values": chain("x", f"[{'*,' * 9}]", 20),
    "aliases stand for more": chain("{a: b}", f"{{<<: [{'*,' * 9}]}}", 20),
    "line 4: the file expands to more than 16 MiB": chain("s3cret" * 9000, f"[{'*,' * 9}]", 5),
    "line 3: the file expands": b"%TAG !a! " + b"x" * 10**6 + b"\n---\n[" + b"!a!b 1," * 20 + b"]",
    "more than 1000 %TAG directives": b"".join(b"%%TAG !a%d! x\n" % n for n in range(1001)),
    "more than 1000000 values": b'{}{"a":[' + b"1," * 10**6 + b"1]}",
    "line 1: an alias cannot be inside the value": b"&a [&b 1, *a]",
    "nan is not a number that JSON can hold": b'{}{"a": NaN}',
    "half of a surrogate pair": b'{"s3cret\\ud800": 1}',
    "larger than 8 MiB": b"#" * (MAX_BYTES + 1),
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_an_unreadable_file_is_named_with_the_cause_in_one_line_that_quotes_no_value(file, cause):
    file.write_bytes(UNREADABLE[cause])
    with pytest.raises(UserError, match=f"^.*pool.yaml: .*{cause}.*$") as raised:
        read_documents(file)
    assert "s3cret" not in str(raised.value)


def test_a_missing_file_is_named(file):
    with pytest.raises(UserError, match=r"pool\.yaml: cannot be read: No such file"):
        read_documents(file)


TOKENS = [*"\n -:[]{},'\"|>?#!%_\t\x85\x07", "a", "&a ", "*a", "<<: ", "---\n", "0x", ".inf", "1"]


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(TOKENS), max_size=12).map("".join))
def test_any_text_gives_plain_json_or_a_refusal(text):
    with suppress(Unreadable):
        documents = parse_documents(text, lambda _: None)
        assert json.loads(json.dumps(documents, allow_nan=False)) == documents
