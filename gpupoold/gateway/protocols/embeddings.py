from gpupoold.gateway.protocols.base import ApiProtocol, Json


class Embeddings(ApiProtocol):
    route = "embeddings"
    streams = False

    def generates_silently(self, body: Json) -> bool:
        return False
