"""Dealing whole tensors to the ranks of a process set."""

import heapq
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from engine.core.session._process_set import ProcessSet


class Position(NamedTuple):
    """A rank's place in a process set. A rank that cannot use the set counts as being alone."""

    rank: int
    size: int

    @classmethod
    def within(cls, process_set: ProcessSet) -> "Position":
        if process_set._port is None:
            return cls(0, 1)
        return cls(process_set.rank() or 0, len(process_set.ranks))

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.size}"


class Owners(dict[Hashable, int]):
    """The owner of each tensor, by a key of the adapter's choice."""

    def __init__(self, position: Position) -> None:
        super().__init__()
        self.position = position
        self._loads = [(0, rank) for rank in range(position.size)]  # a heap

    def deal(self, sizes: Mapping[Hashable, int]) -> None:
        """Give each new tensor, the largest first, to the rank that has the least. No earlier tensor moves.

        The result depends only on the sizes and their order. Equal layers go to the ranks in turn, so the
        gradients of any stretch of a backward pass have many owners.
        """
        for key in sorted((key for key in sizes if key not in self), key=lambda key: -sizes[key]):
            load, self[key] = self._loads[0]
            heapq.heapreplace(self._loads, (load + sizes[key], self[key]))

    def is_elsewhere(self, key: Hashable) -> bool:
        """Whether another rank owns the tensor. Every rank updates a tensor that has no owner."""
        return self.get(key, self.position.rank) != self.position.rank
