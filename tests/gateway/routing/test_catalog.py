import math

import openai
import pytest

from gpupoold.api.gateway_report import IDLE_SECONDS, LONGEST_IDLE
from gpupoold.api.resources.serving import Serving
from gpupoold.controller.gateways import read_report
from gpupoold.gateway.routing.catalog import Status
from gpupoold.gateway.routing.unavailable import no_replica
from gpupoold.settings.units import format_time
from tests.controller.test_sleep import cards
from tests.gateway.rig import MODEL
from tests.support import eventually, workload
from tests.support.proxy import Proxy, refuse

NOW = 1_800_000_000


def serving(reason, **fields):
    return Serving("chat", reason, **{"startup_time": "2m", **fields})


@pytest.mark.parametrize(
    ("servings", "words", "retry_after"),
    [
        ([], "just now.", 5),
        ([serving("Ready")], "just now.", 5),
        ([serving("FromANewerOperator")], "just now.", 5),
        ([serving("Asleep")], "this request wakes it.", 121),
        ([serving("Asleep", startup_time=None)], "this request wakes it.", 5),
        ([serving("Starting", started_at=format_time(NOW - 50))], "is starting.", 70),
        ([serving("Starting", started_at=format_time(NOW - 500))], "is starting.", 5),
        ([serving("NoGPU")], "reclaimed, or are in use.", 120),
        ([serving("Closed")], "is closed.", 120),
        ([serving("Closed", opens_at=format_time(NOW + 600))], "until 2027-01-15T08:10:00Z.", 720),
        ([serving("Closed", opens_at=format_time(NOW - 1))], "just now.", 5),
        ([serving("Closed", opens_at="<b>", startup_time="x")], "is closed.", 5),
        ([serving("Stopped"), serving("Asleep"), serving("Closed")], "wakes it.", 121),
    ],
)
def test_a_503_says_why_and_for_how_long(servings, words, retry_after):
    error = no_replica(servings, NOW)
    assert error.message.endswith(words)
    assert (error.status, error.code, error.retry_after) == (503, "no_replica", retry_after)


async def test_a_model_is_in_use_while_its_fallback_serves_it(start):
    def idle():
        return read_report(rig.gateway.metrics.render([IDLE_SECONDS])).idle

    elsewhere = await (await start()).engine(steps=5)
    fallback = {"url": f"http://127.0.0.1:{elsewhere.port}/v1"}
    rig = await start(models={MODEL: {"fallbacks": [fallback]}})
    with pytest.raises(openai.BadRequestError):
        await rig.stream(messages=None)
    with pytest.raises(openai.NotFoundError):
        await rig.stream(model="made-up")
    assert idle() == {MODEL: LONGEST_IDLE}
    stream = await rig.held_stream(elsewhere)
    assert idle() == {MODEL: 0}
    elsewhere.allow()
    await stream
    await eventually(lambda: 0 < idle()[MODEL] < LONGEST_IDLE)


@pytest.mark.parametrize("informed", [False, True])
async def test_a_model_outlives_its_borrowers_only_if_no_status_can_be_read(rig, informed):
    catalog, engine = rig.gateway.router.catalog, await rig.engine()
    if informed:
        catalog.status_changed("pool", Status(NOW, {}))
    assert catalog.models() == [MODEL]
    for step in (rig.drain, rig.remove):
        step(engine)
        assert catalog.models() == ([] if informed else [MODEL])


async def test_workloads_that_share_a_name_promise_the_shorter_context(rig):
    catalog = rig.gateway.router.catalog
    for uid, length in enumerate((8192, 4096, None)):
        catalog.workload_changed(None, [MODEL])
        status = Status(NOW + uid, {MODEL: [serving("Ready", max_model_len=length)]})
        catalog.status_changed(str(uid), status)
    card = await rig.client.models.retrieve(MODEL)
    assert (card.max_model_len, card.created) == (4096, NOW)


async def test_the_list_needs_no_right_to_pools_and_outlasts_an_api_server_that_refuses(cluster):
    def refusals():
        return sum(call.path.endswith("workloads") for call in refused)

    def note(call):
        refused.append(call)
        return True

    refused, chat = [], await cluster.create(workload("chat"))
    told = {"workload": "chat", "reason": "Asleep", "maxModelLen": 8192}
    await cluster.patch(chat, status={"serving": told})
    async with Proxy(cluster.plane) as proxy:
        proxy.inject(refuse(403), lambda call: call.path.endswith("gpupools"), math.inf)
        gateway = await cluster.gateway(kubeconfig=proxy.kubeconfig())
        (card,) = await cards(gateway)
        assert (card["id"], card["max_model_len"]) == (MODEL, 8192)
        proxy.inject(refuse(403), note, math.inf)
        proxy.cut()
        await eventually(lambda: refusals() >= 2)
        assert await cards(gateway) == [card]
