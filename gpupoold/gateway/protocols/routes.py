"""The APIs that the gateway serves, each at POST /v1/ROUTE."""

from gpupoold.gateway.protocols import chat, completions, embeddings

PROTOCOLS = (chat.ChatCompletions(), completions.Completions(), embeddings.Embeddings())
