"""The reductions of gradients that are in flight."""

cimport cython

import torch

from engine.torch._aliasing import fills_its_storage, owns_its_memory, reserve
from engine.torch._autograd import collectives
from engine.torch._sparse import sparse_allreduce_async
from engine.torch._tensors import TENSORS
from engine.torch._unreduced import changed_error
from engine.training.adapter import DENSE, NoneCompressor, calls, synchronize


cdef object allreduce = collectives.allreduce_async_, grouped_allreduce = collectives.grouped_allreduce_async_


cdef Transfer start_dense(str name, list indices, list parameters, options, list owners):
    """If the gradients have owners, each is reduced only there, and is meaningless on the other ranks."""
    cdef DenseTransfer member
    cdef Py_ssize_t i
    cdef list members = []
    rank = None if owners is None else options.process_set.rank()
    for i in range(len(indices)):
        member = DenseTransfer.__new__(DenseTransfer)
        member.name, member.index, member.parameter = name, indices[i], parameters[i]
        member.is_elsewhere = owners is not None and owners[i] != rank
        member.prepare(options.compression)
        members.append(member)
    if len(members) > 1:
        return GroupTransfer(members, submit(name, [member.sent for member in members], options, owners))
    member = members[0]
    member.handle = submit(name, member.sent, options, None if owners is None else owners[0])
    return member


cdef object submit(str name, sent, options, owners):
    """`sent` is a tensor with its owner, or a list of each."""
    cdef bint is_group = type(sent) is list
    prescale, postscale = options.scale_factors
    if owners is None:
        start = grouped_allreduce if is_group else allreduce
        return start(sent, None, name, options.op_for_core, prescale, postscale, options.process_set)
    flags = calls.ASYNC | calls.IN_PLACE | calls.GROUPED * is_group
    return calls.reduce_to_owners(
        TENSORS, flags, sent, name, options.process_set, owners, options.op, prescale, postscale
    )


@cython.final
cdef class DenseTransfer(Transfer):
    """Reduces one gradient, in place if that is safe and otherwise in a copy."""

    cdef str name
    cdef object index
    cdef object parameter
    cdef bint is_elsewhere  # another rank owns it
    cdef object grad  # or None
    cdef object version  # None unless it tells of changes to this gradient alone
    cdef object reservation
    cdef object compression  # or None
    cdef object sent
    cdef object context  # for `decompress`
    cdef object handle  # None in a group

    cdef prepare(self, compression):
        parameter = self.parameter
        if (grad := parameter.grad) is not None and grad.is_sparse:
            grad = parameter.grad = grad.to_dense()
        self.grad = grad
        if grad is None:
            self.sent = torch.zeros_like(parameter)
        elif owns_its_memory(grad) and not (grad.is_conj() or grad.is_neg()):
            self.sent, self.version = grad, grad._version
        else:
            self.sent = grad.clone()
            self.reservation = reserve(grad)
            if self.reservation is None:
                self.grad = grad = parameter.grad = self.sent
            if fills_its_storage(grad):
                self.version = grad._version
        if compression is not NoneCompressor:
            self.compression = compression
            self.sent, self.context = compression.compress(self.sent)

    cpdef wait(self):
        synchronize(self.handle)

    cpdef deliver(self, list forms):
        grad = self.grad
        if self.parameter.grad is not grad or (self.version is not None and self.version != grad._version):
            raise changed_error(self.name)
        if not forms[self.index] or (self.is_elsewhere and grad is not None):
            return
        result = self.sent
        if self.compression is not None:
            result = self.compression.decompress(result, self.context)
        if grad is None:
            self.parameter.grad = result
        elif result is not grad:
            grad.detach().copy_(result.detach())


class GroupTransfer(Transfer):
    """Several dense gradients, which travel as one request."""

    def __init__(self, members, handle):
        self._members, self._handle = members, handle

    def wait(self):
        synchronize(self._handle)

    def deliver(self, forms):
        for member in self._members:
            member.deliver(forms)


class SparseTransfer(Transfer):
    def __init__(self, name, parameter, form, options):
        self._parameter = parameter
        grad = parameter.grad
        if grad is None:
            sparse_dims = form - DENSE
            indices = parameter.new_empty((sparse_dims, 0), dtype=torch.int64)
            values = parameter.new_empty((0, *parameter.shape[sparse_dims:]))
            grad = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
        self._result = sparse_allreduce_async(grad, name, options.op, options.process_set)

    def wait(self):
        self._result()

    def deliver(self, forms):
        self._parameter.grad = self._result()


class RemainderTransfer(Transfer):
    """`transfer` reduces the gradient of `holder`, which is then added to the parameter's."""

    def __init__(self, parameter, holder, transfer):
        self._parameter, self._holder, self._transfer = parameter, holder, transfer

    def wait(self):
        self._transfer.wait()

    def deliver(self, forms):
        self._transfer.deliver(forms)
        grad, remainder = self._parameter.grad, self._holder.grad
        if grad.is_sparse:
            self._parameter.grad = remainder + grad
        else:
            grad.detach().add_(remainder.detach())
