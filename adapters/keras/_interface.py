"""The functions of Horovod's Keras interface."""

from collections.abc import Sequence
from typing import Any

from engine.keras._library import backend
from engine.keras._optimizer import distributed_copy
from engine.training import adapter
from engine.training.adapter import Average, Compressor, NoneCompressor, ProcessSet, global_process_set


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: Any = None,
    **options: Any,
) -> Any:
    """A copy of the optimizer, which reduces gradients over the ranks before it applies them.

    `options` are `backward_passes_per_step`, `average_aggregated_gradients`, `process_set`,
    `scale_local_gradients`, `prefix` and `shard_state`.
    """
    return distributed_copy(optimizer, adapter.Options.among(locals(), **options))


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
    **options: Any,
) -> Any:
    """Like `DistributedOptimizer`, but the gradients of `local_layers` are not reduced."""
    distributed = distributed_copy(optimizer, adapter.Options.among(locals(), **options))
    distributed._distribution.register_local(layers=local_layers)
    return distributed


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: type[Compressor] = NoneCompressor,
) -> Any:
    """Reduce a tensor, an array or a number over the ranks. The default op is Average."""
    scales = {"prescale_factor": prescale_factor, "postscale_factor": postscale_factor}
    tensor = backend.as_tensor(value)
    result = backend.collectives.allreduce(
        tensor, average, name=name, op=op, compression=compression, **scales
    )
    return backend.evaluated(result)


def allgather(value: Any, name: str | None = None) -> Any:
    """Concatenate the ranks' values along their first dimension."""
    return backend.evaluated(backend.collectives.allgather(backend.as_tensor(value), name=name))


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Return the value that `root_rank` gives, on every rank."""
    return backend.evaluated(backend.collectives.broadcast(backend.as_tensor(value), root_rank, name=name))


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Reduce, and return this rank's share of the rows."""
    return backend.evaluated(backend.collectives.reducescatter(backend.as_tensor(value), name=name, op=op))


def broadcast_variables(
    variables: Sequence[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrite Keras variables with the root rank's values."""
    backend.broadcast_variables(variables, root_rank, process_set)


def broadcast_global_variables(root_rank: int) -> Any:
    """Broadcast the global variables. Only Keras 2 in a tf.compat.v1 graph has any."""
    return backend.evaluated(backend.broadcast_global_variables(root_rank))
