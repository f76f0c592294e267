"""The core's entry points, for an adapter whose signatures or scheduling `Collectives` does not cover.

Each collective takes `(arrays, flags, tensors, name, process_set, ...)`, where `arrays` is the framework's
`Arrays`. They are the compiled functions themselves, so a call costs no Python frame. The flags are:

- BLOCKING returns the result, and ASYNC a handle for `synchronize`.
- UNLAUNCHED only checks and describes the request, which compiled code starts later.
- IN_PLACE writes the result to the input, and INTO takes pairs of an input and its output.
- GROUPED takes a sequence of tensors, which complete together.
- FLAT makes the ranks agree on element counts and not on shapes.
"""

from engine.core.calls import _handles
from engine.core.calls._calls import (
    ASYNC,
    BLOCKING,
    FLAT,
    GROUPED,
    IN_PLACE,
    INTO,
    UNLAUNCHED,
    allgather,
    allgather_despite_joins,
    allgather_evenly,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    broadcast_from_owners,
    checked_root,
    gather,
    reduce,
    reduce_to_owners,
    reducescatter,
    scatter,
)

__all__ = [
    "ASYNC",
    "BLOCKING",
    "FLAT",
    "GROUPED",
    "INTO",
    "IN_PLACE",
    "UNLAUNCHED",
    "allgather",
    "allgather_despite_joins",
    "allgather_evenly",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_from_owners",
    "checked_root",
    "gather",
    "is_finished",
    "reduce",
    "reduce_to_owners",
    "reducescatter",
    "scatter",
]


def is_finished(handle: int) -> bool:
    """Whether synchronizing would make neither the host nor a GPU stream wait, or has been done already."""
    return _handles.is_finished(handle) is not False
