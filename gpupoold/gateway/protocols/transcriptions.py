"""Speech to text. The engine always gives its whole reply, so that a drain can only delay it."""

from typing import Annotated

import attrs
import msgspec
from msgspec import Meta, Raw

from gpupoold.gateway.errors import UpstreamError, invalid
from gpupoold.gateway.protocols import chunks
from gpupoold.gateway.protocols.base import ApiProtocol, model_of
from gpupoold.gateway.protocols.encoded import encode
from gpupoold.gateway.protocols.form import EncodedForm, Part, read_form
from gpupoold.gateway.protocols.media import remote_media
from gpupoold.gateway.protocols.request import InferenceRequest
from gpupoold.gateway.protocols.translation import Translation

# vLLM's whole reply has no count of tokens, so they are estimated.
_TOKENS_PER_SECOND = 100  # of audio, as vLLM counts them in a stream from Whisper
_BYTES_PER_TOKEN = 4
_FORMATS = ("json", "text", "verbose_json", "diarized_json")
_TRUE, _FALSE = ("true", "1"), ("false", "0", "")
_STREAMING = ("stream", "stream_include_usage", "stream_continuous_usage_stats")
_Amount = Annotated[float, Meta(ge=0, le=1 << 31)]


class _Usage(msgspec.Struct, frozen=True):
    seconds: _Amount = 0
    input_tokens: _Amount = 0
    output_tokens: _Amount = 0


class _Transcript(msgspec.Struct, frozen=True):
    text: str
    duration: _Amount | None = None
    usage: _Usage | None = None

    @property
    def tokens(self) -> tuple[int, int]:
        usage = self.usage or _Usage()
        heard = usage.input_tokens or (usage.seconds or self.duration or 0) * _TOKENS_PER_SECOND
        written = usage.output_tokens or -(-len(self.text.encode()) // _BYTES_PER_TOKEN)
        return round(heard), round(written)


class _Diarized(msgspec.Struct, frozen=True):
    segments: list[Raw] = []


def _read(data: bytes) -> _Transcript:
    chunks.read_reply(data)  # raises for an error that came with the status 200
    try:
        return msgspec.json.decode(data, type=_Transcript, strict=False)
    except ValueError:
        raise UpstreamError("an unreadable reply") from None


class Transcriptions(ApiProtocol):
    route = "audio/transcriptions"

    def cost_of_parsing(self, data: bytes) -> int:
        """The parser goes through a part's headers byte by byte."""
        return len(data)

    @staticmethod
    def read_reply(data: bytes) -> tuple[int, int]:
        return _read(data).tokens

    def parse(
        self, data: bytes, allow_remote_media: bool = False, content_type: str = ""
    ) -> InferenceRequest:
        parts = read_form(data, content_type)
        own = ("model", "response_format", *_STREAMING)
        fields = {
            part.name: part.data.decode(errors="replace") for part in parts if part.name in own
        }
        model = model_of(dict(fields))
        files = [part for part in parts if part.name == "file"]
        if not files or any(part.filename is None for part in files):  # some engines take a URL
            raise invalid("file", "must be an uploaded file")
        if (wanted := fields.get("response_format") or "json") not in _FORMATS:
            raise invalid("response_format", f"must be one of {', '.join(_FORMATS)}")
        if (stream := fields.get("stream", "").lower()) not in (*_TRUE, *_FALSE):
            raise invalid("stream", "must be true or false")
        for part in parts:
            if part.name.endswith("url") and not allow_remote_media:
                raise remote_media(part.name)

        asked = Part("response_format", b"json" if wanted == "text" else wanted.encode())
        form = EncodedForm.of_parts(model, [asked, *(p for p in parts if p.name not in own)])
        request = InferenceRequest(self, model, form, content_type=form.content_type)
        if stream in _TRUE:
            events = _AsEvents(wanted == "diarized_json")
            return attrs.evolve(request, reply_type="text/event-stream", translation=events)
        if wanted == "text":  # for which vLLM gives JSON
            plain = "text/plain; charset=utf-8"
            return attrs.evolve(request, reply_type=plain, translation=_AsText())
        return request


class _AsText(Translation):
    def reply(self, data: bytes) -> bytes:
        return f"{_read(data).text}\n".encode()


@attrs.frozen
class _AsEvents(Translation):
    """OpenAI's events. vLLM's own differ, and could not go on after a drain."""

    _diarized: bool

    def reply(self, data: bytes) -> bytes:
        transcript = _read(data)
        heard, written = transcript.tokens
        usage = {"input_tokens": heard, "output_tokens": written, "total_tokens": heard + written}
        done = {"type": "transcript.text.done", "text": transcript.text}
        delta = {"type": "transcript.text.delta", "delta": transcript.text}
        try:
            first = (
                msgspec.json.decode(data, type=_Diarized).segments if self._diarized else [delta]
            )
        except ValueError:
            raise UpstreamError("an unreadable reply") from None
        events = map(encode, (*first, {**done, "usage": {"type": "tokens", **usage}}))
        return b"".join(b"data: %b\n\n" % b" ".join(event.splitlines()) for event in events)
