"""A simulated container ends as one does under a real kubelet."""

import asyncio

import pytest

from gpupoold.sandbox.container import KILLED, Behaviour, Container

pytestmark = pytest.mark.looptime


async def ending(grace, behaviour, hook=0, speed=1):
    """When the process was dead, when the kubelet said so, and the exit code."""
    clock, container = asyncio.get_running_loop().time, Container(speed)
    began = clock()
    await container.stop(grace, Behaviour(behaviour), lambda: asyncio.sleep(hook))
    dead = clock() - began
    await container.tear_down()
    return dead, clock() - began, container.exit_code


@pytest.mark.parametrize(
    ("grace", "behaviour", "hook", "dead", "gone", "code"),
    [
        (5, "normal", 0, 0.1, (1, 2), 0),
        (5, "ignores-sigterm", 0, 5.1, (6, 7), KILLED),
        (5, "prestop-overruns", 0, 7.2, (9.2, 9.2), KILLED),
        (1, "ignores-sigterm", 0, 2.1, (3.6, 4.2), KILLED),
        (30, "ignores-sigterm", 0, 30, (32, 32), KILLED),
        (30, "normal", 4, 4.1, (5, 6), 0),
        (30, "ignores-sigterm", 4, 30, (32, 32), KILLED),
    ],
)
async def test_follows_the_measured_table(grace, behaviour, hook, dead, gone, code):
    was_dead, was_gone, exit_code = await ending(grace, behaviour, hook)
    assert was_dead == pytest.approx(dead, abs=0.15)
    assert gone[0] - 0.25 <= was_gone <= gone[1] + 0.25
    assert exit_code == code


async def test_speed_divides_the_kubelets_delays_and_not_the_grace_period():
    assert await ending(5, "normal", speed=10) == pytest.approx((0.01, 0.15, 0))
    assert (await ending(5, "ignores-sigterm", speed=10))[0] == pytest.approx(5.01)


async def test_one_that_never_exits_outlasts_sigkill():
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ending(5, "never-exits"), 3600)
