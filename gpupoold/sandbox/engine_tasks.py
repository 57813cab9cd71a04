"""What the simulated engine does besides generating, in the shapes that vLLM gives it."""

import itertools
import math
import random
import time
import uuid
import wave
import zlib
from collections.abc import Callable

from gpupoold.api import Json
from gpupoold.sandbox.engine_model import Prompt, count_tokens, predict
from gpupoold.sandbox.engine_reply import MAX_MODEL_LEN, Refusal, nulls

Task = Callable[[Json, str], tuple[int, Json]]  # from a body and a model, the tokens and the reply
_EMBEDDING_SIZE = 8
_PAIRS = (
    ("queries", "documents"),
    ("queries", "items"),
    ("data_1", "data_2"),
    ("text_1", "text_2"),
)
_WORDS_PER_SECOND = 3


def tokenize(body: Json) -> Json:
    prompt = Prompt.of_chat(body) if "messages" in body else Prompt.of_completion(body["prompt"])
    tokens = prompt.ids
    reply = {"count": len(tokens), "max_model_len": MAX_MODEL_LEN, "tokens": tokens}
    return reply | nulls("token_strs")


def _embed(body: Json, model: str) -> tuple[int, Json]:
    texts = _texts(body["input"])
    tokens = sum(map(count_tokens, texts))
    data = [
        {"object": "embedding", "index": index, "embedding": _embedding(text)}
        for index, text in enumerate(texts)
    ]
    return tokens, {"object": "list", "model": model, "data": data, "usage": _usage(tokens)}


def _embedding(text: str) -> list[float]:
    numbers = random.Random(text)
    return [numbers.uniform(-1, 1) for _ in range(_EMBEDDING_SIZE)]


def _rerank(body: Json, model: str) -> tuple[int, Json]:
    documents = _texts(body["documents"])
    tokens, scores = _scores([body["query"]], documents)
    results = [
        {"index": i, "document": {"text": documents[i], "multi_modal": None}, "relevance_score": s}
        for i, s in sorted(enumerate(scores), key=lambda each: -each[1])
    ]
    head = {"id": _score_id(), "model": model, "usage": _usage(tokens)}
    return tokens, head | {"results": results[: body.get("top_n") or None]}


def _score(body: Json, model: str) -> tuple[int, Json]:
    first, second = next((pair for pair in _PAIRS if body.keys() >= {*pair}), _PAIRS[0])
    tokens, scores = _scores(_texts(body[first]), _texts(body[second]))
    data = [{"index": i, "object": "score", "score": score} for i, score in enumerate(scores)]
    usage = _usage(tokens) | {"completion_tokens": 0}
    usage |= nulls("completion_tokens_details")
    head = {"id": _score_id(), "object": "list", "created": int(time.time()), "model": model}
    return tokens, head | {"data": data, "usage": usage}


def _scores(queries: list[str], documents: list[str]) -> tuple[int, list[float]]:
    """A score is the share of the query's words that the document has."""
    if not documents or len(queries) not in (1, len(documents)):
        raise ValueError("Input lengths must be either 1:1, 1:N or N:N")
    pairs = [*zip(itertools.cycle(queries), documents)]
    words = [({*query.lower().split()}, {*text.lower().split()}) for query, text in pairs]
    scores = [len(asked & found) / max(1, len(asked)) for asked, found in words]
    return sum(count_tokens(f" {query} {text}") for query, text in pairs), scores


def _score_id() -> str:
    return f"score-{uuid.uuid4().hex[:16]}"


def _transcribe(body: Json, _: str) -> tuple[int, Json]:
    """Its words are made up from a checksum of the sound. Like vLLM it gives JSON for `text`."""
    try:
        with wave.open(body["file"].file, "rb") as sound:
            duration = sound.getnframes() / sound.getframerate()
            checksum = zlib.crc32(sound.readframes(sound.getnframes()))
    except (wave.Error, EOFError, ZeroDivisionError):
        raise Refusal("file", "is an invalid or unsupported audio file") from None
    seconds = math.ceil(duration)
    text = "".join(itertools.islice(predict(f"{checksum}."), seconds * _WORDS_PER_SECOND))
    if body.get("response_format") != "verbose_json":
        return seconds, {"text": text, "usage": {"type": "duration", "seconds": seconds}}
    segments = [{"id": 0, "start": 0.0, "end": duration, "text": text}]
    head = {"duration": duration, "language": body.get("language", "en"), "text": text}
    return seconds, head | {"segments": segments, "words": None}


def _texts(given: str | list[str]) -> list[str]:
    return [given] if isinstance(given, str) else given


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


TASKS: dict[str, Task] = {
    "/v1/embeddings": _embed,
    "/v1/rerank": _rerank,
    "/v1/score": _score,
    "/v1/audio/transcriptions": _transcribe,
}
