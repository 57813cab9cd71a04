"""Lets an API be served from another one's replies."""

from abc import ABC, abstractmethod


class Translation(ABC):
    """One request's replies. It must pickle, since a child process may parse the request."""

    def events(self, frames: bytes) -> bytes:
        """Takes whole server-sent events or comments, of a stream that ends in [DONE].

        It never raises, and may return nothing.
        """
        return frames

    @abstractmethod
    def reply(self, data: bytes) -> bytes:
        """Takes a reply that is not streamed. It may run in a child process."""

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        return 0
