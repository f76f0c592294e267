"""The engine between one `init()` and its `shutdown()`, with its process sets."""

import itertools
import json
import threading
from collections.abc import Callable, Sequence
from typing import Any

from engine._errors import MismatchError, list_ranks, who_has_what
from engine._settings import Settings
from engine.core.calls import _calls, _set_registry
from engine.core.calls._draining import finish_deferred, wait_for_dispatched, wait_until_settled
from engine.core.monitoring import _inspection
from engine.core.session._context import Context
from engine.core.session._process_set import HOST_SET_ID, ProcessSet, global_process_set, host_process_set
from engine.core.tensors._arrays import NUMPY_ARRAYS
from engine.net import _mpi
from engine.net._placement import Placement


class Session(Context):
    def __init__(
        self,
        placement: Placement,
        settings: Settings,
        static_sets: Sequence[ProcessSet],
        on_peer_failure: Callable[[], None],
    ) -> None:
        self.size = placement.size
        self.sets: dict[int, ProcessSet] = {}
        self.communicator = placement.communicator
        self.joins = 0  # how many joins have completed
        self._registrations = 0
        self._changing_sets = threading.RLock()
        self._check_ranks([each for each in static_sets if each.mpi_comm is None])
        super().__init__(placement, settings, on_peer_failure)
        with self._undo:
            self._undo.callback(self._unregister_all)
            global_process_set.ranks = list(range(self.size))
            self._register(global_process_set)
            self.add(static_sets, "init")
            self.start_timeline_if_set(global_process_set)
            self._undo = self._undo.pop_all()

    def close(self) -> None:
        try:
            finish_deferred(self.sets.values(), self.settings.peer_timeout)
            self.wait_for_gpus(_inspection.comms(self.progress))
        finally:
            super().close()
            wait_until_settled()
            wait_for_dispatched()  # their collectives fail now, and must not do so while Python is exiting

    def add(self, process_sets: Sequence[ProcessSet], call: str) -> None:
        self.refuse_if_forked()
        with self._changing_sets:
            split = [each for each in process_sets if each.mpi_comm is not None]
            own = [self._ranks_in(each.mpi_comm) for each in split]
            said = [each.ranks if each.mpi_comm is None else "a communicator" for each in process_sets]
            everyones = self._agree(call, said, own)
            for index, process_set in enumerate(split):
                process_set._split(own[index], [each[index] for each in everyones])
            parts = [part for each in process_sets for part in each._parts]
            self._check_ranks(parts)
            for part in parts:
                self._register(part)

    @property
    def added_sets(self) -> dict[int, ProcessSet]:
        """Those that the program has registered."""
        return {number: each for number, each in self.sets.items() if number not in (0, HOST_SET_ID)}

    def register_host_set(self) -> None:
        """Unlike the other sets, this one concerns only its members, who need not wait for each other."""
        with self._changing_sets:
            if HOST_SET_ID not in self.sets:
                hosts = self.topology.hosts
                host_process_set.ranks = [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]
                self._enter(host_process_set, "host", HOST_SET_ID)

    def remove(self, process_set: ProcessSet) -> None:
        self.refuse_if_forked()
        wait_for_dispatched()
        with self._changing_sets:
            parts = process_set._parts
            comms = [part._port.comm for part in parts if part._port is not None]
            self.wait_for_gpus(comms)
            in_flight = sum(map(self.progress.in_flight, comms))
            counts = self._agree("remove_process_set", [part.ranks for part in parts], in_flight)
            if busy := [rank for rank, count in enumerate(counts) if count]:
                raise ValueError(
                    f"{process_set} has requests in flight on {list_ranks(busy)}; synchronize them first"
                )
            for part in parts:
                self._unregister(part)
            for comm in comms:
                self.close_comm(comm, unused=True)

    def _ranks_in(self, communicator: Any) -> list[int]:
        job = _mpi.library().COMM_WORLD if self.communicator is None else self.communicator
        if (job.rank, job.size) != (self.rank, self.size):
            raise ValueError(
                "a process set can be made of a communicator only in a job that mpirun has started"
            )
        return _mpi.ranks_within(communicator, job)

    def _check_ranks(self, process_sets: Sequence[ProcessSet]) -> None:
        taken = [list(range(self.size))] + [each.ranks for each in self.added_sets.values()]
        for ranks in (each.ranks for each in process_sets):
            if not ranks or len(set(ranks)) != len(ranks) or ranks[0] < 0 or ranks[-1] >= self.size:
                raise ValueError(f"a process set needs distinct ranks from 0 to {self.size - 1}, not {ranks}")
            if ranks in taken:
                raise ValueError(f"a process set with the ranks {ranks} already exists")
            taken.append(ranks)

    def _agree(self, call: str, ranks: Sequence[object], extra: Any) -> list[Any]:
        """Check that every rank makes the same call on the same sets, and return each rank's `extra`."""
        line = json.dumps([f"{call}({str(ranks)[1:-1]})", extra]).encode() + b"\n"
        lines = _calls.allgather(NUMPY_ARRAYS, _calls.BLOCKING, line, "<process sets>", global_process_set)
        calls, extras = zip(*map(json.loads, lines.tobytes().splitlines()), strict=True)
        if len(set(calls)) > 1:
            raise MismatchError(
                f"the ranks disagree on their process sets: {who_has_what(list(enumerate(calls)))}"
            )
        return list(extras)

    def _register(self, process_set: ProcessSet) -> None:
        self._registrations += 1
        number = next(number for number in itertools.count() if number not in self.sets)
        self._enter(process_set, f"set {self._registrations}", number)

    def _enter(self, process_set: ProcessSet, label: str, number: int) -> None:
        if self.rank in process_set.ranks:
            process_set._port = self.open_port(list(process_set.ranks), label)
        if process_set is global_process_set:
            _calls.set_global_port(process_set, process_set._port)
        process_set.process_set_id = number
        process_set._global_rank = self.rank
        self.sets[process_set.process_set_id] = process_set
        local = self.topology.local_rank(self.rank), self.topology.local_size(self.rank)
        _set_registry.publish(process_set, self.rank, *local)

    def _unregister(self, process_set: ProcessSet) -> None:
        _set_registry.withdraw(process_set)
        self.sets = {number: each for number, each in self.sets.items() if each is not process_set}
        process_set._port = process_set._global_rank = None
        if process_set is global_process_set:
            _calls.set_global_port(process_set, None)
        else:
            process_set.process_set_id = None

    def _unregister_all(self) -> None:
        for process_set in self.sets.values():
            self._unregister(process_set)
