"""Copying and gathering objects that hold large arrays, whose data stays outside the pickle."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy

from engine.core.calls import _calls
from engine.core.session._process_set import ProcessSet
from engine.core.tensors._arrays import NUMPY_ARRAYS
from engine.training._objects import allgather_object

# A pickler's `reducer_override`, which describes a framework's tensor by a NumPy array.
Reduce = Callable[[Any], Any]
_NOTHING = numpy.empty(0, numpy.uint8)


def numpy_only(value: Any) -> Any:
    return NotImplemented


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, reduce: Reduce) -> None:
        self.file, self.buffers, self._reduce = io.BytesIO(), list[pickle.PickleBuffer](), reduce
        super().__init__(self.file, 5, self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        reduced = self._reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def _taken_apart(value: Any, reduce: Reduce) -> tuple[bytes, list[Any]]:
    pickler = _Pickler(reduce)
    pickler.dump(value)
    return pickler.file.getvalue(), [numpy.frombuffer(each.raw(), numpy.uint8) for each in pickler.buffers]


def host_copy(value: Any, reduce: Reduce = numpy_only) -> Any:
    """A deep copy, with its tensors in host memory."""
    outline, arrays = _taken_apart(value, reduce)
    return pickle.loads(outline, buffers=[each.copy() for each in arrays])


def gather_copies(
    value: Any, process_set: ProcessSet, root_rank: int | None = None, reduce: Reduce = numpy_only
) -> list[Any] | None:
    """A `host_copy` of every member's value. With a root, the other ranks get None."""
    outline, own = _taken_apart(value, reduce)
    outlines = allgather_object((outline, len(own)), "#optimizer state", process_set)
    # Each array is gathered by itself, with no rows from the other ranks, so that it gets memory of its own.
    sent = [
        own[index] if member == process_set.rank() else _NOTHING
        for member, (_, count) in enumerate(outlines)
        for index in range(count)
    ]
    request = NUMPY_ARRAYS, _calls.GROUPED, sent, "#optimizer state", process_set
    arrays = iter(_calls.allgather(*request) if root_rank is None else _calls.gather(*request, root_rank))
    if root_rank is not None and process_set.ranks[process_set.rank() or 0] != root_rank:
        return None
    return [pickle.loads(each, buffers=[next(arrays) for _ in range(count)]) for each, count in outlines]
