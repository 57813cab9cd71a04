"""Hypothesis strategies that start from good input and damage it, so that it gets past the door."""

import copy
import json

from hypothesis import strategies as st

ODD_NUMBERS = (0, -1, 1, 7, 1000, 2**31 - 1, -(2**31), 2**63 - 1, 10**70, 0.5, 1e-9, 1e308)
ODD_TEXTS = (
    *("", " ", "0", "-1", "1.5", "1e70", "1e-70", "1e999999999", "nan", "inf", "9" * 5000),
    *("²", "٣", "1_0", "0x10", "8Ei", "1n", "true", "null", "{", "[" * 2000, "[{}]", "{}"),
    *("a\nb", "\x00", "\x1b[2J", "[/b]", "%s{0}", "../x", "a" * 70_000, "0001-01-01T00:00:00Z"),
)

scalars = (
    st.sampled_from(ODD_TEXTS)
    | st.sampled_from(ODD_NUMBERS)
    | st.sampled_from((None, True, False))
    | st.text(max_size=12)
    | st.integers()
)
json_values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=6), inner, max_size=3)
    ),
    max_leaves=5,
)


def _places(value):
    """Each (list or dict, index or key) within a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _of_same_type(value):
    if isinstance(value, bool):
        return st.booleans()
    if isinstance(value, str):
        return st.sampled_from(ODD_TEXTS) | st.text(max_size=12)
    if isinstance(value, int):
        return st.sampled_from([each for each in ODD_NUMBERS if isinstance(each, int)])
    if isinstance(value, list):
        return st.sampled_from((0, 2, 300)).map(lambda times: copy.deepcopy(value[:2]) * times)
    return st.just(type(value)())


@st.composite
def damaged(draw, documents, *, keep_types=False):
    """One of the JSON documents, with a few values removed or replaced.

    `keep_types` gives only what a server with a schema would let through.
    """
    document = copy.deepcopy(draw(st.sampled_from(documents)))
    for _ in range(draw(st.integers(0, 3))):
        if places := list(_places(document)):
            parent, key = places[draw(st.integers(0, len(places) - 1))]
            how = draw(st.integers(0, 5))
            if how == 5:
                del parent[key]
            elif keep_types or how < 3:
                parent[key] = draw(_of_same_type(parent[key]))
            else:
                parent[key] = draw(json_values)
    return document


@st.composite
def edited(draw, samples):
    """One of the byte strings, with a few stretches replaced or repeated."""
    data = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(0, 4))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.integers(0, 16))
        repeated = st.sampled_from((2, 100, 2000)).map(data[start:end].__mul__)
        new = draw(st.binary(max_size=8) | st.sampled_from(ODD_TEXTS).map(str.encode) | repeated)
        data = data[:start] + new + data[end:]
    return data


def edited_text(samples):
    """The same for text, decoded as an argument or a variable is."""
    data = edited([each.encode() for each in samples])
    return data.map(lambda each: each.decode(errors="surrogateescape"))


def encoded(document):
    """The document as JSON, with its values or its bytes damaged."""
    whole = damaged([document]).map(lambda each: json.dumps(each).encode())
    return whole | edited([json.dumps(document).encode()])
