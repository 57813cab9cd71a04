"""A short run of the benchmark of large bodies, on a control plane of its own."""

import pytest

from benchmarks.gateway_bodies import run

DEEP, LARGE, BAD = "Lists nested 950 deep", "2.7 million escapes", "A number of 15 million digits"


@pytest.mark.timeout(600)
async def test_the_real_gateway_answers_each_case_while_another_stream_is_timed(binaries):
    results = await run(binaries, [DEEP, LARGE, BAD])
    assert [it.statuses for it in results.values()] == [{"200": 1}, {"200": 1}, {"400": 1}]
    assert all(it.pause > 0 and not it.wrong for it in results.values())
