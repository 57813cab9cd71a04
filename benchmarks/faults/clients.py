"""A light stream of chat requests, each compared with what an uncut run would have said."""

import asyncio
import itertools
import json
import math
import time

import aiohttp

from benchmarks.faults.history import Ending, Request
from benchmarks.faults.layout import MODELS
from benchmarks.faults.rig import Rig
from gpupoold.sandbox.engine_model import Prompt, compose

_TOKENS = 30
_INTERVAL = 0.2


async def keep_asking(rig: Rig) -> None:
    fresh_connections = aiohttp.TCPConnector(force_close=True)
    timeout = aiohttp.ClientTimeout(total=2 * rig.patience)
    async with (
        aiohttp.ClientSession(
            rig.gateway_url, connector=fresh_connections, timeout=timeout
        ) as http,
        asyncio.TaskGroup() as tasks,
    ):
        for number, workload in enumerate(itertools.cycle(MODELS)):
            if rig.gateway_since < math.inf:
                tasks.create_task(_record(rig, http, workload, number))
            await asyncio.sleep(_INTERVAL)


async def uncounted(rig: Rig) -> int:
    """How many requests clients saw this gateway process give up on, beyond what it counts."""
    seen = [each.ending for each in rig.history.requests if each.began > rig.gateway_since]
    missing = 0
    for ending, outcome in ((Ending.CUT_SHORT, "truncated"), (Ending.REFUSED, "refused")):
        counted = await rig.gateway.metric("gpupoold_gateway_requests_total", outcome=outcome)
        missing += max(0, seen.count(ending) - int(counted))
    return missing


async def _record(rig: Rig, http: aiohttp.ClientSession, workload: str, number: int) -> None:
    messages = [{"role": "user", "content": f"question {number}"}]
    body = {"model": MODELS[workload], "messages": messages, "max_tokens": _TOKENS}
    body["stream"] = number % 4 > 0
    began, failure = time.time(), Ending.UNANSWERED
    try:
        async with http.post("/v1/chat/completions", json=body) as response:
            failure = Ending.BROKEN
            text = await response.text()
        ending = ending_of(body, response.status, "Retry-After" in response.headers, text)
        detail = "" if ending is Ending.COMPLETE else f"{response.status} {text[-300:]}"
    except (aiohttp.ClientError, TimeoutError) as error:
        ending, detail = failure, repr(error)
    rig.history.requests.append(Request(began, time.time(), workload, ending, detail))


def ending_of(body: dict, status: int, retry_after: bool, reply: str) -> Ending:
    if status != 200:
        return Ending.REFUSED if status == 503 and retry_after else Ending.BROKEN
    if body["stream"]:
        events = [line[6:] for line in reply.splitlines() if line.startswith("data: ")]
        if events[-1:] != ["[DONE]"]:
            return Ending.BROKEN
        chunks = [json.loads(event) for event in events[:-1]]
    else:
        chunks = [json.loads(reply)]
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    if not choices or choices[-1]["finish_reason"] != "length":
        return Ending.BROKEN
    text = "".join((c.get("delta") or c.get("message", {})).get("content") or "" for c in choices)
    uncut = "".join(token.text for token in compose(Prompt.of_chat(body), body, 0, _TOKENS))
    if len({chunk["id"] for chunk in chunks}) > 1 or not uncut.startswith(text):
        return Ending.GARBLED
    if choices[-1].get("stop_reason") == "preempted":
        return Ending.CUT_SHORT
    return Ending.COMPLETE if text == uncut else Ending.GARBLED
