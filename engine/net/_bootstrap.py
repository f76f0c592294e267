"""The bootstrap over TCP, in which `init()` learns of the ranks on other hosts.

Rank 0 is the root. Unless a port is given, it listens on the first free one of a few ports that are derived
from the secret. Every other rank connects and sends its *peer info*. Once all have done so, the root stops
listening and sends everyone the *peer table*. That has every rank's peer info, with the address at which the
rank accepts connections.
"""

import asyncio
import errno
import secrets
import socket
from contextlib import suppress
from typing import Any

from engine._errors import EngineError, PeerError
from engine._settings import RENDEZVOUS_VARIABLE, Settings
from engine.net._addresses import is_loopback, own_address, split_port
from engine.net._interfaces import loopback
from engine.net._link_thread import LinkThread, UnreachableError
from engine.net._placement import Placement
from engine.net._protocol import LinkError, SecurityError, derive_secret
from engine.net._rendezvous import absent, as_message, check_agreement, lost_during_init, raise_if_error
from engine.net._tcp_link import TcpLink

PeerTable = list[dict[str, Any]]
_PORTS = range(20000, 32000)  # below those that Linux gives to outgoing connections
_PORTS_TRIED = 4
_LINGER_SECONDS = 3.0  # the root waits this long after a failure, so that more ranks learn the reason
_PEER_INFO_BYTES = 4096


