"""`DistributedOptimizer`, which checks its arguments and makes the wrapper's class."""

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from engine.torch._reducer import Reducer
from engine.torch._scaling import patch_grad_scaler
from engine.torch._step import FIRST_HALVES, SECOND_HALVES, Distributed
from engine.torch.sharding._reducer import ShardedReducer
from engine.torch.sharding._step import MODE_SWITCHES, Sharded
from engine.torch.sharding._suitability import require_suitable
from engine.training import adapter
from engine.training.adapter import Average, Compressor, NoneCompressor, ProcessSet, global_process_set

Wrapped = TypeVar("Wrapped", bound=torch.optim.Optimizer)


class _Options(adapter.Options):
    OPS = adapter.Options.OPS | {"Min": adapter.Min, "Max": adapter.Max, "Product": adapter.Product}
    is_parameter = staticmethod(torch.is_tensor)


def _overrides(optimizer: torch.optim.Optimizer, names: Iterable[str], method: Any) -> dict[str, Any]:
    """Have `method` take the place of each named method that the optimizer has. It is told the name."""
    present = [name for name in names if callable(getattr(type(optimizer), name, None))]
    return {name: functools.partialmethod(method, name) for name in present}


def DistributedOptimizer(
    optimizer: Wrapped,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: type[Compressor] = NoneCompressor,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[torch.Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    prefix: str | None = None,
    *,
    shard_state: bool = False,
) -> Wrapped:
    """A new optimizer, of a subclass of `optimizer`'s class, that shares its parameters and state.

    Each gradient starts its allreduce as soon as backward has produced it, and `step` waits for all.
    With `shard_state`, each rank keeps the state of only some parameters, and updates only those.
    docs/pytorch.md describes the arguments.
    """
    adapter.size()  # this raises if init() has not been called
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if isinstance(optimizer, Distributed):
        raise ValueError("the optimizer is already a DistributedOptimizer")
    if hasattr(optimizer, "takes_local_steps"):
        raise ValueError("a LocalStepsOptimizer is distributed already")
    # SparseAdam refuses dense gradients, and Horovod makes them sparse again.
    sparse_as_dense = sparse_as_dense and not isinstance(optimizer, torch.optim.SparseAdam)
    options = _Options.among(locals())
    if not adapter.lacks_ranks(process_set):
        adapter.is_member(process_set)  # raises if the set is not registered

    methods = _overrides(optimizer, FIRST_HALVES + SECOND_HALVES, Distributed._take_half_step)
    if shard_state:
        require_suitable(optimizer, takes_half_steps=bool(methods))
        methods = _overrides(optimizer, MODE_SWITCHES, Sharded._switch_mode)
    reducer = (ShardedReducer if shard_state else Reducer)(optimizer, named_parameters, options)
    try:
        reducer.refresh()
        reducer.set_groups(options.groups)
    except ValueError:
        # Release the parameters now, because the exception's traceback keeps the reducer alive.
        reducer.release_parameters("")
        raise

    bases = Sharded if shard_state else Distributed, type(optimizer)
    wrapper: Any = object.__new__(type(type(optimizer).__name__, bases, methods))
    replicas = adapter.ReplicaCheck(
        reducer.tracker.namespace.name(next(reducer.named(), ("",))[0]), process_set
    )
    if isinstance(reducer, ShardedReducer):
        reducer.attach(wrapper)
    vars(wrapper).update(vars(optimizer), _reducer=reducer, _replicas=replicas)
    patch_grad_scaler()
    if vars(wrapper).pop("step", None) is not None:
        # A scheduler has patched the wrapped optimizer's step, and would warn that it is never called.
        optimizer._opt_called = True  # type: ignore[attr-defined]
    return wrapper  # type: ignore[no-any-return]
