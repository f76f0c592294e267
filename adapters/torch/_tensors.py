"""How the engine sees and makes PyTorch's tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from engine.training.adapter import DTYPES, LAZY_SIGN, Arrays, splits_dtype

# Older releases of PyTorch cannot export these dtypes through DLPack, so they are viewed as bytes.
_BYTE_DTYPES = {
    getattr(torch, name): name
    for name in DTYPES
    if name.startswith(("bool", "float8")) and hasattr(torch, name)
}


class Tensors(Arrays):
    def __init__(self) -> None:
        super().__init__(
            (torch.Tensor, torch.nn.Parameter),
            torch.Tensor.is_neg,
            torch.Tensor.untyped_storage,
            new_empty=torch.Tensor.new_empty,
        )

    def export(self, array: Any, in_place: bool) -> object:
        if not isinstance(array, torch.Tensor):
            raise TypeError(f"expected a torch.Tensor, not {type(array).__name__}")
        if (
            array.layout is not torch.strided
            or not _is_reachable(array)
            or array.is_nested
            or array.is_quantized
        ):
            raise ValueError(_why_unusable(array))
        # Negated and conjugated views apply their sign lazily, which DLPack cannot express.
        if array.is_neg() or array.is_conj():
            if in_place:
                raise ValueError(LAZY_SIGN)
            array = array.resolve_conj().resolve_neg()
        if array.dtype in _BYTE_DTYPES:
            return to_dlpack(array.detach().view(torch.uint8)), _BYTE_DTYPES[array.dtype]
        try:
            return to_dlpack(array.detach())
        except (BufferError, RuntimeError) as error:
            raise ValueError(f"the tensor, of dtype {array.dtype}, is not supported: {error}") from error

    def empty(self, like: torch.Tensor, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
        return like.new_empty(shape)

    def adopt(self, memory: Any, like: torch.Tensor, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
        # Resizing to the same size allocates nothing and, unlike view(), gives a tensor with no base.
        return torch.frombuffer(memory, dtype=like.dtype).resize_(shape)

    def stream(self, array: Any, gpu: int) -> int:
        return current_stream(gpu)

    def can_release(self, arrays: list[torch.Tensor], gpu: int) -> bool:
        """Record the stream on the tensors, if they are the caching allocator's, so they can be released.

        `record_stream` does nothing for a tensor that was allocated on this stream, as most are.
        """
        if not are_from_caching_allocator(arrays):
            return False
        stream = stream_object(gpu)
        for array in arrays:
            array.record_stream(stream)
        return True

    def splits(self, rows: list[int]) -> torch.Tensor:
        return torch.tensor(rows, dtype=getattr(torch, splits_dtype(rows)), device="cpu")

    def __reduce__(self) -> str:
        return "TENSORS"


def _public_current_stream(gpu: int) -> int:
    return int(torch.cuda.current_stream(gpu).cuda_stream)


# The private function makes no Stream object, which would cost more than the rest of a call.
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_current_stream)
_stream_objects: dict[tuple[int, int], Any] = {}


def stream_object(gpu: int) -> Any:
    """The result of `torch.cuda.current_stream`, which is cached because that call is slow."""
    if (key := (gpu, current_stream(gpu))) not in _stream_objects:
        _stream_objects[key] = torch.cuda.current_stream(gpu)
    return _stream_objects[key]


def are_from_caching_allocator(tensors: list[torch.Tensor]) -> bool:
    """Whether PyTorch's caching allocator is known to own the tensors.

    A non-resizable storage is another library's. PyTorch 2.1 cannot say which those are.
    """
    if not (hasattr(torch.UntypedStorage, "resizable") and _has_native_allocator()):
        return False
    return all(tensor.untyped_storage().resizable() for tensor in tensors)


@functools.cache
def _has_native_allocator() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


def _is_reachable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or tensor.is_cuda  # is_cuda is also true on ROCm


def _why_unusable(tensor: torch.Tensor) -> str:
    if not _is_reachable(tensor):
        return f"the tensor is on {tensor.device}, and only CPU, CUDA and ROCm tensors are supported"
    if tensor.is_nested or tensor.is_quantized:
        return "nested and quantized tensors are not supported"
    return f"the tensor's layout is {tensor.layout}; use to_dense(), or sparse_allreduce_async()"


TENSORS = Tensors()
