"""HOST:PORT values."""

import ipaddress
import re

import attrs


@attrs.frozen
class Address:
    host: str  # empty: every interface
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, colon, port = text.rpartition(":")
        host = host.removeprefix("[").removesuffix("]")
        valid_port = re.fullmatch("[0-9]{1,5}", port) and int(port) < 65536
        if not (colon and valid_port and (host in ("", "*") or is_host(host))):
            raise ValueError(f"{text[:64]!r} is not HOST:PORT, such as 127.0.0.1:8080 or :8080")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_host(text: str) -> bool:
    """A name or an address. Given an empty or a long label, a socket raises no OSError."""
    return bool(re.fullmatch(r"([-\w:%]{1,63}(\.|\Z))+", text, re.ASCII))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
