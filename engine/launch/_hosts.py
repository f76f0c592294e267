"""Which hosts a job has, from -H or a host file, and which ranks go where."""

import json
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from engine.net._addresses import Endpoint

Hosts = dict[str, int]  # maps each host's name, in order, to its number of slots or ranks
_ENTRY = re.compile(
    r"""
    (?P<user> \w[\w.-]*@ )?
    (?: (?P<name> \w[\w.-]* )
      | \[ (?P<bracketed> [0-9a-f]*:[0-9a-f:.]+ ) \]
      | (?P<bare> [0-9a-f]*:[0-9a-f]*:[0-9a-f:.]* ) (?= \s+ slots )  # without `slots`, its end could be :N
    )
    (?: \s*:\s* (?P<short>[0-9]+) | \s+ slots \s*=\s* (?P<long>[0-9]+) )?
    (?: \s+ max[-_]slots \s*=\s* [0-9]+ )?  # Open MPI's, which only limits oversubscribing
    """,
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)


def _parse(where: str, entry: str, default: int = 1, least: int = 1) -> tuple[str, int]:
    match = _ENTRY.fullmatch(entry)
    if not match or (slots := int(match["short"] or match["long"] or default)) < least:
        advice = "; put an IPv6 address in brackets" if entry.count(":") > 1 else ""
        raise ValueError(
            f"{where}: {entry[:200]!r} is not HOST, HOST:N or HOST slots=N, with N from {least}{advice}"
        )
    return (match["user"] or "") + (match["name"] or match["bracketed"] or match["bare"]), slots


def _collect(entries: Iterable[tuple[str, str]], source: str) -> Hosts:
    """Each entry is (where it stands, text). A host that is listed again gets more slots, as under MPI."""
    hosts: Hosts = {}
    for where, entry in entries:
        name, slots = _parse(where, entry)
        hosts[name] = hosts.get(name, 0) + slots
    if not hosts:
        raise ValueError(f"{source} names no host")
    return hosts


def _entries(data: bytes, source: str) -> Iterator[tuple[str, str]]:
    lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), "replace"))
    entries = (" ".join(line.partition("#")[0].split()) for line in lines)
    return ((f"{source}, line {at}", entry) for at, entry in enumerate(entries, 1) if entry)


def parse_list(text: str) -> Hosts:
    return _collect((("-H", entry.strip()) for entry in text.split(",") if entry.strip()), "-H")


def read_file(path: str) -> Hosts:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"the host file {path} cannot be read: {error.strerror}") from None
    return _collect(_entries(data, path), path)


def given(text: str | None, path: str | None) -> Hosts | None:
    """The hosts from -H or --hostfile, or None if neither is given."""
    return parse_list(text) if text is not None else read_file(path) if path is not None else None


def parse_discovered(data: bytes, default_slots: int) -> Hosts:
    """Parse a discovery script's output, which may be empty. As in Horovod, a host counts once."""
    hosts: Hosts = {}
    for where, entry in _entries(data, "its output"):
        name, slots = _parse(where, entry, default_slots, 0)
        if hosts.setdefault(name, slots) != slots:
            raise ValueError(f"{where}: {name} is listed with {hosts[name]} slots, and again with {slots}")
    return hosts


def fill(slots: Hosts, size: int) -> Hosts:
    """How many ranks each host gets, when they fill the hosts in order."""
    if size > sum(slots.values()):
        raise ValueError(f"-np is {size}, but the hosts have only {sum(slots.values())} slots")
    hosts: Hosts = {}
    for name, count in slots.items():
        if left := size - sum(hosts.values()):
            hosts[name] = min(count, left)
    return hosts


def is_local(name: str) -> bool:
    if name in ("localhost", socket.gethostname()):
        return True
    with suppress(OSError, UnicodeError):
        found = [] if "@" in name else socket.getaddrinfo(name, 0, type=socket.SOCK_DGRAM)
        return any(_is_own(family, endpoint) for family, *_, endpoint in found)
    return False


def _is_own(family: int, endpoint: Endpoint) -> bool:
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.bind(endpoint)
        if family == socket.AF_INET6:  # there any address that can be bound can also be a route's source
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(probe.getsockname())
                return bool(route.getsockname()[0] == endpoint[0])
        # With net.ipv4.ip_nonlocal_bind, any address can be bound. Only our own can be a route's source.
        probe.connect(probe.getsockname())  # this sends nothing
        return True
    return False


def rank_variables(hosts: Hosts) -> dict[str, dict[int, dict[str, str]]]:
    """By host and rank, the variables that tell a process its global, local and cross rank."""
    result: dict[str, dict[int, dict[str, str]]] = {}
    rank = 0
    for name, count in hosts.items():
        result[name] = {}
        for local_rank in range(count):
            across = [each for each, ranks in hosts.items() if ranks > local_rank]
            values = {
                "RANK": rank,
                "SIZE": sum(hosts.values()),
                "LOCAL_RANK": local_rank,
                "LOCAL_SIZE": count,
            }
            values |= {"CROSS_RANK": across.index(name), "CROSS_SIZE": len(across)}
            result[name][rank] = {f"HOROVOD_{key}": str(value) for key, value in values.items()}
            result[name][rank]["HOROVOD_HOSTNAME"] = name
            rank += 1
    return result
