"""One optimizer's sharded state: gathering it, loading it, and keeping it through an elastic job."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

from engine.core.calls import _calls
from engine.core.session import _ranks
from engine.core.session._process_set import ProcessSet, global_process_set
from engine.training._arguments import is_member
from engine.training._objects import broadcast_object
from engine.training.sharding._owners import Owners, Position
from engine.training.sharding._refusals import lost_error
from engine.training.sharding._transport import gather_copies, host_copy

Entries = dict[Hashable, Any]


class ShardedState(ABC):
    """The base for a framework whose optimizer holds its own state.

    The *full* state is what the plain optimizer saves and loads. From the optimizer's creation, or from a
    `load`, until its next step, a rank is *whole*: it still has the other ranks' shares too. That lets one
    rank load a checkpoint and broadcast it, and lets a rank that is new to a job commit by itself.
    """

    process_set: ProcessSet
    owners: Owners

    @property
    def is_whole(self) -> bool:
        return self.owners.position.size == 1 or self._has_other_shares()

    def follow_ranks(self) -> None:
        """Deal the tensors anew if the ranks have changed. That takes the whole state."""
        if self.owners.position != Position.within(self.process_set):
            if not self.is_whole:
                is_member(self.process_set)  # this raises if the engine has stopped or the set is gone
                raise lost_error(self.owners.position, Position.within(self.process_set))
            self.restore(self.whole())

    def whole(self) -> Any:
        """A copy of the full state in host memory, without communication, or None if the rank lacks it."""
        if not self.is_whole:
            return None
        return self._full(host_copy({key: each for key, (_, each) in self._held().items()}, self._reduce))

    def gathered(self, root_rank: int | None = None) -> Any:
        """A copy of the full state in host memory, from all ranks. With a root, the others get None."""
        if root_rank is not None and self.owners.position.size > 1:
            _calls.checked_root(root_rank, self.process_set)
        self.follow_ranks()
        if self.owners.position.size == 1:
            return self.whole() if root_rank is None or root_rank == _ranks.rank() else None
        # The first member gives whatever has no owner.
        rank = self.owners.position.rank
        own = {key: each for key, (owner, each) in self._held().items() if (owner or 0) == rank}
        shares = gather_copies(own, self.process_set, root_rank, self._reduce)
        return shares and self._full({key: each for share in shares for key, each in share.items()})

    def broadcast(self, root_rank: int, process_set: ProcessSet = global_process_set) -> None:
        """Give each rank its share of the root's state. A root that is not whole has the ranks' shares."""
        is_root = _calls.checked_root(root_rank, process_set) == _ranks.rank()
        if broadcast_object(self.is_whole, root_rank, "#optimizer is whole", process_set):
            full = self.whole() if is_root else None
        else:
            full = self.gathered()
        copies = gather_copies(full if is_root else None, process_set, None, self._reduce)
        assert copies is not None
        self.restore(copies[process_set.ranks.index(root_rank)])

    def restore(self, full: Any) -> None:
        """Load a full state exactly. The optimizer may take over its memory."""
        self.load(full)

    @staticmethod
    def _reduce(value: Any) -> Any:
        """A pickler's `reducer_override`, which describes the framework's tensors by NumPy arrays."""
        return NotImplemented

    @abstractmethod
    def load(self, full: Any) -> None:
        """Deal the tensors anew, and keep this rank's share in the optimizer. The rank is then whole."""

    @abstractmethod
    def _has_other_shares(self) -> bool: ...

    @abstractmethod
    def _held(self) -> dict[Hashable, tuple[int | None, Any]]:
        """Each part of the state that this rank has, with its owner, under a key that all ranks share."""

    @abstractmethod
    def _full(self, entries: Entries) -> Any:
        """Make the full state from all its parts."""


def sharded_state_of(optimizer: object) -> ShardedState | None:
    found = getattr(optimizer, "_engine_shards", None)
    return found if isinstance(found, ShardedState) else None


def full_state(optimizer: object, root_rank: int | None, unsharded: Callable[[], Any]) -> Any:
    """The body of `full_state_dict`. A program may call that whether or not the state is sharded."""
    if (sharded := sharded_state_of(optimizer)) is not None:
        return sharded.gathered(root_rank)
    is_wanted = root_rank is None or _calls.checked_root(root_rank, global_process_set) == _ranks.rank()
    return unsharded() if is_wanted else None
