"""Finding a port for the store that torch.distributed's rank 0 may serve."""

import secrets
import socket

_UNASSIGNED = range(20000, 29400)  # below torchrun's ports, and below those that Linux hands out itself
_reserved: list[socket.socket] = []


def reserve(is_inherited: bool = False) -> int:
    """A free port of this host, which stays ours until this process, or what it becomes, has ended.

    The socket is bound and never listens, so nobody can connect to it. The system gives its port to nobody
    who asks for a free one, such as a job that starts at the same moment. The store can still listen on it,
    because both sockets have SO_REUSEADDR.
    """
    try:
        is_dual = socket.has_dualstack_ipv6()
        _reserved.append(holder := socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET))
        if is_dual:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
    except OSError:  # most programs need no port, and must start on a host that has none to give
        return guess()
    holder.set_inheritable(is_inherited)
    port: int = holder.getsockname()[1]
    return port


def guess() -> int:
    """Guess a port that is likely to be free, for a host that cannot be asked."""
    return secrets.choice(_UNASSIGNED)
