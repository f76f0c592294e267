"""The thread that makes and accepts a process's links, and owns all of their sockets."""

import asyncio
import concurrent.futures
import errno
import math
import resource
import socket
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from engine._clock import LOOK_SECONDS
from engine._errors import is_shortage, log, own_failure
from engine._threads import OnFailure, start_thread
from engine.net._addresses import Endpoint, ipv4_first, is_ipv6, with_number
from engine.net._event_loop import EventLoop, until_ready
from engine.net._protocol import MAX_UNAUTHENTICATED, PLAIN, LinkError, SecurityError, abstract_address
from engine.net._security import Security
from engine.net._socket import Socket
from engine.net._tcp_link import TcpLink

T = TypeVar("T")
_KEEPALIVE_PROBES = 3
_ACCEPT_ATTEMPTS = 10  # a shortage may be brief
_GREETING_SECONDS = 3.0  # when searching for a server, since the port may be another program's


class UnreachableError(LinkError):
    """No endpoint has led to the server. `reasons` has a "host:port: why" for each."""

    def __init__(self, reasons: list[str]) -> None:
        super().__init__("; ".join(reasons))
        self.reasons = reasons


@contextmanager
def _as_link_error() -> Iterator[None]:
    try:
        yield
    except (OSError, asyncio.TimeoutError) as error:
        if is_shortage(error):
            raise
        if isinstance(error, socket.gaierror):
            raise LinkError(f"the name does not resolve ({error.strerror})") from error
        raise LinkError(str(error) or "it did not answer in time") from error


def _has_no_route(error: LinkError) -> bool:
    """Such an error says the least, if a name has addresses in both families."""
    return getattr(error.__cause__, "errno", 0) in (
        errno.ENETUNREACH,
        errno.EAFNOSUPPORT,
        errno.EADDRNOTAVAIL,
    )


