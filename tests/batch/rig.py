"""A batch service behind a gateway, with engines that have a few places and a queue."""

import asyncio
import itertools
import json
import math
from contextlib import AsyncExitStack, closing

from aiohttp import web

from gpupoold.api.records import EngineTraits
from gpupoold.batch.directory import Directory
from gpupoold.batch.service import BatchService
from gpupoold.sandbox.daemon import ANY_PORT, Daemon
from gpupoold.sandbox.processes import ProcessGroup
from gpupoold.settings.address import Address
from gpupoold.settings.overlay import load_overlay
from tests.gateway.rig import MODEL, Leashed, Rig, metric_of
from tests.support import eventually

CHAT_URL = "/v1/chat/completions"


def request(name, text=None, url=CHAT_URL, **body):
    body = {"model": MODEL, "messages": [{"role": "user", "content": text or name}], **body}
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def requests(count, prefix="line", **body):
    return [request(f"{prefix}-{number}", **body) for number in range(count)]


def jsonl(lines):
    return b"".join(json.dumps(each).encode() + b"\n" for each in lines)


class Queueing(Leashed):
    """Runs `places` chats at once, and the others by priority, as vLLM does.

    A chat that runs ends only once it is let go. One that says "status 500" gets that.
    """

    def __init__(self, places=4, free=math.inf, **options):
        super().__init__(answer_tokens=2, **options)
        self.places, self.free = places, free
        self.bodies = []  # in the order of their arrival
        self.waiting, self.running, self.ended = [], [], []  # of (priority, arrival, text)
        self._changed, self._arrivals = asyncio.Event(), itertools.count()

    def let_go(self, count=math.inf):
        self.free = count
        self._update()

    def _update(self):
        self.waiting.sort()
        while self.waiting and len(self.running) < self.places:
            self.running.append(self.waiting.pop(0))
        self._changed.set()
        self._changed = asyncio.Event()

    def _update_gauges(self):
        self._gauges = len(self.running), len(self.waiting)

    async def _complete(self, request):
        self.bodies.append(body := await request.json())
        text = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        self.waiting.append(entry := (body.get("priority", 0), next(self._arrivals), text))
        try:
            self._update()
            self._update_gauges()
            while not (entry in self.running and self.free > 0):
                await self._changed.wait()
            self.free -= 1
            self.ended.append(text)
            if text.startswith("status "):
                return web.Response(status=int(text.split()[1]))
            return await super()._complete(request)
        finally:
            (self.running if entry in self.running else self.waiting).remove(entry)
            self._update()
            self._update_gauges()

    def texts(self, entries):
        return [text for *_, text in entries]


class User:
    """What one key does with the official client."""

    def __init__(self, client):
        self.client = client

    async def upload(self, lines, **options):
        data = lines if isinstance(lines, bytes) else jsonl(lines)
        return await self.client.files.create(file=("in.jsonl", data), purpose="batch", **options)

    async def submit(self, lines, endpoint=CHAT_URL, window="24h", **options):
        file = await self.upload(lines)
        return await self.client.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=window, **options
        )

    async def until(self, batch, condition):
        async def latest():
            found = await self.client.batches.retrieve(batch.id)
            assert condition(found), found
            return found

        return await eventually(latest)

    async def ended(self, batch):
        ends = "completed", "failed", "expired", "cancelled"
        return await self.until(batch, lambda each: each.status in ends)

    async def lines(self, file_id):
        content = (await self.client.files.content(file_id)).content if file_id else b""
        return [json.loads(line) for line in content.splitlines()]

    async def results(self, batch):
        """The batch, and its two files by custom_id, once each line is seen to be there once."""
        batch = await self.ended(batch)
        files = [await self.lines(each) for each in (batch.output_file_id, batch.error_file_id)]
        counts, ids = batch.request_counts, [line["custom_id"] for each in files for line in each]
        assert [*map(len, files)] == [counts.completed, counts.failed]
        assert len(ids) == len(set(ids)) == counts.total
        return batch, *({line["custom_id"]: line for line in each} for each in files)


class BatchRig:
    def __init__(self, stack: AsyncExitStack, folder):
        self.stack, self.folder, self.data = stack, folder, folder / "data"
        self.group = stack.enter_context(closing(ProcessGroup()))
        self.address = Address("127.0.0.1", self.group.reserve_port("127.0.0.1"))
        self.url = f"http://{self.address}/v1"
        self._service = AsyncExitStack()

    async def start_gateway(self, keys=None, **settings):
        self.keys = keys and self.folder / "keys"
        if keys:
            self.keys.write_text(keys)
        (config := self.folder / "config").mkdir()
        (config / "gateway.yaml").write_text(json.dumps({"gateway": settings}))
        settings = {"models": {MODEL: {}}, **settings}
        self.gateway = await Rig.start(self.stack, self.keys, batch_url=self.url, **settings)
        self.user = User(self.gateway.client)
        self.stack.push_async_callback(self.stop_service)
        return self

    async def start_service(self, cap=1 << 30, max_requests=2048):
        directory = self._service.enter_context(closing(Directory(self.data, cap)))
        overlay = load_overlay(self.folder / "config")
        self.service = BatchService(directory, self.gateway.url, overlay, self.keys, max_requests)
        await self._service.enter_async_context(self.service.serving(self.address))
        return self

    async def stop_service(self):
        await self._service.aclose()

    async def user_with(self, key):
        return User(await self.gateway.client_with(key))

    async def engine(self, **options):
        engine = await self.gateway.add(Queueing(**options))
        self.gateway.change(engine, traits=EngineTraits(takes_priority=True))
        return engine

    def metric(self, name, **labels):
        return metric_of(self.service.metrics, name, **labels)

    def stored(self):
        return sorted(path.name for path in (self.data / "files").iterdir())


def serve(rig, gateway_url=None, name="batch"):
    """The service as a process, in place of `start_service`."""
    flags = f"--data-dir={rig.data}", f"--gateway-url={gateway_url or rig.gateway.url}"
    addresses = f"--listen={rig.address}", f"--http-address={ANY_PORT}"
    return Daemon(rig.group, name, ["batch", "serve", *flags, *addresses])
