"""Opening a transport's connections when it first needs them, and learning which ranks have gone.

Ranks that have a connection also keep a control channel, which is handed to compiled code once it is open.
"""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from engine._errors import warn
from engine._threads import OnFailure
from engine.backends._interface import FailureKind
from engine.backends.gloo._tcp import TcpNetwork
from engine.backends.network._control import Control
from engine.net._bootstrap import PeerTable
from engine.net._link_thread import LinkThread
from engine.net._protocol import LinkError, SecurityError
from engine.net._tcp_link import TcpLink

_CONTROL = -1  # stands for the control channel where a transport's number is expected
# A rank that refuses a connection may have shut down because another has failed. The control channels get
# this long to bring that news, so that the right rank is named.
_DIAGNOSIS_SECONDS = 0.5


class ConnectionManager:
    """All methods but `running` run on the link thread."""

    def __init__(
        self, link_thread: LinkThread, network: TcpNetwork, control: Control, peers: PeerTable, secret: bytes
    ) -> None:
        self._control = control
        self._link_thread = link_thread
        self._network = network
        self._peers = peers
        self._secret = secret
        # A rank's event is set once there is a control channel to it, or there can be none.
        self._control_ready: dict[int, asyncio.Event] = {}
        self._connecting: dict[int, set[asyncio.Task[None]]] = defaultdict(set)  # data links, by rank
        self._early: list[tuple[int, TcpLink]] = []  # accepted before this rank has made their transport
        self._wanted: list[tuple[int, int]] = []  # the (transport, rank) of links that may not be open yet
        self._serving: asyncio.Task[None] | None = None

    @contextmanager
    def running(self, listener: socket.socket, on_failure: OnFailure) -> Iterator[None]:
        """After a failure, some transport may never get its link, so `on_failure` must halt the job."""

        def fail(error: BaseException) -> None:
            on_failure(error)
            with suppress(OSError):  # a rank without a control channel would otherwise wait for a greeting
                listener.shutdown(socket.SHUT_RDWR)
            self._stop_work()

        try:
            with self._link_thread.failures_to(fail):
                self._link_thread.run(self._open(listener))
                yield
        finally:
            self._link_thread.stop_tasks(self._stop_work)

    async def _open(self, listener: socket.socket) -> None:
        self._link_thread.loop.add_reader(self._network.requests, self._on_requests)
        self._link_thread.loop.add_reader(self._control.departures, self._on_departures)
        self._serving = self._link_thread.spawn(
            self._link_thread.serve(listener, self._secret, self._on_link, self._on_refusal, self._lacks_link)
        )

    def _stop_work(self) -> None:
        self._link_thread.loop.remove_reader(self._network.requests)
        self._link_thread.loop.remove_reader(self._control.departures)
        if self._serving is not None:
            self._serving.cancel()
            self._serving = None

    def _lacks_link(self) -> bool:
        self._wanted = [each for each in self._wanted if self._network.lacks_link(*each)]
        return bool(self._wanted)

    def _on_requests(self) -> None:
        wanted = self._network.take_requests()
        self._attach_early()
        self._wanted += wanted
        self._lacks_link()  # this drops the links that are open from the list
        for transport, rank in wanted:
            if rank not in self._control_ready:
                self._control_ready[rank] = asyncio.Event()
                self._link_thread.spawn(self._connect_control(rank))
            if self._link_thread.rank < rank:
                task = self._link_thread.spawn(self._connect_data(rank, transport))
                self._connecting[rank].add(task)
                task.add_done_callback(self._connecting[rank].discard)

    def _attach_early(self) -> None:
        self._early = [
            (transport, link)
            for transport, link in self._early
            if not self._network.attach(transport, link.peer, link.socket)
        ]

    async def _connect(self, rank: int, transport: int) -> TcpLink:
        peer = self._peers[rank]
        try:
            link = await self._link_thread.connect(peer["address"], peer["port"], self._secret, rank)
        except SecurityError as error:
            self._on_refusal(rank, error)
            raise
        await link.send({"transport": transport})
        return link

    async def _connect_control(self, rank: int) -> None:
        try:
            self._control.attach(rank, (await self._connect(rank, _CONTROL)).socket)
        except LinkError:
            await self._mark_gone(rank, FailureKind.UNREACHABLE)
        self._control_ready[rank].set()

    async def _connect_data(self, rank: int, transport: int) -> None:
        await self._control_ready[rank].wait()
        try:
            link = await self._connect(rank, transport)
            await link.receive()
            self._network.attach(transport, rank, link.socket)
        except LinkError:
            self._link_thread.spawn(self._mark_gone(rank, FailureKind.UNREACHABLE))

    async def _on_link(self, link: TcpLink) -> None:
        transport = (await link.receive()).get("transport")
        if type(transport) is not int or not _CONTROL <= transport < 2**63:
            raise LinkError("it sent a malformed message")
        if transport != _CONTROL:
            await link.send({})
            self._early.append((transport, link))
            return self._attach_early()
        self._control.attach(link.peer, link.socket)
        self._control_ready.setdefault(link.peer, asyncio.Event()).set()

    def _on_refusal(self, rank: int, error: SecurityError) -> None:
        warn(f"rank {self._link_thread.rank} has no secure link with rank {rank}: {error}")

    def _on_departures(self) -> None:
        for rank, kind in self._control.take_gone():
            self._link_thread.spawn(self._mark_gone(rank, kind))

    async def _mark_gone(self, rank: int, kind: FailureKind) -> None:
        """Pending connections are awaited first, since the rank may have sent all that we need on them."""
        self._control_ready[rank].set()
        if kind == FailureKind.UNREACHABLE:
            await asyncio.sleep(_DIAGNOSIS_SECONDS)
        await asyncio.gather(*self._connecting[rank])
        self._network.mark_gone(rank, kind)