def ports_of(address: str, secret: bytes) -> tuple[str, list[int]]:
    name, port = split_port(address)
    if port is None:
        draws = (derive_secret(secret, b"port %d" % index) for index in range(_PORTS_TRIED))
        return name, [_PORTS[int.from_bytes(draw, "big") % len(_PORTS)] for draw in draws]
    if not (name and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(
            f"{RENDEZVOUS_VARIABLE} has {address!r}, but must have HOST or HOST:PORT, "
            "with an IPv6 address in brackets"
        )
    return name, [int(port)]


async def bootstrap(
    link_thread: LinkThread, placement: Placement, settings: Settings, info: dict[str, Any]
) -> tuple[PeerTable, bytes]:
    """Returns the peer table, and a secret for this `init()` alone. The "address" in `info` may be None."""
    candidates = [ports_of(address, placement.secret) for address in placement.addresses or [loopback()]]
    if placement.rank:
        reply = await _join(link_thread, placement.secret, candidates, settings, info)
    else:
        reply = await _Root(link_thread, settings, info).run(placement.secret, *candidates[0])
    return reply["peers"], derive_secret(placement.secret, reply["nonce"].encode())


def _no_link(link_thread: LinkThread, rank: int, error: SecurityError) -> Exception:
    if link_thread.security.problem:
        return ValueError(link_thread.security.problem)
    return PeerError(f"rank {link_thread.rank} has no secure link with rank {rank}: {error}", rank)


async def _join(
    link_thread: LinkThread,
    secret: bytes,
    candidates: list[tuple[str, list[int]]],
    settings: Settings,
    info: dict[str, Any],
) -> dict[str, Any]:
    link = await _find_root(link_thread, secret, candidates, settings)
    try:
        await link.send(info | {"route": own_address(link.socket.socket)})
        receiving = link.receive(_PEER_INFO_BYTES * link_thread.size)
        return raise_if_error(
            await asyncio.wait_for(receiving, settings.start_timeout + settings.peer_timeout)
        )
    except (LinkError, asyncio.TimeoutError) as error:
        raise lost_during_init(0, str(error) or "it did not answer in time") from None
    finally:
        link.socket.close()


async def _find_root(
    link_thread: LinkThread, secret: bytes, candidates: list[tuple[str, list[int]]], settings: Settings
) -> TcpLink:
    problem = link_thread.security.problem
    seconds = min(settings.start_timeout, _LINGER_SECONDS) if problem else settings.start_timeout
    endpoints = [(name, port) for name, ports in candidates for port in ports]
    try:
        return await link_thread.find_server(endpoints, secret, seconds)
    except SecurityError as error:
        raise _no_link(link_thread, 0, error) from None
    except UnreachableError as error:
        if problem:
            raise ValueError(problem) from None
        raise absent([0], settings, f"; tried {error.reasons[0]}") from None


class _Root:
    def __init__(self, link_thread: LinkThread, settings: Settings, info: dict[str, Any]) -> None:
        self.link_thread = link_thread
        self.settings = settings
        self.infos: dict[int, dict[str, Any]] = {0: info | {"route": loopback()}}
        self.links: list[TcpLink] = []
        self.missing = set(range(1, link_thread.size))
        self.deadline = link_thread.loop.time() + settings.start_timeout
        self.failure: BaseException | None = None
        self.changed = asyncio.Event()

    async def run(self, secret: bytes, name: str, ports: list[int]) -> dict[str, Any]:
        if self.link_thread.security.problem:
            self._fail(ValueError(self.link_thread.security.problem))
        # The listener closes before any rank goes on, so a rank's next init() cannot reach it.
        with self._listen(name, ports) as listener, self.link_thread.failures_to(self._fail):
            serving = self.link_thread.spawn(
                self.link_thread.serve(listener, secret, self._register, self._on_refusal, lambda: True)
            )
            while self.missing and (left := self.deadline - self.link_thread.loop.time()) > 0:
                self.changed.clear()
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self.changed.wait(), left)
            serving.cancel()
            await self.link_thread.cancel_all()
        try:
            if self.failure or self.missing:
                raise self.failure or absent(sorted(self.missing), self.settings)
            check_agreement({rank: each.pop("shared") for rank, each in self.infos.items()})
            reply = {"peers": self._peer_table(), "nonce": secrets.token_hex(16)}
        except Exception as error:
            with suppress(OSError):  # if this fails, the ranks still see their links close
                await self._broadcast(as_message(error, 0))
            raise
        await self._broadcast(reply)
        return reply

    def _listen(self, name: str, ports: list[int]) -> socket.socket:
        # Any other name is not looked up, since on its own host it may stand for a loopback address.
        address = loopback() if name == "localhost" else name if is_loopback(name) else ""
        for port in ports:
            try:
                return self.link_thread.listen(address, port)
            except OSError as error:
                if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                    raise
        raise EngineError(
            f"rank 0 cannot listen on any of the ports {ports}; give one in {RENDEZVOUS_VARIABLE}"
        )

    def _fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.deadline = min(self.deadline, self.link_thread.loop.time() + _LINGER_SECONDS)
        self.changed.set()

    def _on_refusal(self, rank: int, error: SecurityError) -> None:
        self.missing.discard(rank)
        self._fail(_no_link(self.link_thread, rank, error))

    async def _register(self, link: TcpLink) -> None:
        info = await link.receive()
        if not info.keys() >= self.infos[0].keys():
            raise LinkError("it sent a malformed message")
        self.links.append(link)
        if link.peer in self.infos:
            return self._fail(ValueError(f"two processes claim to be rank {link.peer}; check HOROVOD_RANK"))
        self.infos[link.peer] = info
        self.missing.discard(link.peer)
        self.changed.set()
        try:
            await link.receive()  # the rank sends nothing more, so this only notices if it disconnects
        except LinkError as error:
            self._fail(lost_during_init(link.peer, str(error)))

    def _peer_table(self) -> PeerTable:
        """Give an address to each rank that has chosen no interface.

        It is the one from which that rank reached the root. The root, and any rank that came over loopback,
        gets the address at which other hosts reached the root.
        """
        ours = (own_address(link.socket.socket) for link in self.links)
        outside = next((address for address in ours if not is_loopback(address)), loopback())
        peers = [self.infos[rank] for rank in range(self.link_thread.size)]
        for each in peers:
            route = each.pop("route")
            each["address"] = each["address"] or (outside if is_loopback(route) else route)
        return peers

    async def _broadcast(self, message: dict[str, Any]) -> None:
        for link in self.links:
            with suppress(LinkError):  # the others will find that rank missing soon enough
                await link.send(message)
            link.socket.close()
