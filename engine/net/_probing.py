"""Testing at which of their addresses other hosts can be reached.

Each host listens, and the others connect to its addresses. Some addresses, such as that of Docker's bridge,
exist on every host. So the handshake uses a secret that depends on the host's name, and succeeds only if the
intended host has answered.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from engine._settings import MAX_RANKS
from engine.net._interfaces import usable_interfaces
from engine.net._link_thread import LinkThread
from engine.net._protocol import PLAIN, LinkError, derive_secret
from engine.net._security import Security
from engine.net._tcp_link import TcpLink

_STEP_SECONDS = 2.0  # for each of connecting, the greeting and the rest of the handshake
_PROBE_SECONDS = 3 * _STEP_SECONDS
_MAX_CONCURRENT = 64


class Prober:
    """Answers the probes of other hosts until it is closed, and makes this host's own."""

    def __init__(self, secret: bytes, host: str, allowed: Sequence[str], prefers_ipv6: bool = False) -> None:
        self._secret = secret
        self._link_thread = link_thread = LinkThread(0, MAX_RANKS, Security(PLAIN), _PROBE_SECONDS)
        with ExitStack() as undo:
            undo.callback(link_thread.close)
            self._listener = link_thread.listen("", 0)
            port = self._listener.getsockname()[1]
            self.endpoints: Mapping[str, Any] = {
                "addresses": usable_interfaces(allowed, prefers_ipv6),
                "port": port,
            }
            serving = link_thread.serve(self._listener, self._secret_of(host), _close, timeout=_PROBE_SECONDS)
            link_thread.loop.call_soon_threadsafe(link_thread.spawn, serving)
            undo.pop_all()

    def close(self) -> None:
        self._link_thread.close()

    def probe(self, targets: Sequence[Sequence[Any]]) -> list[str | None]:
        """Try each (host, address, port). Its result is the local address that reached it, or None."""

        async def probe_all() -> list[str | None]:
            limit = asyncio.Semaphore(_MAX_CONCURRENT)
            return await asyncio.gather(*(self._probe(limit, *target) for target in targets))

        return self._link_thread.run(probe_all())

    async def _probe(self, limit: asyncio.Semaphore, host: str, address: str, port: int) -> str | None:
        async with limit:
            connecting = self._link_thread.connect(address, port, self._secret_of(host), 0, _STEP_SECONDS)
            try:
                link = await asyncio.wait_for(connecting, _PROBE_SECONDS)
            except (LinkError, asyncio.TimeoutError):
                return None
            with closing(link.socket):
                return str(link.socket.socket.getsockname()[0])

    def _secret_of(self, host: str) -> bytes:
        return derive_secret(self._secret, f"probe {host}".encode())


async def _close(link: TcpLink) -> None:
    link.socket.close()
