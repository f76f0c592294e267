"""The reductions of gradients that are in flight."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from engine.torch._aliasing import fills_its_storage, owns_its_memory, reserve
from engine.torch._autograd import collectives
from engine.torch._sparse import sparse_allreduce_async
from engine.torch._tensors import TENSORS
from engine.torch._unreduced import changed_error
from engine.training.adapter import DENSE, Compressor, Options, Transfer, calls, synchronize


class _Member:
    def __init__(self, index: int, parameter: torch.Tensor, compression: type[Compressor]) -> None:
        self.index = index
        self.parameter = parameter
        self.grad = grad = parameter.grad
        self.version = None
        if grad is None:
            source = torch.zeros_like(parameter)
        elif owns_its_memory(grad) and not (grad.is_conj() or grad.is_neg()):
            source, self.version = grad, grad._version
        else:
            source = grad.clone()
            self.reservation = reserve(grad)
            if self.reservation is None:
                self.grad = grad = parameter.grad = source
            if fills_its_storage(grad):
                self.version = grad._version
        self.sent, self.context = compression.compress(source)

    def was_changed(self) -> bool:
        if self.parameter.grad is not self.grad:
            return True
        return self.grad is not None and self.version not in (None, self.grad._version)


class DenseTransfer:
    """Reduces a gradient or a group of them, in place if that is safe and otherwise in a copy.

    If the gradients have owners, each is reduced only there, and is meaningless on the other ranks.
    """

    def __init__(
        self, name: str, parameters: dict[int, torch.Tensor], options: Options, owners: list[int] | None
    ) -> None:
        self._name = name
        self._compression = options.compression
        self._members = []
        sent: Any = []
        for index, parameter in parameters.items():
            self._members.append(member := _Member(index, parameter, options.compression))
            sent.append(member.sent)
        self._elsewhere: Container[int] = ()
        start: Callable[..., int] = collectives.grouped_allreduce_async_
        if owners is not None:
            rank, flags = options.process_set.rank(), calls.ASYNC | calls.IN_PLACE
            self._elsewhere = {
                index for index, owner in zip(parameters, owners, strict=True) if owner != rank
            }
            flags, sent, to = (
                (flags | calls.GROUPED, sent, owners) if len(sent) > 1 else (flags, *sent, *owners)
            )
            how = to, options.op, *options.scale_factors
            self._handle = calls.reduce_to_owners(TENSORS, flags, sent, name, options.process_set, *how)
            return
        if len(sent) == 1:
            start, sent = collectives.allreduce_async_, sent[0]
        prescale, postscale = options.scale_factors
        self._handle = start(sent, None, name, options.op_for_core, prescale, postscale, options.process_set)

    def wait(self) -> None:
        synchronize(self._handle)

    def deliver(self, forms: Sequence[int]) -> None:
        for member in self._members:
            if member.was_changed():
                raise changed_error(self._name)
            if not forms[member.index] or (member.index in self._elsewhere and member.grad is not None):
                continue
            result = self._compression.decompress(member.sent, member.context)
            if member.grad is None:
                member.parameter.grad = result
            elif result is not member.grad:
                member.grad.detach().copy_(result.detach())


class SparseTransfer:
    def __init__(self, name: str, parameter: torch.Tensor, form: int, options: Options) -> None:
        self._parameter = parameter
        grad = parameter.grad
        if grad is None:
            sparse_dims = form - DENSE
            indices = parameter.new_empty((sparse_dims, 0), dtype=torch.int64)
            values = parameter.new_empty((0, *parameter.shape[sparse_dims:]))
            grad = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
        self._result = sparse_allreduce_async(grad, name, options.op, options.process_set)

    def wait(self) -> None:
        self._result()

    def deliver(self, forms: Sequence[int]) -> None:
        self._parameter.grad = self._result()


class RemainderTransfer:
    """`transfer` reduces the gradient of `holder`, which is then added to the parameter's."""

    def __init__(self, parameter: torch.Tensor, holder: torch.Tensor, transfer: Transfer) -> None:
        self._parameter, self._holder, self._transfer = parameter, holder, transfer

    def wait(self) -> None:
        self._transfer.wait()

    def deliver(self, forms: Sequence[int]) -> None:
        self._transfer.deliver(forms)
        grad, remainder = self._parameter.grad, self._holder.grad
        assert grad is not None and remainder is not None
        if grad.is_sparse:
            self._parameter.grad = remainder + grad
        else:
            grad.detach().add_(remainder.detach())
