import asyncio

from structlog.testing import capture_logs

from gpupoold.settings.errors import UserError
from gpupoold.settings.watch import watch_files
from tests.support import eventually


async def watched(*readings):
    """What is reloaded, and what is logged, when the file reads as each of these in turn."""
    unread, reloaded = [*readings, None], []

    def read():
        reading = unread.pop(0) if unread else None
        if reading in ("unreadable", None):
            raise UserError(reading or "the end")
        return reading

    async def reload(reading):
        reloaded.append(reading)
        if reading == "bad":
            raise UserError(reading)

    with capture_logs() as logs:
        task = asyncio.create_task(watch_files(read, "old", reload, "failed", 0))
        await eventually(lambda: logs and logs[-1]["cause"] == "the end")
        task.cancel()
    return reloaded, [line["cause"] for line in logs[:-1]]


async def test_a_change_is_loaded_once_and_only_after_it_has_been_read_twice():
    assert await watched("old", "ne", "new", "new", "new") == (["new"], [])


async def test_an_error_is_logged_once_and_the_watch_goes_on():
    readings = ["unreadable"] * 3 + ["bad"] * 3 + ["new"] * 2
    assert await watched(*readings) == (["bad", "new"], ["unreadable", "bad"])
