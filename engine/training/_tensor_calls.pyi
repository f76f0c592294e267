from collections.abc import Callable
from typing import Any, Generic, TypeVar

from engine.core.session._process_set import ProcessSet
from engine.core.tensors._layouts import Arrays
from engine.training._compression import Compressor

_T = TypeVar("_T")

class TensorCalls(Generic[_T]):
    _arrays: Arrays
    _differentiable: Callable[..., Any] | None
    _gradient_flag: str | None
    def __init__(
        self,
        arrays: Arrays,
        differentiable: Callable[..., Any] | None = None,
        gradient_flag: str | None = None,
    ) -> None: ...
    def _blocking(self, call: Callable[..., Any], *arguments: Any) -> Any: ...
    def allreduce_(
        self,
        tensor: _T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = ...,
    ) -> _T: ...
    def allreduce_async(
        self,
        tensor: _T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = ...,
    ) -> int: ...
    def allreduce_async_(
        self,
        tensor: _T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = ...,
    ) -> int: ...
    def _compressed(
        self,
        compression: type[Compressor],
        call: Callable[..., Any],
        flags: int,
        tensors: Any,
        *arguments: Any,
    ) -> Any: ...
    def allreduce(
        self,
        tensor: _T,
        average: bool | None = None,
        name: str | None = None,
        compression: type[Compressor] = ...,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = ...,
    ) -> _T: ...
    def allgather(self, tensor: _T, name: str | None = None, process_set: ProcessSet = ...) -> _T: ...
    def allgather_async(self, tensor: _T, name: str | None = None, process_set: ProcessSet = ...) -> int: ...
    def broadcast(
        self, tensor: _T, root_rank: int, name: str | None = None, process_set: ProcessSet = ...
    ) -> _T: ...
    def broadcast_(
        self, tensor: _T, root_rank: int, name: str | None = None, process_set: ProcessSet = ...
    ) -> _T: ...
    def broadcast_async(
        self, tensor: _T, root_rank: int, name: str | None = None, process_set: ProcessSet = ...
    ) -> int: ...
    def broadcast_async_(
        self, tensor: _T, root_rank: int, name: str | None = None, process_set: ProcessSet = ...
    ) -> int: ...
    def alltoall(
        self,
        tensor: _T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = ...,
    ) -> Any: ...
    def alltoall_async(
        self,
        tensor: _T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = ...,
    ) -> int: ...
    def reducescatter(
        self,
        tensor: _T,
        name: str | None = None,
        compression: type[Compressor] = ...,
        op: int = ...,
        process_set: ProcessSet = ...,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> _T: ...
    def reducescatter_async(
        self,
        tensor: _T,
        name: str | None = None,
        op: int = ...,
        process_set: ProcessSet = ...,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int: ...
