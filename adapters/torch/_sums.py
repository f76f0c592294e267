"""Recognising gradients that hold a sum or a product over the ranks, and so must not be reduced again.

They are known by the tensors themselves, because a parameter may pass from one optimizer to another.
"""

from collections.abc import Iterable

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from engine.torch._unreduced import is_cleared

_versions = WeakTensorKeyDictionary()  # of those gradients, when they were reduced


def note_sums(grads: Iterable[torch.Tensor | None]) -> None:
    for grad in grads:
        if grad is not None:
            _versions[grad] = grad._version


def forget_sums(grads: Iterable[torch.Tensor | None]) -> None:
    for grad in grads:
        if grad is not None:
            _versions.pop(grad, None)


def is_old_sum(grad: torch.Tensor | None) -> bool:
    """Whether the gradient has not been cleared since it was reduced. If it has, it is forgotten."""
    if grad in _versions and is_cleared(grad):
        del _versions[grad]
    return grad in _versions


def is_unchanged_sum(grad: torch.Tensor | None) -> bool:
    """Unlike `is_old_sum`, this is False if the program has written a gradient of its own over it."""
    return grad is not None and _versions.get(grad) == grad._version and not is_cleared(grad)


def old_sum_message(key: str) -> str:
    return (
        f"the gradient of {key!r} is already reduced, and op=Sum or Product would count it once "
        "more for each rank; call zero_grad() after each step, or use op=Average"
    )
