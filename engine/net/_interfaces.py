"""This host's network interfaces and addresses, and choosing among them."""

import fcntl
import socket
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from engine.net._addresses import Endpoint, ipv4_first, is_loopback, own_address

_SIOCGIFFLAGS, _SIOCGIFADDR = 0x8913, 0x8915
_IFF_UP = 1
_LINK_SCOPE = 0x20
_TEMPORARY_OR_DEPRECATED, _TENTATIVE_OR_DUPLICATE = 0x01 | 0x20, 0x40 | 0x08  # flags of an IPv6 address
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def _ipv6_addresses() -> dict[str, str]:
    """By interface, a lasting address if it has one. A link-local one would mean nothing on another host."""
    try:
        rows = [line.split() for line in Path("/proc/net/if_inet6").read_text().splitlines()]
    except FileNotFoundError:  # the kernel has no IPv6
        return {}
    rows.sort(key=lambda row: not int(row[4], 16) & _TEMPORARY_OR_DEPRECATED)
    return {
        name: socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits))
        for digits, _, _, scope, flags, name in rows
        if int(scope, 16) != _LINK_SCOPE and not int(flags, 16) & _TENTATIVE_OR_DUPLICATE
    }


def interfaces(prefers_ipv6: bool = False) -> dict[str, str]:
    """Maps the name of each interface that is up, and has an address, to that address."""
    found, ipv6 = {}, _ipv6_addresses()
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            with suppress(OSError):
                if not struct.unpack_from("H", fcntl.ioctl(probe, _SIOCGIFFLAGS, request), 16)[0] & _IFF_UP:
                    continue
                if name in ipv6:
                    found[name] = ipv6[name]
                if not (prefers_ipv6 and name in ipv6):
                    found[name] = socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
    return found


def loopback() -> str:
    return "::1" if ":" in interfaces().get("lo", "") else "127.0.0.1"


def usable_interfaces(allowed: Sequence[str] = (), prefers_ipv6: bool = False) -> dict[str, str]:
    """The `allowed` interfaces that this host has, in that order. By default, all but loopback are."""
    known = interfaces(prefers_ipv6)
    names = allowed or [name for name, address in known.items() if not is_loopback(address)]
    return {name: known[name] for name in names if name in known}


def allowed_interfaces(environ: Mapping[str, str]) -> list[str]:
    """The interfaces to which the user has limited the job. The list is empty if there is no limit."""
    return split_names(environ.get(_variable_in(environ), ""))


def chosen_address(environ: Mapping[str, str], prefers_ipv6: bool = False) -> str | None:
    """The address of the first allowed interface that this host has, or None if the user has named none."""
    if not (allowed := allowed_interfaces(environ)):
        return None
    if usable := usable_interfaces(allowed, prefers_ipv6):
        return next(iter(usable.values()))
    variable = _variable_in(environ)
    raise ValueError(
        f"{variable} is {environ[variable]!r}, but the interfaces of {socket.gethostname()} that are "
        f"up and have an address are: {', '.join(interfaces())}"
    )


def address_towards(server: tuple[str, int]) -> str:
    """The address at which the other clients of a server are likely to reach this host."""
    *first, last = ipv4_first(socket.getaddrinfo(*server, type=socket.SOCK_DGRAM))

    def look_up(family: int, endpoint: Endpoint) -> str:
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(endpoint)  # this only looks up the route, and sends nothing
            return server[0] if is_loopback(own_address(route)) else own_address(route)

    for each in first:
        with suppress(OSError):
            return look_up(*each)
    return look_up(*last)


def _variable_in(environ: Mapping[str, str]) -> str:
    return INTERFACE_VARIABLE if split_names(environ.get(INTERFACE_VARIABLE, "")) else "HOROVOD_GLOO_IFACE"


def split_names(names: str) -> list[str]:
    return names.replace(",", " ").split()
