# cython: binding=True
"""The public calls on one tensor. They are compiled, because Python's frames would double a small call."""

from engine.core.calls cimport _calls as core
from engine.core.calls._calls cimport IS_ASYNC, IS_IN_PLACE, IS_WITHOUT_SPLITS
from engine.core.tensors._layouts cimport Arrays

from engine.core.calls import _calls
from engine.core.calls._calls import ASYNC, BLOCKING, GROUPED
from engine.core.calls._reduce_ops import Average
from engine.core.session._process_set import global_process_set
from engine.training._arguments import WrongKindError
from engine.training._compression import NoneCompressor, is_int8, op_with, with_compression


cdef object uncompressed = NoneCompressor


cdef class TensorCalls:
    cdef readonly Arrays _arrays
    cdef readonly object _differentiable
    cdef readonly str _gradient_flag

    def __init__(self, Arrays arrays, differentiable=None, str gradient_flag=None):
        self._arrays = arrays
        self._differentiable = differentiable
        self._gradient_flag = gradient_flag

    @classmethod
    def __class_getitem__(cls, item):
        return cls

    cdef bint has_no_gradient(self, tensor) except -1:
        if self._differentiable is None:
            return True
        return self._gradient_flag is not None and not getattr(tensor, self._gradient_flag, False)

    def _run(self, call, *arguments):
        return call(self._arrays, *arguments)

    def _blocking(self, call, *arguments):
        return (self._differentiable or self._run)(call, *arguments)

    def _compressed(self, compression, call, flags, tensors, *arguments):
        if compression is uncompressed:
            return self._blocking(call, flags, tensors, *arguments)
        if is_int8(compression):
            name, process_set, *average, op, prescale, postscale = arguments  # a reducescatter has no average
            how = *[None] * len(average), op_with(compression, op, *average), prescale, postscale
            return self._blocking(call, flags, tensors, name, process_set, *how)
        if not flags & GROUPED:
            sent, context = compression.compress(tensors)
            return compression.decompress(self._blocking(call, flags, sent, *arguments), context)
        return with_compression(
            compression, tensors, lambda sent: self._blocking(call, flags, sent, *arguments)
        )

    def allreduce(
        self, tensor, average=None, name=None, compression=NoneCompressor, op=None, prescale_factor=1.0,
        postscale_factor=1.0, process_set=global_process_set,
    ):
        """postscale_factor * op(prescale_factor * tensor) over the ranks. The default op is Average."""
        if compression is uncompressed and self.has_no_gradient(tensor):
            return core.allreduce(
                self._arrays, 0, tensor, name, process_set, average, op, prescale_factor, postscale_factor
            )
        return self._compressed(
            compression, _calls.allreduce, BLOCKING, tensor, name, process_set, average, op, prescale_factor,
            postscale_factor,
        )

    def allreduce_(
        self, tensor, average=None, name=None, op=None, prescale_factor=1.0, postscale_factor=1.0,
        process_set=global_process_set,
    ):
        """`allreduce`, in place."""
        return core.allreduce(
            self._arrays, IS_IN_PLACE, tensor, name, process_set, average, op,
            prescale_factor, postscale_factor,
        )

    def allreduce_async(
        self, tensor, average=None, name=None, op=None, prescale_factor=1.0, postscale_factor=1.0,
        process_set=global_process_set,
    ):
        """Start `allreduce`, and return a handle."""
        return core.allreduce(
            self._arrays, IS_ASYNC, tensor, name, process_set, average, op,
            prescale_factor, postscale_factor,
        )

    def allreduce_async_(
        self, tensor, average=None, name=None, op=None, prescale_factor=1.0, postscale_factor=1.0,
        process_set=global_process_set,
    ):
        """Start `allreduce`, in place, and return a handle."""
        return core.allreduce(
            self._arrays, IS_ASYNC | IS_IN_PLACE, tensor, name, process_set, average, op,
            prescale_factor, postscale_factor,
        )

    def allgather(self, tensor, name=None, process_set=global_process_set):
        """Concatenate the ranks' tensors along their first dimension, in which they may differ."""
        if self.has_no_gradient(tensor):
            return core.allgather(self._arrays, 0, tensor, name, process_set)
        return self._differentiable(_calls.allgather, BLOCKING, tensor, name, process_set)

    def allgather_async(self, tensor, name=None, process_set=global_process_set):
        """Start `allgather`, and return a handle."""
        return core.allgather(self._arrays, IS_ASYNC, tensor, name, process_set)

    def broadcast(self, tensor, root_rank, name=None, process_set=global_process_set):
        """Return the tensor of `root_rank`, which is a global rank even with a process set."""
        if self.has_no_gradient(tensor):
            return core.broadcast(self._arrays, 0, tensor, name, process_set, root_rank)
        return self._differentiable(_calls.broadcast, BLOCKING, tensor, name, process_set, root_rank)

    def broadcast_(self, tensor, root_rank, name=None, process_set=global_process_set):
        """`broadcast`, in place."""
        return core.broadcast(self._arrays, IS_IN_PLACE, tensor, name, process_set, root_rank)

    def broadcast_async(self, tensor, root_rank, name=None, process_set=global_process_set):
        """Start `broadcast`, and return a handle."""
        return core.broadcast(self._arrays, IS_ASYNC, tensor, name, process_set, root_rank)

    def broadcast_async_(self, tensor, root_rank, name=None, process_set=global_process_set):
        """Start `broadcast`, in place, and return a handle."""
        return core.broadcast(self._arrays, IS_ASYNC | IS_IN_PLACE, tensor, name, process_set, root_rank)

    def alltoall(self, tensor, splits=None, name=None, process_set=global_process_set):
        """Send `splits[i]` rows to member i, or equal parts. With `splits`, also return the rows received."""
        if splits is not None:
            return with_splits(self._blocking, (BLOCKING, tensor, name, process_set, splits))
        if self.has_no_gradient(tensor):
            return core.alltoall(self._arrays, IS_WITHOUT_SPLITS, tensor, name, process_set, None)[0]
        return self._differentiable(_calls.alltoall, IS_WITHOUT_SPLITS, tensor, name, process_set, None)[0]

    def alltoall_async(self, tensor, splits=None, name=None, process_set=global_process_set):
        """Start `alltoall`, and return a handle. A result is (tensor, rows received)."""
        return with_splits(self._run, (ASYNC, tensor, name, process_set, splits))

    def reducescatter(
        self, tensor, name=None, compression=NoneCompressor, op=Average, process_set=global_process_set,
        prescale_factor=1.0, postscale_factor=1.0,
    ):
        """Reduce, and return this rank's share of the rows. Spare rows go to the lowest ranks."""
        if compression is uncompressed and self.has_no_gradient(tensor):
            return core.reducescatter(
                self._arrays, 0, tensor, name, process_set, op, prescale_factor, postscale_factor
            )
        return self._compressed(
            compression, _calls.reducescatter, BLOCKING, tensor, name, process_set, op, prescale_factor,
            postscale_factor,
        )

    def reducescatter_async(
        self, tensor, name=None, op=Average, process_set=global_process_set, prescale_factor=1.0,
        postscale_factor=1.0,
    ):
        """Start `reducescatter`, and return a handle."""
        return core.reducescatter(
            self._arrays, IS_ASYNC, tensor, name, process_set, op, prescale_factor, postscale_factor
        )


cdef object with_splits(run, tuple arguments):
    """Run an alltoall. Its TypeError is also a ValueError, as Horovod's programs expect for bad splits."""
    try:
        return run(_calls.alltoall, *arguments)
    except TypeError as error:
        raise WrongKindError(*error.args) from None
