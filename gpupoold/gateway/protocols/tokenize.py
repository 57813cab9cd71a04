"""The model does no work for these, so their replies have no usage and no tokens are counted."""

from gpupoold.gateway.protocols.base import ApiProtocol


class Tokenize(ApiProtocol):
    route = "/tokenize"


class Detokenize(ApiProtocol):
    """Another gateway needs it to move a stream here."""

    route = "/detokenize"
