"""Gradients that share their memory.

Autograd may make a parameter's gradient a view of a buffer that it is still using. After
`x + p[None] + q[None]`, `p.grad` and `q.grad` are the very memory that holds the gradient of `x`.
Reducing that in place would corrupt the rest of the backward pass, and each other. Users also put
gradients side by side in a buffer of their own, and those must stay where they are.
"""

import bisect
import weakref

import torch


def _storage_users(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


_SOLE_USER = _storage_users(torch.empty(1, device="cpu")) if hasattr(torch._C, "_storage_Use_Count") else None


def owns_its_memory(grad: torch.Tensor) -> bool:
    return _SOLE_USER is not None and _storage_users(grad) == _SOLE_USER


def fills_its_storage(grad: torch.Tensor) -> bool:
    """Whether the gradient spans its storage. If not, its version counter may count others' changes too."""
    return grad.untyped_storage().nbytes() <= grad.nbytes


def _span_of(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return False
    (start, end), (other_start, other_end) = _span_of(first), _span_of(second)
    return start < other_end and other_start < end


class _Spans(list[tuple[int, int]]):
    """The reserved parts of one storage, in order."""


_reserved: "weakref.WeakValueDictionary[int, _Spans]" = weakref.WeakValueDictionary()


def reserve(grad: torch.Tensor) -> object | None:
    """Reserve a gradient's memory for its result, for as long as the returned object lives.

    Returns None if another gradient has reserved any of it.
    """
    spans = _reserved.setdefault(grad.untyped_storage().data_ptr(), _Spans())
    span = _span_of(grad)
    at = bisect.bisect(spans, span)
    if (at > 0 and spans[at - 1][1] > span[0]) or (at < len(spans) and spans[at][0] < span[1]):
        return None
    spans.insert(at, span)
    return spans
