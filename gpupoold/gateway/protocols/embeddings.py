from gpupoold.api import Json
from gpupoold.gateway.protocols.base import ApiProtocol


class Embeddings(ApiProtocol):
    route = "embeddings"
    streams = False

    def generates_silently(self, body: Json) -> bool:
        return False
