import json

import pytest

from gpupoold.gateway.errors import MAX_ERROR, engine_error

GENERIC = "The engine refused the request."


@pytest.mark.parametrize(
    ("said", "read"),
    [
        ({"error": {"message": "No", "code": "odd", "param": "a[0].b"}}, ("No", "odd", "a[0].b")),
        ({"error": "No"}, ("No", "invalid_request", None)),
        (
            {"detail": "No", "code": "the prompt is x", "param": "x" * 999},
            ("No", "invalid_request", None),
        ),
        ([1], (GENERIC, "invalid_request", None)),
        ({"padding": "x" * MAX_ERROR, "message": "No"}, (GENERIC, "invalid_request", None)),
    ],
)
def test_an_engines_error_is_read_in_any_of_its_shapes(said, read):
    error = engine_error(400, json.dumps(said).encode())
    assert (error.message, error.code, error.param) == read


@pytest.mark.parametrize("ascii_only", [True, False])
def test_an_error_that_is_too_long_gives_its_message_wherever_it_is_cut(ascii_only):
    for shift in range(16):
        message = "x" * shift + '😀"\n' * MAX_ERROR
        said = json.dumps({"error": {"message": message}}, ensure_ascii=ascii_only).encode()
        assert engine_error(400, said).message == message[:2000]
