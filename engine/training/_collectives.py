"""The collectives' public signatures, which are Horovod's, for any family of arrays.

The grouped calls are here, and `_tensor_calls.pyx` has those on one tensor.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from engine.core.calls import _calls
from engine.core.calls._calls import ASYNC, GROUPED, IN_PLACE
from engine.core.calls._reduce_ops import Average
from engine.core.session._process_set import ProcessSet, global_process_set
from engine.core.tensors._arrays import NUMPY_ARRAYS
from engine.training._compression import Compressor, NoneCompressor
from engine.training._tensor_calls import TensorCalls

T = TypeVar("T")


class Collectives(TensorCalls[T]):
    """The collectives for one family of arrays. `engine` and `engine.torch` export them as functions.

    A trailing underscore means in place. An `_async` form returns a handle for `synchronize`.
    A `grouped_` form takes a sequence of tensors, which complete together.

    The blocking forms that are not in place go through `differentiable`, which takes one of the
    functions of `calls` and its arguments. A framework with gradients records the call there. If its
    tensors have an attribute that says whether they need that, `gradient_flag` is its name.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """Support pickling, since `engine.run` pickles a function with the calls that it has imported."""
        return Collectives, (self._arrays, self._differentiable, self._gradient_flag)

    def grouped_allreduce(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`allreduce` of each tensor."""
        return self._compressed(
            compression,
            _calls.allreduce,
            GROUPED,
            tensors,
            name,
            process_set,
            average,
            op,
            prescale_factor,
            postscale_factor,
        )

    def grouped_allreduce_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`allreduce` of each tensor, in place."""
        return _calls.allreduce(
            self._arrays,
            GROUPED | IN_PLACE,
            tensors,
            name,
            process_set,
            average,
            op,
            prescale_factor,
            postscale_factor,
        )

    def grouped_allreduce_async(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `allreduce` of each tensor, and return a handle."""
        return _calls.allreduce(
            self._arrays,
            GROUPED | ASYNC,
            tensors,
            name,
            process_set,
            average,
            op,
            prescale_factor,
            postscale_factor,
        )

    def grouped_allreduce_async_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `allreduce` of each tensor, in place, and return a handle."""
        return _calls.allreduce(
            self._arrays,
            GROUPED | ASYNC | IN_PLACE,
            tensors,
            name,
            process_set,
            average,
            op,
            prescale_factor,
            postscale_factor,
        )

    def grouped_allgather(
        self, tensors: Sequence[T], name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> list[T]:
        """`allgather` of each tensor."""
        return self._blocking(_calls.allgather, GROUPED, tensors, name, process_set)

    def grouped_allgather_async(
        self, tensors: Sequence[T], name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `allgather` of each tensor, and return a handle."""
        return _calls.allgather(self._arrays, GROUPED | ASYNC, tensors, name, process_set)

    def grouped_broadcast(
        self,
        tensors: Sequence[T],
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`broadcast` of each tensor."""
        return self._blocking(_calls.broadcast, GROUPED, tensors, name, process_set, root_rank)

    def grouped_broadcast_(
        self,
        tensors: Sequence[T],
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`broadcast` of each tensor, in place."""
        return _calls.broadcast(self._arrays, GROUPED | IN_PLACE, tensors, name, process_set, root_rank)

    def grouped_broadcast_async(
        self,
        tensors: Sequence[T],
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `broadcast` of each tensor, and return a handle."""
        return _calls.broadcast(self._arrays, GROUPED | ASYNC, tensors, name, process_set, root_rank)

    def grouped_broadcast_async_(
        self,
        tensors: Sequence[T],
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `broadcast` of each tensor, in place, and return a handle."""
        return _calls.broadcast(
            self._arrays, GROUPED | ASYNC | IN_PLACE, tensors, name, process_set, root_rank
        )

    def grouped_alltoall(
        self,
        tensors: Sequence[T],
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> list[Any]:
        """`alltoall` of each tensor. `splits` holds the splits of each."""
        pairs = self._blocking(_calls.alltoall, GROUPED, tensors, name, process_set, splits)
        return [tensor for tensor, _ in pairs] if splits is None else pairs

    def grouped_alltoall_async(
        self,
        tensors: Sequence[T],
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `alltoall` of each tensor, and return a handle. A result is (tensor, rows received)."""
        return _calls.alltoall(self._arrays, GROUPED | ASYNC, tensors, name, process_set, splits)

    def grouped_reducescatter(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        """`reducescatter` of each tensor."""
        return self._compressed(
            compression,
            _calls.reducescatter,
            GROUPED,
            tensors,
            name,
            process_set,
            op,
            prescale_factor,
            postscale_factor,
        )

    def grouped_reducescatter_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start `reducescatter` of each tensor, and return a handle."""
        return _calls.reducescatter(
            self._arrays, GROUPED | ASYNC, tensors, name, process_set, op, prescale_factor, postscale_factor
        )


numpy_collectives = Collectives[Any](NUMPY_ARRAYS)
