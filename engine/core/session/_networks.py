"""Setting up Gloo or MPI for a job."""

import os
from contextlib import ExitStack
from typing import Any

from engine._settings import Settings
from engine._threads import OnFailure, start_thread
from engine.backends.gloo import _loading
from engine.backends.gloo._connections import ConnectionManager
from engine.backends.gloo._tcp import TcpNetwork
from engine.backends.mpi._control_channel import MpiControlSocket
from engine.backends.mpi._network import MpiNetwork
from engine.backends.network._control import Control
from engine.net import _mpi
from engine.net._addresses import is_ipv6, is_loopback, split_port
from engine.net._bootstrap import PeerTable, bootstrap
from engine.net._interfaces import chosen_address, loopback
from engine.net._link_thread import LinkThread, raise_descriptor_limit
from engine.net._placement import Placement
from engine.net._rendezvous import as_message, check_agreement, raise_if_error
from engine.net._security import TRANSPORT_VARIABLE, Security, wants_tls


def _bootstrap_over_mpi(communicator: Any, info: dict[str, Any]) -> PeerTable:
    peers = _mpi.allgather(communicator, info)
    check_agreement({rank: each["shared"] for rank, each in enumerate(peers)})
    return peers


class Mpi:
    name = "mpi"

    def __init__(self, placement: Placement, undo: ExitStack) -> None:
        self._library = _mpi.library()
        if self._library.Query_thread() < self._library.THREAD_MULTIPLE:
            raise ValueError(
                "the engine calls MPI beside the program, which needs MPI_THREAD_MULTIPLE; "
                "leave mpi4py.rc.thread_level at its default, or set ENGINE_BACKEND=gloo"
            )
        self._communicator = placement.communicator
        self._undo = undo

    def bootstrap(self, info: dict[str, Any]) -> PeerTable:
        """Exchange the ranks' details.

        After this, each rank must report once whether it has started, because a wait in MPI has no time-out.
        """
        peers = _bootstrap_over_mpi(self._communicator, info)
        self._own = self._communicator.Dup()
        self._own.Set_errhandler(self._library.ERRORS_RETURN)
        self._has_reported = False
        self._undo.push(self._report_failure)
        return peers

    def _report_failure(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not self._has_reported:
            _mpi.allgather(self._own, as_message(error, self._own.rank))

    def open(self, control: Control) -> MpiNetwork:
        self._undo.callback(control.close)
        self._control = control
        return MpiNetwork(control, self._library, self._own)

    def start(self, nodes: list[int], on_failure: OnFailure) -> None:
        """Open control channels to ranks at power-of-two distances, unless they share our memory."""
        self._has_reported = True
        for message in _mpi.allgather(self._own, {}):
            raise_if_error(message)
        rank, size = self._own.rank, self._own.size
        steps = range((size - 1).bit_length())
        for peer in {(rank + sign * 2**step) % size for step in steps for sign in (1, -1)}:
            if nodes[peer] != nodes[rank]:
                self._control.attach(peer, MpiControlSocket(self._own, peer), has_received=True)

    def disown(self) -> None:
        pass


class Gloo:
    name = "gloo"

    def __init__(self, placement: Placement, settings: Settings, undo: ExitStack) -> None:
        self._make_group = _loading.gloo_module().GlooGroup
        self._placement = placement
        self._settings = settings
        self._undo = undo
        roots = [split_port(each)[0] for each in placement.addresses]
        self._address = chosen_address(os.environ, prefers_ipv6=any(map(is_ipv6, roots)))
        if all(map(is_loopback, roots)):
            self._address = loopback()
        raise_descriptor_limit(placement.size)
        self._link_thread = LinkThread(
            placement.rank, placement.size, Security.read(os.environ), settings.peer_timeout
        )
        undo.callback(self._link_thread.close)
        self._listener = self._link_thread.listen(self._address or "", 0)

    def bootstrap(self, info: dict[str, Any]) -> PeerTable:
        if self._placement.communicator is not None:  # other ranks may have chosen MPI
            _bootstrap_over_mpi(self._placement.communicator, info)
        info = info | {"address": self._address, "port": self._listener.getsockname()[1]}
        self._peers, self._secret = self._link_thread.run(
            bootstrap(self._link_thread, self._placement, self._settings, info)
        )
        return self._peers

    def open(self, control: Control) -> TcpNetwork:
        self._undo.callback(control.close)
        self._network = network = TcpNetwork(control, self._make_group)
        self._undo.callback(network.close)
        self._connections = ConnectionManager(self._link_thread, network, control, self._peers, self._secret)
        self._running = self._undo.enter_context(ExitStack())  # it unwinds after the communicators close
        return network

    def start(self, nodes: list[int], on_failure: OnFailure) -> None:
        self._running.callback(start_thread("engine-traffic", self._network.ring_on_traffic, on_failure).join)
        self._running.callback(self._network.stop_ringing)
        self._running.enter_context(self._connections.running(self._listener, on_failure))

    def disown(self) -> None:
        self._link_thread.disown()


def choose_network(placement: Placement, settings: Settings, undo: ExitStack) -> Mpi | Gloo:
    needs_tls = wants_tls(os.environ)
    if settings.backend == "mpi" and needs_tls:
        raise ValueError(
            f"{TRANSPORT_VARIABLE} asks for TLS, which only ENGINE_BACKEND=gloo or auto can give"
        )
    if placement.communicator is not None and settings.backend != "gloo" and not needs_tls:
        return Mpi(placement, undo)
    if settings.backend != "gloo" and not needs_tls and not _loading.is_built():
        raise ValueError(
            f"a job on several hosts needs Gloo or MPI. Either {_loading.HOW_TO_INSTALL}; "
            f"or {_mpi.HOW_TO_INSTALL}, and start the job with mpirun"
        )
    return Gloo(placement, settings, undo)
