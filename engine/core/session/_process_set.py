"""Subsets of the ranks that run collectives among themselves."""

import operator
from collections.abc import Iterable
from typing import Any

from engine.core.calls._handles import Port
from engine.net._mpi import is_communicator


def not_initialized() -> ValueError:
    return ValueError("the engine has not been initialized; call init() first")


class ProcessSet:
    """A set of ranks. It is usable once it has been given to `init` or to `add_process_set`."""

    __module__ = "engine"

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.mpi_comm: Any = ranks_or_comm if is_communicator(ranks_or_comm) else None
        self._others: list[ProcessSet] = []  # for an MPI communicator, the sets that other ranks passed
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm)) if self.mpi_comm is None else []
        except TypeError:
            raise TypeError(
                f"a process set is made of a list of ranks or an mpi4py communicator, not {ranks_or_comm!r}"
            ) from None
        self.process_set_id: int | None = None
        self._port: Port | None = None  # set only on members, while the set is registered
        self._global_rank: int | None = None  # set only while the set is registered

    def size(self) -> int | None:
        """The number of its ranks, or None if it is not registered."""
        return None if self.included() is None else len(self.ranks)

    def rank(self) -> int | None:
        """This rank's position in the set, or None if it is not registered."""
        if self.included() is False:
            raise self._why_unusable()
        return None if self._global_rank is None else self.ranks.index(self._global_rank)

    def included(self) -> bool | None:
        """Whether this rank is a member, or None if the set is not registered."""
        if self.process_set_id is None:
            return None
        if self._global_rank is None:
            raise not_initialized()
        if self._port is None and self._is_cut_short:
            raise self._why_unusable()
        return self._port is not None

    @property
    def _is_cut_short(self) -> bool:
        """Whether an elastic job has become too small for the set."""
        return self._global_rank is not None and self.ranks[-1] >= len(global_process_set.ranks)

    def _split(self, own: list[int], everyones: list[list[int]]) -> None:
        """Set the ranks from an MPI communicator, which may differ by rank or be null after `Comm.Split`."""
        distinct = sorted({tuple(ranks) for ranks in everyones if ranks})
        self.ranks = own or list(distinct[0] if distinct else ())
        self._others = [ProcessSet(ranks) for ranks in distinct if list(ranks) != self.ranks]

    @property
    def _parts(self) -> list["ProcessSet"]:
        """The sets that are registered and removed together, in the same order on all ranks."""
        return sorted([self, *self._others], key=lambda each: each.ranks)

    def _why_unusable(self) -> ValueError:
        if global_process_set._port is None:
            return not_initialized()
        if self.process_set_id is None:
            return ValueError(
                f"{self} is not registered; give it to init() or add_process_set() on every rank"
            )
        if self._is_cut_short:
            return ValueError(
                f"{self} needs rank {self.ranks[-1]}, but the job now has a size of "
                f"{len(global_process_set.ranks)}; raise --min-np, or make the sets from size() inside the "
                "function that elastic.run wraps"
            )
        return ValueError(f"rank {self._global_rank} is not a member of {self}")

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def __deepcopy__(self, memo: object) -> "ProcessSet":
        return self  # the set is shared by the ranks, so copies of a model must share it too


def as_process_set(given: ProcessSet | Iterable[int]) -> ProcessSet:
    return given if isinstance(given, ProcessSet) else ProcessSet(given)


def check_is_process_set(given: object) -> None:
    if not isinstance(given, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {type(given).__name__}")


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0
# The ranks of this rank's host. It is internal, and is registered only when something asks for it.
host_process_set, HOST_SET_ID = ProcessSet([]), 1 << 30
