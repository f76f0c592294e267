"""How the engine sees and makes PyTorch's tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from engine.core._arrays import LAZY_SIGN, splits_dtype
from engine.core._layouts import Arrays
from engine.torch._negation import find_negation_bit


class Tensors(Arrays):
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
        # These views change their values' signs as they are read, which DLPack does not show.
        if array.is_neg() or array.is_conj():
            if in_place:
                raise ValueError(LAZY_SIGN)
            array = array.resolve_conj().resolve_neg()
        if array.dtype is torch.bool:  # PyTorch 2.1 does not export it
            return to_dlpack(array.view(torch.uint8)), "bool"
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

    def splits(self, rows: list[int]) -> torch.Tensor:
        return torch.tensor(rows, dtype=getattr(torch, splits_dtype(rows)), device="cpu")

    def __reduce__(self) -> str:
        return "TENSORS"


def _public_current_stream(gpu: int) -> int:
    return int(torch.cuda.current_stream(gpu).cuda_stream)


# The private function makes no Stream object, which would cost more than the rest of a call.
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_current_stream)


def _is_reachable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or tensor.is_cuda  # ROCm's too


def _why_unusable(tensor: torch.Tensor) -> str:
    if not _is_reachable(tensor):
        return f"the tensor is on {tensor.device}, and only CPU, CUDA and ROCm tensors are supported"
    if tensor.is_nested or tensor.is_quantized:
        return "nested and quantized tensors are not supported"
    return f"the tensor's layout is {tensor.layout}; use to_dense(), or sparse_allreduce_async()"


_NEGATION = find_negation_bit()
TENSORS = (
    Tensors()
    if _NEGATION is None
    else Tensors((torch.Tensor, torch.nn.Parameter), _NEGATION, torch.Tensor.untyped_storage)
)
