"""Batch normalization over the joined batch of all ranks."""

from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from engine.torch._autograd import collectives
from engine.torch._compiler import not_compiled
from engine.torch._tensors import TENSORS
from engine.training import adapter
from engine.training.adapter import ProcessSet, Sum, calls, global_process_set


class SyncBatchNorm(_BatchNorm):
    """Takes the place of BatchNorm1d, 2d or 3d. Ranks may have batches of different sizes, or empty ones."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        adapter.check_is_process_set(process_set)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        # The module holds the ranks and not the set, so that it can be copied and pickled.
        self._ranks = None if process_set is global_process_set else list(process_set.ranks)

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"expected an input of shape (N, {self.num_features}, ...), not {tuple(input.shape)}"
            )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.training:
            return self._normalize_together(input)  # type: ignore[no-any-return]
        return super().forward(input)

    # Unlike torch.compiler.disable, this does not import the compiler.
    @not_compiled
    def _normalize_together(self, input: torch.Tensor) -> Any:
        process_set = (
            global_process_set if self._ranks is None else adapter.registered_process_set(self._ranks)
        )
        if process_set.included() is False or process_set.size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        with torch.no_grad():
            count, mean, variance = _joined_moments(input, process_set)
            if self.track_running_stats:
                self._update_running(mean, variance * count / (count - 1))
        return _Normalize.apply(  # type: ignore[no-untyped-call]
            input, self.weight, self.bias, count, mean, variance, self.eps, process_set
        )

    def _update_running(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        weight = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, value in ((self.running_mean, mean), (self.running_var, variance)):
            if running is not None:
                running.lerp_(value.to(running.dtype), weight)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_axes(tensor: torch.Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _joined_moments(input: torch.Tensor, process_set: ProcessSet) -> tuple[torch.Tensor, ...]:
    """The count, mean and variance of each channel, over all ranks."""
    values, channels = _wide(input), input.shape[1]
    own_count = input.numel() // channels
    row = values.new_zeros((1, 3, channels))
    if own_count:
        row[0, 0] = own_count
        row[0, 2], row[0, 1] = torch.var_mean(values, _other_axes(values), correction=0)
    rows = calls.allgather_despite_joins(TENSORS, calls.BLOCKING, row, f"#batch norm/{channels}", process_set)
    count, mean, variance = adapter.pooled_moments(*rows.unbind(1))
    if own_count < 2 and count[0] < 2:  # testing own_count first avoids a GPU synchronization
        raise ValueError(
            f"training needs more than 1 value for each channel, but the ranks have {count[0]:.0f}"
        )
    return count, mean, variance


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        count: torch.Tensor,
        mean: torch.Tensor,
        variance: torch.Tensor,
        eps: float,
        process_set: ProcessSet,
    ) -> torch.Tensor:
        ctx.save_for_backward(input, weight, count, mean, (variance + eps).rsqrt())
        ctx.process_set = process_set
        weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
        return torch.nn.functional.batch_norm(input, mean, variance, weight, bias, eps=eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """The weight and bias gradients that this returns are local, and the optimizer reduces them."""
        input, weight, count, mean, inverse_deviation = ctx.saved_tensors
        shape = (-1, *[1] * (input.dim() - 2))
        normalized = (input - mean.view(shape)).mul_(inverse_deviation.view(shape))
        grad = _wide(grad)
        sums = torch.stack([(grad * normalized).sum(_other_axes(grad)), grad.sum(_other_axes(grad))])
        input_grad = None
        if ctx.needs_input_grad[0]:
            name = f"#batch norm/{len(mean)}"
            along, overall = (
                collectives.allreduce(sums, name=name, op=Sum, process_set=ctx.process_set) / count
            )
            scale = inverse_deviation if weight is None else inverse_deviation * weight
            input_grad = (
                normalized.mul_(-along.view(shape))
                .add_(grad)
                .sub_(overall.view(shape))
                .mul_(scale.view(shape))
            )
        own = [each if needed else None for each, needed in zip(sums, ctx.needs_input_grad[1:3], strict=True)]
        return input_grad, *own, None, None, None, None, None


def convert_sync_batchnorm(
    module: torch.nn.Module, process_set: ProcessSet = global_process_set
) -> torch.nn.Module:
    """Replace every batch norm layer with a SyncBatchNorm, and return the model.

    The parameters and buffers stay the same objects, so an optimizer that holds them goes on working.
    """
    converted: dict[torch.nn.Module, torch.nn.Module] = {}  # a layer may be in several places

    def convert(layer: torch.nn.Module) -> torch.nn.Module:
        if layer not in converted:
            converted[layer] = _synchronized(layer, process_set) if isinstance(layer, _BatchNorm) else layer
            for name, child in layer._modules.items():
                if child is not None:
                    converted[layer].add_module(name, convert(child))
        return converted[layer]

    return convert(module)


def _synchronized(layer: _BatchNorm, process_set: ProcessSet) -> SyncBatchNorm:
    if type(layer).forward not in (_BatchNorm.forward, torch.nn.SyncBatchNorm.forward, SyncBatchNorm.forward):
        raise ValueError(f"{type(layer).__name__} has a forward() of its own, which converting it would lose")
    result = SyncBatchNorm(
        layer.num_features,
        layer.eps,
        layer.momentum,
        layer.affine,
        layer.track_running_stats,
        process_set=process_set,
    )
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(result, name, getattr(layer, name))
    return result.train(layer.training)
