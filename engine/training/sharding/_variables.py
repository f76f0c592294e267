"""Lists of variables that include slots, the variables in which a sharded optimizer keeps its state."""

from collections.abc import Iterable
from typing import Any, Protocol

from engine.core.session._process_set import ProcessSet


class Share(Protocol):
    def broadcast(self, root_rank: int, process_set: ProcessSet) -> None: ...


def share_holding(variable: object) -> Share | None:
    """The share that a slot is part of, or None for any other variable."""
    return getattr(variable, "_engine_share", None)


def after_broadcasting_shares(variables: Iterable[Any], root_rank: int, process_set: ProcessSet) -> list[Any]:
    """Deal with the slots, whose shapes differ between the ranks, and return the variables that are left."""
    pairs = [(each, share_holding(each)) for each in variables]
    for share in dict.fromkeys(share for _, share in pairs if share is not None):
        share.broadcast(root_rank, process_set)
    return [each for each, share in pairs if share is None]
