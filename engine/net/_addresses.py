"""Addresses as text. They are IPv4, IPv6 or names, and an IPv6 address takes brackets before a colon."""

import socket
from collections.abc import Iterable
from typing import Any

Endpoint = tuple[Any, ...]  # what a socket's `connect` takes


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address in ("localhost", "::1")


def is_ipv6(address: str) -> bool:
    return ":" in address


def with_number(host: str, number: int) -> str:
    """HOST:N, where N is a port or a number of slots. The host may have a user's name in front."""
    user, at, name = host.rpartition("@")
    return f"{user}{at}[{name}]:{number}" if is_ipv6(name) else f"{host}:{number}"


def split_port(text: str) -> tuple[str, str | None]:
    """The host, and what follows its colon, if it has one."""
    if text.startswith("[") and "]" in text:
        host, _, rest = text[1:].partition("]")
        return host, rest.removeprefix(":") if rest else None
    host, _, port = text.partition(":")
    return (host, port) if text.count(":") == 1 else (text, None)


def own_address(connection: socket.socket) -> str:
    """A listener for both families shows an IPv4 address as an IPv6 one, which this undoes."""
    address: str = connection.getsockname()[0]
    return address.removeprefix("::ffff:") if "." in address else address


def ipv4_first(infos: Iterable[tuple[Any, ...]]) -> list[tuple[int, Endpoint]]:
    """The family and endpoint of each result of `getaddrinfo`."""
    return sorted(((each[0], each[4]) for each in infos), key=lambda each: each[0] != socket.AF_INET)
