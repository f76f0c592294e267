"""The collectives, with the signatures of `horovod.mxnet`."""

from collections.abc import Sequence
from typing import Any

from engine.mxnet._operations import blocking, in_place, like, on_copy
from engine.training.adapter import (
    Average,
    Compressor,
    NoneCompressor,
    ProcessSet,
    calls,
    global_process_set,
    op_with,
    tensor_list,
    with_compression,
)

NDArray = Any  # an array of mx.nd or mx.np
_SINGLE = 0


def allreduce(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
    *,
    compression: type[Compressor] = NoneCompressor,
) -> NDArray:
    """Compute postscale_factor * op(prescale_factor * tensor) over the ranks, without blocking."""
    arguments = name, process_set, None, op_with(compression, op, average), prescale_factor, postscale_factor
    sent, context = compression.compress(tensor)
    return compression.decompress(
        on_copy(calls.allreduce, calls.IN_PLACE, sent, priority, *arguments), context
    )


def allreduce_(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> NDArray:
    """`allreduce`, in place."""
    arguments = name, process_set, average, op, prescale_factor, postscale_factor
    return in_place(calls.allreduce, _SINGLE, tensor, priority, *arguments)


def grouped_allreduce(
    tensors: Sequence[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
    *,
    compression: type[Compressor] = NoneCompressor,
) -> list[NDArray]:
    """`allreduce` of each tensor."""
    arguments = name, process_set, None, op_with(compression, op, average), prescale_factor, postscale_factor
    flags = calls.GROUPED | calls.IN_PLACE
    return with_compression(
        compression,
        tensor_list(tensors),
        lambda sent: on_copy(calls.allreduce, flags, sent, priority, *arguments),
    )


def grouped_allreduce_(
    tensors: Sequence[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[NDArray]:
    """`allreduce` of each tensor, in place."""
    arguments = name, process_set, average, op, prescale_factor, postscale_factor
    return in_place(calls.allreduce, calls.GROUPED, tensors, priority, *arguments)


def broadcast(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Return the tensor of `root_rank`, without blocking. It is a global rank even with a process set."""
    return on_copy(calls.broadcast, calls.IN_PLACE, tensor, priority, name, process_set, root_rank)


def broadcast_(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """`broadcast`, in place."""
    return in_place(calls.broadcast, _SINGLE, tensor, priority, name, process_set, root_rank)


def reducescatter(
    tensor: NDArray,
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> NDArray:
    """Return this rank's share of the reduced rows, without blocking. Spare rows go to the lowest ranks."""
    arguments = name, process_set, op, prescale_factor, postscale_factor
    return on_copy(calls.reducescatter, _SINGLE, tensor, priority, *arguments)


def grouped_reducescatter(
    tensors: Sequence[NDArray],
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[NDArray]:
    """`reducescatter` of each tensor."""
    arguments = name, process_set, op, prescale_factor, postscale_factor
    return on_copy(calls.reducescatter, calls.GROUPED, tensors, priority, *arguments)


def allgather(
    tensor: NDArray, name: str | None = None, priority: int = 0, process_set: ProcessSet = global_process_set
) -> NDArray:
    """Concatenate the ranks' tensors along their first dimension, in which they may differ. This blocks."""
    return blocking(calls.allgather, _SINGLE, tensor, name, process_set)


def grouped_allgather(
    tensors: Sequence[NDArray],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[NDArray]:
    """`allgather` of each tensor."""
    return blocking(calls.allgather, calls.GROUPED, tensors, name, process_set)


def alltoall(
    tensor: NDArray,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[i]` rows to member i, or equal parts. With `splits`, also return the rows received."""
    rows = splits.asnumpy() if hasattr(splits, "asnumpy") else splits
    output, received = blocking(calls.alltoall, _SINGLE, tensor, name, process_set, rows)
    return output if splits is None else (output, like(received, output))
