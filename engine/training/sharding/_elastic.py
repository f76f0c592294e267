"""Committing sharded state, so that no share is lost with its rank."""

from engine.training._handlers import StateHandler
from engine.training.sharding._state import ShardedState
from engine.training.sharding._transport import host_copy


class ShardedHandler(StateHandler):
    """Every rank commits the full state, in host memory.

    `gather` comes before any handler saves, since it can fail, and a commit must be whole or not made. A rank
    that saves without the others, as one that is new to the job does, has a commit only if it is whole.
    """

    value: ShardedState

    def __init__(self, value: ShardedState) -> None:
        super().__init__(value)
        self._gathered = None
        self.save()

    def gather(self) -> None:
        self._gathered = self.value.gathered()

    def save(self) -> None:
        self._saved = self.value.whole() if self._gathered is None else self._gathered
        self._gathered = None

    def restore(self) -> None:
        self._gathered = None
        if self._saved is not None:
            self.value.restore(host_copy(self._saved, self.value._reduce))

    def sync(self) -> None:
        self.value.broadcast(0)