def raise_descriptor_limit(peers: int) -> None:
    """Make room for the links to that many peers, as far as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (needed := 4 * peers + 512):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))


class LinkThread:
    """An event loop on a thread of its own.

    The coroutines run on that thread, and `run`, `close` and `disown` are for other threads. An exception
    that ends a task, a callback or the thread itself goes to whoever has called `failures_to`. Time-outs use
    the loop's clock, which stands still while the process is suspended.
    """

    def __init__(self, rank: int, size: int, security: Security, peer_timeout: float) -> None:
        self.rank = rank
        self.size = size
        self.security = security
        self._peer_timeout = peer_timeout
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._on_failure: OnFailure | None = None
        self._thread_error: BaseException | None = None
        self.loop = EventLoop()
        with ExitStack() as undo:
            undo.callback(self.loop.close)
            self.loop.set_exception_handler(self._on_loop_error)
            self._thread = start_thread("engine-links", self.loop.run_forever, self._on_thread_error)
            undo.pop_all()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        # The waits are short so that Python can handle a signal that another thread has received.
        while not concurrent.futures.wait([future], LOOK_SECONDS).done:
            if self._thread_error is not None:
                raise self._thread_error
            self.loop.call_soon_threadsafe(int)  # asyncio does not say if it has failed to wake the thread
        return future.result()

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = self.loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    @contextmanager
    def failures_to(self, on_failure: OnFailure) -> Iterator[None]:
        """`on_failure` is called on the link thread. Outside the block, failures are only logged."""
        self._on_failure = on_failure
        try:
            yield
        finally:
            self._on_failure = None

    def close(self) -> None:
        self.stop_tasks()
        while self._thread.is_alive():
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join(LOOK_SECONDS)
        self.loop.close()
        self.disown()

    def stop_tasks(self, first: Callable[[], object] = int) -> None:
        """Call `first` on the link thread, and then cancel all tasks, unless the thread has failed."""

        async def stop() -> None:
            first()
            await self.cancel_all()

        try:
            if self._thread_error is None:
                self.run(stop())
        except Exception as error:
            if error is not self._thread_error:
                raise

    def disown(self) -> None:
        """Close only this process's descriptors. In a forked child they would hide the parent's death."""
        for each in list(self._sockets):
            each.close()

    def shut_down_sockets(self) -> None:
        """Make the other end of each link see that it has closed."""
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    async def cancel_all(self) -> None:
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

    def listen(self, address: str, port: int) -> socket.socket:
        """An empty address stands for all of this host's, in both families."""
        if not address and socket.has_dualstack_ipv6():
            return self._listen((address, port), socket.AF_INET6, is_dual=True)
        return self._listen((address, port), socket.AF_INET6 if is_ipv6(address) else socket.AF_INET)

    def listen_locally(self, secret: bytes) -> socket.socket:
        """Listen on a Unix socket, which opens no network port. `connect_locally` finds it by the secret."""
        return self._listen(abstract_address(secret), socket.AF_UNIX)

    def _listen(self, address: tuple[str, int] | bytes, family: int, is_dual: bool = False) -> socket.socket:
        listener = socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual
        )
        listener.setblocking(False)
        self._sockets.add(listener)
        return listener

    async def connect(
        self, address: str, port: int, secret: bytes, peer: int, timeout: float | None = None
    ) -> TcpLink:
        """Connect to the rank `peer`.

        `timeout` limits the wait for its greeting. By default there is no limit, because a rank that is only
        busy may take any time to accept.
        """
        with _as_link_error():
            endpoints = await asyncio.wait_for(self._resolve(address, port), self._peer_timeout)
        failures = []
        for family, endpoint in endpoints:
            try:
                return await self._connect_to(family, endpoint, secret, peer, timeout)
            except SecurityError:
                raise
            except LinkError as error:
                failures.append(error)
        raise next((each for each in failures if not _has_no_route(each)), failures[0])

    async def _resolve(self, address: str, port: int) -> list[tuple[int, Endpoint]]:
        """A name is looked up anew each time, since a scheduler may publish it only once its host is up."""
        with suppress(socket.gaierror):  # a number needs no thread
            return ipv4_first(
                socket.getaddrinfo(address, port, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)
            )
        return ipv4_first(await self.loop.getaddrinfo(address, port, type=socket.SOCK_STREAM))

    async def _connect_to(
        self, family: int, endpoint: Endpoint, secret: bytes, peer: int, timeout: float | None
    ) -> TcpLink:
        with _as_link_error():
            link = self._link(socket.socket(family))
        try:
            with _as_link_error():
                connecting = self.loop.sock_connect(link.socket.socket, endpoint)
                await asyncio.wait_for(connecting, timeout or self._peer_timeout)
                await asyncio.wait_for(link.expect_banner(), timeout)
            await link.respond(secret, self.rank, peer)
        except BaseException:
            link.socket.close()
            raise
        return link

    async def connect_locally(self, secret: bytes) -> TcpLink:
        link = self._link(socket.socket(socket.AF_UNIX))
        await self.loop.sock_connect(link.socket.socket, abstract_address(secret))
        await link.expect_banner()
        await link.respond(secret, self.rank, 0)
        return link

    async def find_server(
        self, endpoints: Sequence[tuple[str, int]], secret: bytes, seconds: float
    ) -> TcpLink:
        """Try the endpoints in turn, for that long, until one of them is rank 0 of this job."""
        deadline = self.loop.time() + seconds
        pause, reasons = 0.002, {}
        while True:
            for host, port in endpoints:
                try:
                    return await self.connect(host, port, secret, 0, _GREETING_SECONDS)
                except SecurityError:
                    raise
                except LinkError as error:
                    is_refusal = isinstance(error.__cause__, ConnectionRefusedError)
                    reasons[with_number(host, port)] = "nothing listens there" if is_refusal else str(error)
            if self.loop.time() > deadline:
                raise UnreachableError([f"{where}: {why}" for where, why in reasons.items()])
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.1)

    async def serve(
        self,
        listener: socket.socket,
        secret: bytes,
        on_link: Callable[[TcpLink], Awaitable[None]],
        on_refusal: Callable[[int, SecurityError], None] = lambda rank, error: None,
        is_peer_expected: Callable[[], bool] = lambda: False,
        timeout: float | None = None,
    ) -> None:
        """Accept connections until cancelled, and pass each one that authenticates to `on_link`.

        A connection is dropped if its handshake fails or takes longer than `timeout`, or if `on_link` raises
        LinkError. A connection that cannot be accepted for lack of resources may come from outside the job,
        so that is a failure only while a peer is expected.
        """
        unauthenticated: dict[TcpLink, asyncio.Task[None]] = {}

        async def admit(link: TcpLink) -> None:
            try:
                await asyncio.wait_for(link.accept(secret, self.rank), timeout)
                unauthenticated.pop(link)
                if not 0 <= link.peer < self.size:
                    raise LinkError("it claims a rank that the job does not have")
                return await on_link(link)
            except SecurityError as error:
                on_refusal(link.peer, error)
            except (LinkError, asyncio.TimeoutError):
                pass
            except asyncio.CancelledError:
                if link not in unauthenticated:
                    raise
            except Exception as error:
                self._fail(error)
            unauthenticated.pop(link, None)
            link.socket.close()

        while True:
            link = await self._accept(listener, is_peer_expected)
            unauthenticated[link] = self.spawn(admit(link))
            await asyncio.sleep(0)
            if len(unauthenticated) > self.size + MAX_UNAUTHENTICATED:
                next(iter(unauthenticated.values())).cancel()

    async def _accept(self, listener: socket.socket, is_peer_expected: Callable[[], bool]) -> TcpLink:
        shortages = 0
        while True:
            await until_ready(listener.fileno(), writing=False)
            try:
                connection = listener.accept()[0]
            except OSError as error:  # it was reset already, or there is no descriptor to spare
                shortages += is_shortage(error)
                if shortages >= _ACCEPT_ATTEMPTS and is_peer_expected():
                    raise
                await asyncio.sleep(LOOK_SECONDS if is_shortage(error) else 0.01)
            else:
                return self._link(connection)

    def _fail(self, error: BaseException) -> None:
        if (on_failure := self._on_failure) is None:
            log(own_failure(self.rank, error))
        else:
            on_failure(error)

    def _on_task_done(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context and "exception" in context:  # a callback has raised
            self._fail(context["exception"])
        elif self._thread_error is None:  # once the thread has failed, unfinished tasks are no news
            loop.default_exception_handler(context)

    def _on_thread_error(self, error: BaseException) -> None:
        self._thread_error = error
        self._fail(error)

    def _link(self, connection: socket.socket) -> TcpLink:
        self._sockets.add(connection)
        if connection.family == socket.AF_UNIX:
            return TcpLink(Socket(connection), Security(PLAIN))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel answers these probes, so they find a host that is gone and spare a rank that is busy.
        interval = min(math.ceil(self._peer_timeout / (_KEEPALIVE_PROBES + 1)), 32767)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _KEEPALIVE_PROBES)
        return TcpLink(Socket(connection), self.security)
