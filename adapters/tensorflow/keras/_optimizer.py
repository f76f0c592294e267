"""`DistributedOptimizer`, with its arguments in Horovod's order for tf.keras."""

from typing import Any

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
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    prefix: str | None = None,
    shard_state: bool = False,
) -> Any:
    """A copy of the optimizer, which reduces gradients over the ranks before it applies them."""
    return distributed_copy(optimizer, adapter.Options.among(locals()))
