"""The collectives' public signatures, which are Horovod's, for any family of arrays."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from engine.core.calls import _calls
from engine.core.calls._calls import ASYNC, BLOCKING, GROUPED, IN_PLACE, WITHOUT_SPLITS
from engine.core.calls._reduce_ops import Average
from engine.core.session._process_set import ProcessSet, global_process_set
from engine.core.tensors._arrays import NUMPY_ARRAYS
from engine.core.tensors._layouts import Arrays
from engine.training._allreduces import Allreduces
from engine.training._arguments import WrongKindError
from engine.training._compression import Compressor, NoneCompressor, is_int8, op_with, with_compression

T = TypeVar("T")


def _with_splits(run: Callable[..., Any], *arguments: Any) -> Any:
    """Run an alltoall. Its TypeError is also a ValueError, as Horovod's programs expect for bad splits."""
    try:
        return run(_calls.alltoall, *arguments)
    except TypeError as error:
        raise WrongKindError(*error.args) from None


class Collectives(Allreduces[T]):
    """The collectives for one family of arrays. `engine` and `engine.torch` export them as functions.

    A trailing underscore means in place. An `_async` form returns a handle for `synchronize`.
    A `grouped_` form takes a sequence of tensors, which complete together.

    The blocking forms that are not in place go through `differentiable`, which takes one of the
    functions of `calls` and its arguments. A framework with gradients records the call there.
    """

    def __init__(self, arrays: Arrays, differentiable: Callable[..., Any] | None = None) -> None:
        super().__init__(arrays)
        self._differentiable = differentiable
        self._blocking = differentiable or self._run

    def __reduce__(self) -> tuple[Any, ...]:
        """Support pickling, since `engine.run` pickles a function with the calls that it has imported."""
        return Collectives, (self._arrays, self._differentiable)

    def _run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        return call(self._arrays, *arguments)

    def _compressed(
        self,
        compression: type[Compressor],
        call: Callable[..., Any],
        flags: int,
        tensors: Any,
        *arguments: Any,
    ) -> Any:
        if compression is NoneCompressor:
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
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """postscale_factor * op(prescale_factor * tensor) over the ranks. The default op is Average."""
        return self._compressed(
            compression,
            _calls.allreduce,
            BLOCKING,
            tensor,
            name,
            process_set,
            average,
            op,
            prescale_factor,
            postscale_factor,
        )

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

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Concatenate the ranks' tensors along their first dimension, in which they may differ."""
        return self._blocking(_calls.allgather, BLOCKING, tensor, name, process_set)

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `allgather`, and return a handle."""
        return _calls.allgather(self._arrays, ASYNC, tensor, name, process_set)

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

    def broadcast(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Return the tensor of `root_rank`, which is a global rank even with a process set."""
        return self._blocking(_calls.broadcast, BLOCKING, tensor, name, process_set, root_rank)

    def broadcast_(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """`broadcast`, in place."""
        return _calls.broadcast(self._arrays, IN_PLACE, tensor, name, process_set, root_rank)

    def broadcast_async(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `broadcast`, and return a handle."""
        return _calls.broadcast(self._arrays, ASYNC, tensor, name, process_set, root_rank)

    def broadcast_async_(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `broadcast`, in place, and return a handle."""
        return _calls.broadcast(self._arrays, ASYNC | IN_PLACE, tensor, name, process_set, root_rank)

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

    def alltoall(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Send `splits[i]` rows to member i, or equal parts. With `splits`, also return the rows received."""
        if splits is None:
            return self._blocking(_calls.alltoall, WITHOUT_SPLITS, tensor, name, process_set, None)[0]
        return _with_splits(self._blocking, BLOCKING, tensor, name, process_set, splits)

    def alltoall_async(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `alltoall`, and return a handle. A result is (tensor, rows received)."""
        return _with_splits(self._run, ASYNC, tensor, name, process_set, splits)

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

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Reduce, and return this rank's share of the rows. Spare rows go to the lowest ranks."""
        return self._compressed(
            compression,
            _calls.reducescatter,
            BLOCKING,
            tensor,
            name,
            process_set,
            op,
            prescale_factor,
            postscale_factor,
        )

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start `reducescatter`, and return a handle."""
        return _calls.reducescatter(
            self._arrays, ASYNC, tensor, name, process_set, op, prescale_factor, postscale_factor
        )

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
