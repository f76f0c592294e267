"""Telling whether a tensor's bits have changed, or differ between ranks, without a copy of it."""

from collections.abc import Iterable

import torch
from torch.nn.parameter import is_lazy

from engine.torch._compiler import not_compiled
from engine.training.adapter import ReplicaCheck

_COLUMNS = 4093  # odd, so that changing every sign of a row changes its sum


def checksums(tensor: torch.Tensor) -> torch.Tensor:
    """View the tensor as a table of 32-bit words, and return its row and column sums as bytes.

    The sums detect any change to up to three words, and any swap. They stay on the tensor's device, and do
    not depend on it or on the strides. Bytes that do not fill a row are appended unchanged.
    """
    tensor = tensor.detach()
    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
    flat = dense.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % 4:
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    length = len(data) - len(data) % (4 * _COLUMNS)
    if not length:
        return data.clone()
    table = data[:length].view(torch.int32).view(-1, _COLUMNS)
    sums = [table.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
    return torch.cat([*sums, data[length:]])


@not_compiled
def compare(check: ReplicaCheck, parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Compare the parameters' checksums across ranks, except in a CUDA graph capture.

    Only the checksums are copied from the GPU, and a capture does not allow that copy.
    """
    named = [(key, each) for key, each in parameters if not is_lazy(each)]
    if not (any(each.is_cuda for _, each in named) and torch.cuda.is_current_stream_capturing()):
        check.compare((key, checksums(each).cpu().numpy()) for key, each in named)
