"""Passes on an event that is just more text, without decoding it.

The pattern is learned from an event that the general path has read, so it knows whatever fields
this engine sends. It leaves their values open, and so is compiled once for all of its streams.
"""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from msgspec import Raw

_MAX_SIZE = 2048  # bytes of an event to learn from
_MAX_VALUES = 48  # since compiling takes time
_MAX_KEPT = 16
_ASCII = rb"[ !#-\[\]-\x7f]"
# Only valid UTF-8 and whole escapes, so that the texts of several events can be decoded as one.
_OTHER = (
    rb'\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|[\xc2-\xdf][\x80-\xbf]'
    rb"|(?:\xe0[\xa0-\xbf]|[\xe1-\xec\xee\xef][\x80-\xbf]|\xed[\x80-\x9f]"
    rb"|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf])[\x80-\xbf]"
)
_TEXT = rb'(?!")%b*+(?:(?:%b)%b*+)*+' % (_ASCII, _OTHER, _ASCII)
_AFTER_NO_SPACE = (
    rb"(?<! )(?<!\\[fnrt])(?<!\\u....)(?<!\xc2[\x85\xa0])(?<!\xe2[\x80\x81].)"
    rb"(?<!\xe3\x80\x80)(?<!\xe1\x9a\x80)"
)
_COUNT = rb"(?:[1-9]\d{0,8}+|0)"
_NUMBER = rb"-?+(?:[1-9]\d{0,17}+|0)(?:\.\d{1,20}+)?+(?:[eE][-+]?+\d\d?+)?+"
_VALUE = re.compile(
    rb'(?P<same>"\w++":|""|true|false)'
    rb'|(?P<string>"(?:[^"\\]|\\.)++")|(?P<list>\[\d[\d,]*+\])|(?P<number>-?\d[-+.\deE]*+)|.',
    re.DOTALL,
)
_OPEN = {"string": b'"%b"' % _TEXT, "list": rb"\[%b(?:,%b)*+\]" % (_COUNT, _COUNT)}
_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode


class FastPath(NamedTuple):
    """`frame % match.groups()` is the client's event.

    The group `text` is still escaped. `ids` ends in its bracket, and with no ids it is one quote.
    """

    pattern: re.Pattern[bytes]
    frame: bytes


# The latest, by how they rewrite. Learning costs as much as passing on a hundred events.
_learned: defaultdict[object, deque[FastPath]] = defaultdict(lambda: deque(maxlen=_MAX_KEPT))


class _Builder:
    def __init__(self) -> None:
        self.pattern = [b"("]
        self.frame = [b"data: %b"]
        self.values = 0

    def same(self, text: bytes) -> None:
        self.pattern.append(re.escape(text))

    def like(self, value: Raw | bytes, number: bytes = _NUMBER) -> None:
        for token in _VALUE.finditer(value):
            if token.lastgroup in (None, "same"):
                self.same(token[0])
            else:
                self.pattern.append(_OPEN.get(token.lastgroup or "", number))
                self.values += 1

    def group(self, pattern: bytes) -> None:
        """One that the gateway reads, and that the client gets as part of another."""
        self.pattern.append(pattern)
        self.frame.append(b"%.0b")

    def leave(self) -> None:
        """The client does not get what follows, until `resume`."""
        self.pattern.append(b")")

    def resume(self, instead: bytes = b"") -> None:
        self.pattern.append(b"(")
        self.frame.append(instead.replace(b"%", b"%%") + b"%b")


def learn(
    data: bytes, changed: Mapping[str, Raw | None], *, hides_ids: bool, no_space: bool
) -> FastPath | None:
    """`data` is an event with the text of one choice. Its `changed` fields are replaced or dropped.

    With `no_space`, the pattern leaves out text that ends in white space.
    """
    if len(data) > _MAX_SIZE:
        return None
    if any(changed.values()):  # its frame is only for this stream
        return _learn(data, changed, hides_ids, no_space)
    kept = _learned[hides_ids, no_space, *changed]
    for known in kept:
        if known.pattern.fullmatch(data):
            return known
    if (new := _learn(data, changed, hides_ids, no_space)) and new.pattern.fullmatch(data):
        kept.appendleft(new)
    return new


def _learn(
    data: bytes, changed: Mapping[str, Raw | None], hides_ids: bool, no_space: bool
) -> FastPath | None:
    built = _Builder()
    for at, (name, value) in enumerate(_fields(data).items()):
        key, new = b'%b"%b":' % (b"," if at else b"{", name.encode()), changed.get(name)
        if name in changed:
            built.leave()
        built.same(key)
        if name == "choices":
            _choice(built, _items(value)[0], hides_ids, no_space)
        elif name == "object":  # which could say "error"
            built.same(bytes(value))
        else:
            built.like(value, _COUNT if name == "usage" else _NUMBER)
        if name in changed:
            built.resume(key + bytes(new) if new else b"")
    source = b"".join([*built.pattern, rb"\})"])
    if built.values > _MAX_VALUES or source.count(b"(?P<text>") != 1:
        return None
    return FastPath(re.compile(source), b"".join([*built.frame, b"\n\n"]))


def _choice(built: _Builder, choice: Raw, hides_ids: bool, no_space: bool) -> None:
    fields = _fields(choice)
    has_ids = bytes(fields.get("token_ids", b"")).startswith(b"[")
    found = False

    def add(fields: Mapping[str, Raw]) -> None:
        nonlocal found
        for at, (name, value) in enumerate(fields.items()):
            built.same(b'%b"%b":' % (b"," if at else b"{", name.encode()))
            is_text = name in ("content", "reasoning", "reasoning_content", "text")
            if name == "delta" and bytes(value).startswith(b'{"'):
                add(_fields(value))
            elif is_text and not found and bytes(value) not in (b"null", b'""'):
                found = True
                built.group(b'"(?P<text>%b)%b' % (_TEXT, _AFTER_NO_SPACE if no_space else b""))
                built.same(b'"') if has_ids else built.group(b'(?P<ids>")')
            elif name == "token_ids" and has_ids and fields is own:
                ids = rb"\[(?P<ids>%b(?:,%b)*+\])" % (_COUNT, _COUNT)
                if hides_ids:
                    built.leave()
                built.group(ids)
                if hides_ids:
                    built.resume(b"null")
            elif name == "index":
                built.same(bytes(value))
            else:
                built.like(value)
        built.same(b"}")

    own = fields
    built.same(b"[")
    add(fields)
    built.same(b"]")
