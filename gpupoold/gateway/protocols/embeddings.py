from gpupoold.gateway.protocols.base import ApiProtocol


class Embeddings(ApiProtocol):
    route = "embeddings"
