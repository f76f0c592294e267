"""What engine.keras needs of a back end, on PyTorch. The other back ends' files have the same names."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import torch

from engine.torch._autograd import collectives
from engine.torch._tensors import TENSORS
from engine.torch.compression import Compression
from engine.training.adapter import (
    EagerReducer,
    MomentOps,
    Options,
    ProcessSet,
    Sum,
    after_broadcasting_shares,
    allreduced_moments,
    calls,
)

__all__ = ["Compression", "collectives"]

T = TypeVar("T")


def entry_point(function: T) -> T:
    return function


python_entry_point = entry_point
outside_graph = torch.no_grad


def executing_eagerly() -> bool:
    return True


def is_exporting() -> bool:
    return False  # an export traces only inference


def evaluated(result: Any) -> Any:
    return result


def as_tensor(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value)


def broadcast_global_variables(root_rank: int) -> None:
    raise RuntimeError("PyTorch has no global variables; use broadcast_variables(model.weights, root_rank)")


def broadcast_variables(variables: Sequence[Any], root_rank: int, process_set: ProcessSet) -> None:
    shared = after_broadcasting_shares(variables, root_rank, process_set)
    tensors = {id(each): each.value.detach() for each in shared}
    collectives.grouped_broadcast_(list(tensors.values()), root_rank, process_set=process_set)


def broadcast_from_owners(
    variables: list[Any], owners: tuple[int, ...], name: str, process_set: ProcessSet
) -> None:
    tensors = [each.value.detach() for each in variables]
    calls.broadcast_from_owners(TENSORS, calls.GROUPED | calls.IN_PLACE, tensors, name, process_set, owners)


def sum_over_ranks(tensor: Any, name: str, process_set: ProcessSet) -> Any:
    return collectives.allreduce(tensor, name=name, op=Sum, process_set=process_set)


def is_sparse(gradient: Any) -> bool:
    return False  # it is made dense before it is reduced


def before_first_step(model: Any, action: Callable[[], None]) -> None:
    """Do nothing, because PyTorch traces no step, and fit() builds what it can before any callback runs."""


def scaler(variables: Sequence[Any]) -> Callable[[float], None]:
    """A function that multiplies the variables by a factor."""

    def scale(factor: float) -> None:
        for each in variables:
            each.value.detach().mul_(factor)

    return scale


@torch.compiler.disable  # type: ignore[untyped-decorator]
def moments(inputs: Any, axes: list[int], mask: Any, process_set: ProcessSet) -> tuple[Any, Any]:
    """The mean and variance over `axes` and over the ranks."""
    mask = inputs.new_ones((), dtype=torch.bool) if mask is None else mask.bool()[..., None]
    count = mask.expand_as(inputs).sum(axes, keepdim=True).double()
    ops = MomentOps(
        masked=lambda values: values.where(mask, 0),
        sum=lambda values: values.sum(axes, keepdim=True),
        allreduce=lambda parts: collectives.allreduce(torch.stack(parts), op=Sum, process_set=process_set),
        cast=torch.Tensor.to,
        at_least=torch.clamp,
        square=torch.square,
        stop_gradient=torch.detach,
    )
    return allreduced_moments(inputs, count, ops)


class OptimizerReducer(EagerReducer):
    def __init__(self, options: Options) -> None:
        super().__init__(collectives, options)

    apply = torch.compiler.disable(torch.no_grad()(EagerReducer.apply))

    def value(self, variable: Any) -> Any:
        return variable.value

    def copy(self, tensor: Any) -> Any:
        return tensor.clone()

    def dense(self, gradient: Any) -> Any:
        return as_tensor(gradient).to_dense()

    def zeros(self, variable: Any) -> Any:
        return torch.zeros_like(variable.value)

    def host_array(self, variable: Any) -> Any:
        """The variable as bytes, since NumPy lacks some of PyTorch's dtypes."""
        return variable.value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
