"""Sending Python objects between ranks, as pickles. Ranks of one job trust each other."""

import pickle
from typing import Any

import numpy

from engine._errors import EngineError, list_ranks
from engine.core.calls import _calls
from engine.core.session import _ranks
from engine.core.session._process_set import ProcessSet, global_process_set
from engine.training._collectives import numpy_collectives as _collectives

_UNPICKLABLE = -1  # sent as the size, so that the other ranks do not wait for data that never comes


def _pickled(obj: object) -> tuple[bytes, int, Exception | None]:
    import cloudpickle  # it would add a tenth to the time of importing the engine

    try:
        data = cloudpickle.dumps(obj)
    except Exception as error:
        return b"", _UNPICKLABLE, error
    return data, len(data), None


def _part(name: str | None, part: str) -> str | None:
    return f"{name} ({part})" if name else None


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the object that `root_rank` gives. The other ranks' `obj` is ignored."""
    is_root = _calls.checked_root(root_rank, process_set) == _ranks.rank()
    data, size, error = _pickled(obj if is_root else None)
    size = int(_collectives.broadcast(numpy.int64(size), root_rank, _part(name, "size"), process_set))
    if size == _UNPICKLABLE:
        raise error or EngineError(f"broadcast_object: rank {root_rank} could not pickle its object")
    buffer = bytearray(data if is_root else size)
    del data
    _collectives.broadcast_(buffer, root_rank, _part(name, "data"), process_set)
    return obj if is_root else pickle.loads(buffer)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Every rank's object, in rank order."""
    ranks = _calls.port_of(process_set).ranks
    data, size, error = _pickled(obj)
    sizes = _collectives.allgather(numpy.array([size], numpy.int64), _part(name, "size"), process_set)
    if failed := [rank for rank, each in zip(ranks, sizes, strict=True) if each == _UNPICKLABLE]:
        raise error or EngineError(
            f"allgather_object: the object of {list_ranks(failed)} could not be pickled"
        )
    gathered = _collectives.allgather(data, _part(name, "data"), process_set)
    del data
    return [pickle.loads(part.data) for part in numpy.split(gathered, numpy.cumsum(sizes[:-1]))]
