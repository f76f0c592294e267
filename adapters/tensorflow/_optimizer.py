"""`DistributedOptimizer`, for tf.compat.v1's optimizers and for Keras's."""

from collections.abc import Iterable
from typing import Any

from engine.tensorflow._errors import entry_point
from engine.tensorflow._library import tf
from engine.tensorflow._optimizer_reducer import OptimizerReducer, Pairs
from engine.training import adapter
from engine.training.adapter import Average, Compressor, NoneCompressor, ProcessSet, global_process_set


class _DistributedOptimizer(tf.compat.v1.train.Optimizer):
    def __init__(self, optimizer: Any, name: str | None, use_locking: bool, options: adapter.Options) -> None:
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer = optimizer
        self._reducer = OptimizerReducer(options)

    def register_local_var(self, var: Any) -> None:
        """Mark the variable as local to each rank, so that its gradient is not reduced."""
        self._reducer.register_local(var)

    @entry_point
    def compute_gradients(self, *args: Any, **kwargs: Any) -> Pairs:
        return self._reducer.compute(lambda: self._optimizer.compute_gradients(*args, **kwargs))

    @entry_point
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], global_step: Any = None, name: str | None = None
    ) -> Any:
        """Apply the gradients. As in Horovod, `global_step` counts backward passes."""
        pairs = list(grads_and_vars)
        variables = [variable for _, variable in pairs]

        def apply(gradients: list[Any]) -> Any:
            return self._optimizer.apply_gradients(zip(gradients, variables, strict=True), global_step, name)

        def count() -> Any:
            return None if global_step is None else global_step.assign_add(1)

        return self._reducer.apply([gradient for gradient, _ in pairs], variables, apply, count)

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot_names(*args, **kwargs)

    def variables(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.variables(*args, **kwargs)


@entry_point
def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = NoneCompressor,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    prefix: str | None = None,
    shard_state: bool = False,
) -> Any:
    """An optimizer like the given one, which reduces gradients over the ranks before it applies them."""
    options = adapter.Options.among(locals())
    if isinstance(optimizer, _DistributedOptimizer):
        raise ValueError("the optimizer is distributed already")
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        if shard_state:
            raise adapter.refusals.cannot_shard(
                type(optimizer).__name__, "it is one of tf.compat.v1's optimizers; use one of Keras 3's"
            )
        return _DistributedOptimizer(optimizer, name, use_locking, options)
    from engine.keras._optimizer import distributed_copy  # imported late, since Keras is optional

    return distributed_copy(optimizer, options)
