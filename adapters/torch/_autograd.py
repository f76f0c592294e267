"""The gradients of the blocking collectives, by Horovod's rules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from engine.torch._tensors import TENSORS
from engine.training.adapter import Average, Collectives, NoneCompressor, ProcessSet, Sum, calls, rank

Grads = list[torch.Tensor]


def _run(call: Callable[..., Any], flags: int, tensors: Any, *arguments: Any) -> Any:
    """Make a blocking call, and record it for autograd if an input requires a gradient."""
    if not flags & calls.GROUPED:
        if getattr(tensors, "requires_grad", False) and torch.is_grad_enabled():
            return _record(call, calls.BLOCKING, tensors, arguments, [tensors])[0]
    elif not isinstance(tensors, torch.Tensor):
        tensors = list(tensors)
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors):
            return _record(call, calls.GROUPED, tensors, arguments, tensors)
    return call(TENSORS, flags, tensors, *arguments)


def _record(call: Callable[..., Any], flags: int, tensors: Any, arguments: Any, members: Grads) -> list[Any]:
    results = _Collective.apply(call, flags, tensors, arguments, *members)  # type: ignore[no-untyped-call]
    if call is calls.alltoall:
        results = zip(results[: len(members)], results[len(members) :], strict=True)
    return list(results)


collectives = Collectives[torch.Tensor](TENSORS, _run, "requires_grad")


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Callable[..., Any], flags: int, tensors: Any, arguments: Any, *members: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        results = call(TENSORS, flags, tensors, *arguments)
        results = [results] if flags == calls.BLOCKING else results
        received = []
        if call is calls.alltoall:
            results, received = [pair[0] for pair in results], [pair[1] for pair in results]
        # The dtype decides which members get a gradient, since the ranks may differ in requires_grad.
        ctx.real = [i for i, each in enumerate(members) if each.is_floating_point() or each.is_complex()]
        ctx.call, ctx.arguments = call, arguments
        ctx.shapes = [members[i].shape for i in ctx.real]
        ctx.received = [received[i].tolist() for i in ctx.real if received]
        return (*results, *received)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        name, process_set, *rest = ctx.arguments
        name = f"{name} (gradient)" if name else None
        results = _RULES[ctx.call](ctx, [grads[i] for i in ctx.real], name, process_set, *rest)
        by_member = dict(zip(ctx.real, results, strict=True))
        return (None, None, None, None, *(by_member.get(i) for i in range(len(ctx.needs_input_grad) - 4)))


def _allreduce(
    ctx: Any,
    grads: Grads,
    name: str | None,
    process_set: ProcessSet,
    average: bool | None,
    op: int | None,
    prescale: float,
    postscale: float,
) -> Grads:
    if average is not None:
        op = Average if average else Sum
    return collectives.grouped_allreduce(
        grads, None, name, NoneCompressor, op, prescale, postscale, process_set
    )


def _allgather(ctx: Any, grads: Grads, name: str | None, process_set: ProcessSet) -> Grads:
    """This rank's rows of the averaged gradient."""
    own_rows = [shape[0] for shape in ctx.shapes]
    rows = collectives.allgather(torch.tensor([own_rows], device="cpu"), name, process_set)
    starts = rows[: process_set.rank()].sum(0).tolist()
    averages = collectives.grouped_allreduce(grads, name=name, process_set=process_set)
    return [
        each.narrow(0, start, count) for each, start, count in zip(averages, starts, own_rows, strict=True)
    ]


def _broadcast(ctx: Any, grads: Grads, name: str | None, process_set: ProcessSet, root_rank: int) -> Grads:
    averages = collectives.grouped_allreduce(grads, name=name, process_set=process_set)
    if rank() == root_rank:
        return averages
    # Unlike new zeros, these stay in the autograd graph, so all ranks take part in a second derivative.
    return [each.where(each.new_zeros((), dtype=torch.bool), 0) for each in averages]


def _alltoall(ctx: Any, grads: Grads, name: str | None, process_set: ProcessSet, splits: Any) -> Grads:
    return [grad for grad, _ in collectives.grouped_alltoall(grads, ctx.received, name, process_set)]


def _reducescatter(
    ctx: Any,
    grads: Grads,
    name: str | None,
    process_set: ProcessSet,
    op: int | None,
    prescale: float,
    postscale: float,
) -> Grads:
    if op not in (None, Average, Sum):
        raise RuntimeError("reducescatter has a gradient only with op=Average or op=Sum")
    scale = prescale * postscale * (len(process_set.ranks) if op == Sum else 1)
    return collectives.grouped_allgather([grad * scale for grad in grads], name, process_set)


_RULES: dict[object, Callable[..., Sequence[torch.Tensor]]] = {
    calls.allreduce: _allreduce,
    calls.allgather: _allgather,
    calls.broadcast: _broadcast,
    calls.alltoall: _alltoall,
    calls.reducescatter: _reducescatter,
}
