"""Keeping calls on one tensor in order where the core cannot.

The core orders the requests that use the same memory. It does not see a copy that a call makes of its input,
or a result that is written only when its work is concluded.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from engine.torch._aliasing import may_overlap
from engine.torch.c10d._work import Work

_lock = threading.Lock()
_works: "weakref.WeakSet[Work]" = weakref.WeakSet()
late_writers: "weakref.WeakSet[Work]" = weakref.WeakSet()  # those of them that write when they are concluded


def note_work(work: Work, arguments: Iterable[Any], writes_late: bool) -> None:
    work.arguments = arguments
    with _lock:
        _works.add(work)
        if writes_late:
            late_writers.add(work)


def wait_for_users(arguments: Iterable[Any], among: "weakref.WeakSet[Work]" = _works) -> None:
    """Wait for the works that use the memory of any tensor among the arguments."""
    tensors = list(_tensors_in(arguments))
    with _lock:
        works = list(among)
    for work in works:
        if any(_overlap(ours, theirs) for theirs in _tensors_in(work.arguments) for ours in tensors):
            work.wait()


def copy_of(tensor: Tensor) -> Tensor:
    wait_for_users([tensor])
    return tensor.detach().clone()


def _tensors_in(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for each in arguments:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from _tensors_in(each)


def _overlap(first: Tensor, second: Tensor) -> bool:
    return first is second if first.is_sparse or second.is_sparse else may_overlap(first, second)
