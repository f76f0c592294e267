"""The rendezvous of the ranks of one host, in `init()`.

The first rank is the root, and listens. Every other rank connects and sends its peer info. Once all have done
so and their settings agree, the root hands out the shared memory file. Each rank starts its engine, and waits
at a barrier for the others. From then on the ranks watch each other through the shared memory, and hold no
socket.
"""

import errno
import os
import selectors
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from typing import Any, NamedTuple

from engine._clock import LOOK_SECONDS, Deadline
from engine._cores import usable_cores
from engine._errors import EngineError, PeerError, is_shortage, list_ranks, own_failure, who_has_what
from engine._settings import Settings
from engine.net._placement import host
from engine.net._protocol import CLIENT, MAX_UNAUTHENTICATED, SERVER, LinkError, abstract_address
from engine.net._unix_link import UnixLink, new_socket


class HostResources(NamedTuple):
    memory: FileIO
    cores: int  # how many the ranks may use between them
    is_one_host: bool  # false if ENGINE_HOST_ID tells the ranks apart


def check_agreement(shared: Mapping[int, Mapping[str, str]]) -> None:
    """`shared` has each rank's value of the settings that must be equal."""
    for name in next(iter(shared.values())):
        values = [(rank, each[name]) for rank, each in shared.items()]
        if len({value for _, value in values}) > 1:
            raise ValueError(f"{name} must be the same on all ranks, but {who_has_what(values)}")


def absent(ranks: list[int], settings: Settings, detail: str = "") -> PeerError:
    limit = f"{settings.start_timeout:g} s (ENGINE_START_TIMEOUT)"
    return PeerError(f"{list_ranks(ranks)} did not call init() within {limit}{detail}", ranks[0])


def lost_during_init(rank: int, reason: str) -> PeerError:
    return PeerError(f"rank {rank} was lost during init(): {reason}", rank)


def as_message(error: BaseException, rank: int) -> dict[str, Any]:
    """The message that makes the other ranks raise when `init()` has failed on this one."""
    if not isinstance(error, PeerError | ValueError):
        error = lost_during_init(rank, own_failure(rank, error))
    return {"error": str(error), "rank": getattr(error, "rank", None)}


def raise_if_error(message: dict[str, Any]) -> dict[str, Any]:
    if "error" not in message:
        return message
    raise (
        ValueError(message["error"])
        if message["rank"] is None
        else PeerError(message["error"], message["rank"])
    )


@contextmanager
def rendezvous(
    rank: int, ranks: list[int], secret: bytes, settings: Settings, new_memory: Callable[[], FileIO]
) -> Iterator[HostResources]:
    """The caller starts its engine inside the block. Leaving the block waits until every rank has done so."""
    with ExitStack() as sockets:
        participant = (_Root if rank == ranks[0] else _Client)(rank, ranks, secret, settings, sockets)
        try:
            yield participant.join(new_memory)
            participant.barrier()
        except Exception as error:
            participant.share_failure(error)
            raise


class _Participant:
    def __init__(
        self, rank: int, ranks: list[int], secret: bytes, settings: Settings, sockets: ExitStack
    ) -> None:
        self.rank = rank
        self.all_ranks = ranks
        self.secret = secret
        self.settings = settings
        self.sockets = sockets
        self.deadline = Deadline(settings.start_timeout)

    def own_info(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "shared": {"HOROVOD_SIZE": str(len(self.all_ranks)), **self.settings.shared()},
            "affinity": sorted(os.sched_getaffinity(0)),
            "host": host(self.settings),
            "seconds_left": self.deadline.left(),
        }

    def share_failure(self, error: Exception) -> None:
        """Tell the other ranks why the rendezvous has failed. Only the root has links for that."""


@contextmanager
def _blaming(rank: int) -> Iterator[None]:
    try:
        yield
    except LinkError as error:
        raise lost_during_init(rank, str(error)) from None


