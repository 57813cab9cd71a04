"""Ranks or scores documents against a query."""

from gpupoold.gateway.protocols import chunks
from gpupoold.gateway.protocols.base import ApiProtocol


class Rerank(ApiProtocol):
    route = "rerank"
    media_fields = ("query", "documents")

    @staticmethod
    def read_reply(data: bytes) -> tuple[int, int]:
        # SGLang's reply is a bare list, with no usage.
        return chunks.read_reply(b'{"results":%b}' % data if data[:1] == b"[" else data)


class Score(ApiProtocol):
    route = "score"
    # vLLM has four names for the pair.
    media_fields = ("queries", "documents", "items", "data_1", "data_2", "text_1", "text_2")
