"""The APIs that the gateway serves, each by POST at its path."""

from collections.abc import Mapping

from gpupoold.api import Json
from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.protocols.base import ApiProtocol
from gpupoold.gateway.protocols.chat import ChatCompletions
from gpupoold.gateway.protocols.completions import Completions
from gpupoold.gateway.protocols.embeddings import Embeddings
from gpupoold.gateway.protocols.scoring import Rerank, Score
from gpupoold.gateway.protocols.tokenize import Detokenize, Tokenize
from gpupoold.gateway.protocols.transcriptions import Transcriptions
from gpupoold.gateway.protocols.translated.messages import CountTokens, Messages
from gpupoold.gateway.protocols.translated.responses import Responses

PROTOCOLS: tuple[ApiProtocol, ...] = (
    ChatCompletions(),
    Completions(),
    Responses(),
    Messages(),
    CountTokens(),
    Embeddings(),
    Rerank(),
    Score(),
    Tokenize(),
    Detokenize(),
    Transcriptions(),
)
_BY_PATH = {protocol.path: protocol for protocol in PROTOCOLS}


def error_body(path: str, headers: Mapping[str, str], error: RequestError) -> Json:
    """In the shape that the client expects, even on a path that is not one of these."""
    is_anthropic = "anthropic-version" in headers or path.startswith(Messages.path)
    return _BY_PATH.get(path, Messages if is_anthropic else ApiProtocol).error_body(error)
