"""The official clients, which here check every reply and event against their own schemas."""

import asyncio
import io
import math
import struct
import wave

import aiohttp
import anthropic
import openai

from tests.gateway.rig import MODEL

QUESTION = "Tell me about the night."
ASKED = [{"role": "user", "content": QUESTION}]
MESSAGE = {"model": MODEL, "max_tokens": 500, "messages": ASKED}
RESPONSE = {"model": MODEL, "input": QUESTION}
_OPTIONS = {"max_retries": 0, "timeout": 900, "_strict_response_validation": True}


def anthropic_client(rig, key="unused"):
    http = anthropic.DefaultAsyncHttpxClient(verify=False)
    url = f"http://{rig.address}"
    return anthropic.AsyncAnthropic(base_url=url, api_key=key, http_client=http, **_OPTIONS)


def openai_client(rig):
    http = openai.DefaultAsyncHttpxClient(verify=False)
    return openai.AsyncOpenAI(base_url=rig.url, api_key="unused", http_client=http, **_OPTIONS)


class Streaming:
    """Reads a client's stream helper in the background. Awaiting it gives the helper's result."""

    def __init__(self, manager):
        self.events = []
        self._task = asyncio.create_task(self._read(manager))

    async def _read(self, manager):
        async with manager as stream:
            async for event in stream:
                self.events.append(event)
            if hasattr(stream, "get_final_message"):
                return await stream.get_final_message()
            return self.events[-1].response

    def __await__(self):
        return self._task.__await__()

    @property
    def deltas(self):
        return [e for e in self.events if e.type == "content_block_delta" or ".delta" in e.type]


def summary(answer):
    """A message or a response, without what differs between two runs."""

    def lasting(value):
        if isinstance(value, list):
            return [*map(lasting, value)]
        if isinstance(value, dict):
            return {k: lasting(v) for k, v in value.items() if v is not None and k not in passing}
        return value

    passing = {"id", "call_id", "signature", "created_at", "completed_at"}
    return lasting(answer.model_dump(warnings=False))


async def post(address, path, body=None, **options):
    async with aiohttp.ClientSession() as http:
        reply = await http.post(f"http://{address}{path}", json=body, **options)
        return reply.status, await reply.json()


def tone(seconds):
    """A WAV file."""
    sound = io.BytesIO()
    second = b"".join(struct.pack("<h", int(8000 * math.sin(at / 8))) for at in range(16000))
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(second * seconds)
    return sound.getvalue()