class _Client(_Participant):
    def join(self, new_memory: Callable[[], FileIO]) -> HostResources:
        timeout = self.settings.start_timeout + self.settings.peer_timeout
        self.link = UnixLink(self._connect(), self.secret, CLIENT, timeout)
        with _blaming(self.all_ranks[0]):
            self.link.respond()
            self.link.send(self.own_info())
            reply, descriptors = self._receive()
        return HostResources(FileIO(descriptors[0], "r+"), reply["cores"], reply["is_one_host"])

    def barrier(self) -> None:
        with _blaming(self.all_ranks[0]):
            with suppress(LinkError):  # a root that has gone may have sent its reason first
                self.link.send({})
            self._receive()

    def _connect(self) -> socket.socket:
        connection = self.sockets.enter_context(new_socket())
        pause = 0.0005
        while number := connection.connect_ex(abstract_address(self.secret)):
            if is_shortage(error := OSError(number, os.strerror(number))):
                raise error
            if self.deadline.has_passed():
                raise absent(self.all_ranks[:1], self.settings)
            time.sleep(pause)
            pause = min(2 * pause, 0.02)
        return connection

    def _receive(self) -> tuple[dict[str, Any], list[int]]:
        message, descriptors = self.link.receive()
        return raise_if_error(message), descriptors


class _Root(_Participant):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.links: list[UnixLink] = []  # in the order of their arrival
        self.ranks: dict[UnixLink, int] = {}
        self.infos = {self.rank: self.own_info()}

    def join(self, new_memory: Callable[[], FileIO]) -> HostResources:
        if len(self.all_ranks) > 1:
            self._gather()
        check_agreement({rank: each["shared"] for rank, each in self.infos.items()})
        is_one_host = len({each["host"] for each in self.infos.values()}) == 1
        cores = usable_cores({core for each in self.infos.values() for core in each["affinity"]})
        with ExitStack() as undo:
            memory = undo.enter_context(new_memory())
            for link, rank in self.ranks.items():
                with _blaming(rank):
                    link.send({"cores": cores, "is_one_host": is_one_host}, [memory.fileno()])
            undo.pop_all()
        return HostResources(memory, cores, is_one_host)

    def barrier(self) -> None:
        for link, rank in self.ranks.items():
            with _blaming(rank):
                link.receive()
        self._broadcast({})

    def share_failure(self, error: Exception) -> None:
        with suppress(OSError):  # if this fails, the ranks still see their links close
            self._broadcast(as_message(error, self.rank))

    def _broadcast(self, message: dict[str, Any]) -> None:
        for link in self.links:
            if link.is_authenticated:
                with suppress(LinkError):  # the others will find that rank missing soon enough
                    link.send(message)

    def _gather(self) -> None:
        # The listener closes before any rank goes on, so a rank's next init() cannot reach it.
        with new_socket() as listener, selectors.DefaultSelector() as self.selector:
            try:
                listener.bind(abstract_address(self.secret))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                raise EngineError("another process is rank 0 of a job with this ENGINE_JOB_SECRET") from None
            listener.listen(socket.SOMAXCONN)
            self.selector.register(listener, selectors.EVENT_READ)
            while missing := [rank for rank in self.all_ranks if rank not in self.infos]:
                if self.deadline.has_passed():
                    raise absent(missing, self.settings)
                for key, _ in self.selector.select(LOOK_SECONDS):
                    if key.data is None:
                        self._accept(listener)
                    elif key.data in self.links:
                        self._on_readable(key.data)

    def _accept(self, listener: socket.socket) -> None:
        connection = self.sockets.enter_context(listener.accept()[0])
        link = UnixLink(connection, self.secret, SERVER, self.settings.peer_timeout)
        self.selector.register(link.socket, selectors.EVENT_READ, link)
        self.links.append(link)
        with suppress(LinkError):  # it is dropped when we next read from it
            link.greet()
        unauthenticated = [each for each in self.links if not each.is_authenticated]
        if len(unauthenticated) > len(self.all_ranks) + MAX_UNAUTHENTICATED:
            self._drop(unauthenticated[0])

    def _on_readable(self, link: UnixLink) -> None:
        if link in self.ranks:  # a registered rank sends nothing now, so it must have disconnected
            with _blaming(self.ranks[link]):
                link.receive()
            return
        try:
            if not link.is_authenticated:
                return link.confirm()
            info = link.receive()[0]
        except LinkError:
            return self._drop(link)
        rank = info["rank"]
        if rank in self.infos:
            raise ValueError(f"two processes claim to be rank {rank}; check HOROVOD_RANK")
        self.ranks[link] = rank
        self.infos[rank] = info
        self.deadline.shorten(info["seconds_left"])

    def _drop(self, link: UnixLink) -> None:
        self.selector.unregister(link.socket)
        self.links.remove(link)
        link.socket.close()
