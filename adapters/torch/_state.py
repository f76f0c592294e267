"""Giving every rank one rank's parameters and optimizer state."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from engine.torch._autograd import collectives
from engine.torch._loading import load_exactly
from engine.training import adapter
from engine.training.adapter import MismatchError, ProcessSet, calls, global_process_set, rank


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any],
    root_rank: int,
    prefix: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrite tensors with those of `root_rank`.

    `params` is a `state_dict()`, (name, tensor) pairs such as `named_parameters()`, or tensors.
    """
    calls.checked_root(root_rank, process_set)
    tensors = {key: value for key, value in adapter.keyed(params).items() if value is not None}
    for key, value in tensors.items():
        if not isinstance(value, torch.Tensor):
            raise ValueError(
                f"{key!r} is a {type(value).__name__}, not a tensor; send it with broadcast_object()"
            )
    adapter.broadcast_by_name(collectives, tensors, root_rank, prefix, process_set)


@dataclass
class _Placeholder:
    """Stands for a tensor in a pickled state, whose data goes through the engine."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # a fused optimizer takes its state to have its parameter's
    dtype: torch.dtype
    device: int  # an index into the optimizer's devices, since each rank has GPUs of its own


def _replace(value: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replacement(value)
    if type(value) is dict:
        return {key: _replace(item, kind, replacement) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replace(item, kind, replacement) for item in value)
    return value


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Give every rank the state and hyper-parameters of `root_rank`. No weight moves; `model` is unused."""
    is_root = calls.checked_root(root_rank, process_set) == rank()
    tensors: list[torch.Tensor] = []
    groups = [group["params"] for group in optimizer.param_groups]
    devices = list(dict.fromkeys([torch.device("cpu"), *(each.device for group in groups for each in group)]))

    def set_aside(tensor: torch.Tensor) -> Any:
        if tensor.layout is not torch.strided:
            return tensor.cpu()  # otherwise unpickling would put it on the root's GPU
        tensors.append(tensor.detach() if tensor.device in devices else tensor.detach().cpu())
        strides = torch.empty_like(tensor, device="meta").stride()
        return _Placeholder(tuple(tensor.shape), strides, tensor.dtype, devices.index(tensors[-1].device))

    def make_room(placeholder: _Placeholder) -> torch.Tensor:
        tensors.append(
            torch.empty_strided(
                placeholder.shape,
                placeholder.strides,
                dtype=placeholder.dtype,
                device=devices[placeholder.device],
            )
        )
        return tensors[-1]

    shapes = [[(tuple(each.shape), devices.index(each.device)) for each in group] for group in groups]
    all_shapes = adapter.allgather_object(shapes, "#optimizer parameters", process_set)
    root_shapes = all_shapes[process_set.ranks.index(root_rank)]
    if odd := [each for each, own in zip(process_set.ranks, all_shapes, strict=True) if own != root_shapes]:
        raise MismatchError(
            f"broadcast_optimizer_state: the parameter groups of {adapter.list_ranks(odd)} differ from those "
            f"of rank {root_rank} in number or in shapes, or in their devices"
        )

    if shards := adapter.sharded_state_of(optimizer):
        return shards.broadcast(root_rank, process_set)
    outline = _replace(optimizer.state_dict(), torch.Tensor, set_aside) if is_root else None
    outline = adapter.broadcast_object(outline, root_rank, "#optimizer", process_set)
    state = None if is_root else _replace(outline, _Placeholder, make_room)
    collectives.grouped_broadcast_(tensors, root_rank, "#optimizer", process_set)
    if state is not None:
        load_exactly(optimizer, state)
