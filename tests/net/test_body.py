import pytest

from gpupoold.net.body import BodyTooLarge, read_capped


class Content:
    def __init__(self, *parts):
        self.unread = list(parts)

    async def readany(self):
        return self.unread.pop(0) if self.unread else b""


async def test_a_body_of_exactly_the_limit_is_read_and_each_part_is_reported():
    sizes = []

    async def report(size):
        sizes.append(size)

    assert await read_capped(Content(b"abc", b"de"), 5, 5, report) == b"abcde"
    assert sizes == [3, 2]


async def test_reading_stops_at_the_first_part_past_the_limit():
    content = Content(b"abc", b"def", b"ghi")
    with pytest.raises(BodyTooLarge) as raised:
        await read_capped(content, 5)
    assert (raised.value.partial, content.unread) == (b"abcde", [b"ghi"])


async def test_a_body_that_is_declared_too_large_is_not_read():
    content = Content(b"abc")
    with pytest.raises(BodyTooLarge):
        await read_capped(content, 5, declared=6)
    assert content.unread == [b"abc"]
