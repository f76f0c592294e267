import enum
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from engine.training._naming import Namespace

_T = TypeVar("_T")

class Outcome(enum.IntEnum):
    USED = 0
    DISCARDED = 1
    BEFORE_CLOSURE = 2

def wait_for_all(wait: Callable[[_T], object], pending: Iterable[_T]) -> None: ...

class GradientTracker:
    counts_passes: bool
    @property
    def namespace(self) -> Namespace: ...
    @property
    def passes(self) -> int: ...
    @property
    def is_pending(self) -> bool: ...
    @property
    def begun(self) -> Collection[int]: ...
    def set_passes(self, passes: int) -> None: ...
    def key(self, index: int) -> str: ...
