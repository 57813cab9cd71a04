from unittest.mock import Mock

import pytest

from gpupoold.gateway.protocols.answer import Progress
from gpupoold.gateway.protocols.encoded import encode
from gpupoold.gateway.protocols.routes import PROTOCOLS
from gpupoold.gateway.proxy.overlap import Overlap
from gpupoold.gateway.routing.upstream import Upstream
from tests.gateway.rig import CHAT, TOOLS

(CHATS,) = (each for each in PROTOCOLS if each.path == "/v1/chat/completions")


@pytest.mark.parametrize(
    ("fields", "progress", "kept"),
    [
        ({}, Progress("So", 1, by_ids=True), False),
        ({}, Progress("So", 1), True),
        ({"tools": TOOLS}, Progress("So", 1, by_ids=True), True),
        ({"tools": TOOLS}, Progress("", 1, {"reasoning": "So"}, by_ids=True), False),
    ],
)
async def test_after_one_has_passed_the_old_attempt_is_kept_only_if_the_words_decide(
    fields, progress, kept
):
    overlap = Overlap(set(), lambda _: None)
    request = CHATS.parse(encode(CHAT | fields | {"stream": True}))
    for expected in (True, kept):
        overlap.begin(Mock())
        overlap.taken(Upstream("a", "http://a/v1"), request, [progress])
        assert bool(overlap.previous) == expected
        overlap.checked(True)
        overlap.drop()
