"""Says what is wrong with a request that is not HTTP. The parser's own errors quote its bytes."""

MAX_HEADERS = 64 << 10  # the request line included

TOO_LARGE = 431, f"the headers must fit in {MAX_HEADERS >> 10} KiB and 128 lines of 8,190 bytes"
UNKNOWN_EXPECT = 417, "the Expect header must be 100-continue"
_MALFORMED = 400, "the request is not valid HTTP"
_WINDOWS = "a header ends in a carriage return: was the key read from a file saved on Windows?"
# By how the parser's error begins.
_CAUSES = {
    "Missing expected LF after header value": (400, _WINDOWS),
    "Missing expected CR after header value": (400, "a header holds a line break"),
    "Invalid header value char": (400, "a header holds a control character"),
    "Received HTTPS traffic": (400, "this port takes http, not https"),
    "Missing 'Host' header": (400, "the Host header is missing"),
    "Duplicate ": (400, "a header that may be given once is repeated"),
    "Too many headers": TOO_LARGE,
    "Got more than ": TOO_LARGE,
}


def explain(parser_error: str) -> tuple[int, str]:
    """The status to answer with, and the cause."""
    known = (cause for start, cause in _CAUSES.items() if parser_error.startswith(start))
    return next(known, _MALFORMED)
