"""Recognising gradients that were in flight when their window was discarded, and that nothing has cleared.

An optimizer's zero_grad() does not clear a parameter that has left it since backward(). Such a gradient lacks
the values of the ranks that had not sent theirs, so it must never be used.
"""

import weakref
from collections.abc import Iterable

import torch
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakTensorKeyDictionary

from engine.torch._compiler import not_compiled
from engine.torch._unreduced import is_cleared

_discarded = WeakTensorKeyDictionary()  # each gradient's value is a function that removes its hook


def note_discarded(parameter: torch.Tensor, grad: torch.Tensor) -> None:
    """A hook sees whether the gradient was cleared in place, before a pass adds to it."""
    reference = weakref.ref(grad)

    @not_compiled
    def before_gradient(_: torch.Tensor) -> None:
        _is_discarded(reference())

    if grad not in _discarded:
        hook = unserializable_hook(before_gradient)
        hooks = [parameter.register_hook(hook)] if parameter.requires_grad else []
        _discarded[grad] = weakref.finalize(grad, lambda: [each.remove() for each in hooks])


def discarded_error(named: Iterable[tuple[str, torch.Tensor]]) -> RuntimeError | None:
    for key, parameter in named if _discarded else ():
        if _is_discarded(parameter.grad):
            return RuntimeError(
                f"the parameter {key!r} left an optimizer between backward() and its zero_grad(), and so has "
                "kept a partly reduced gradient; clear that before it is trained again"
            )
    return None


def _is_discarded(grad: torch.Tensor | None) -> bool:
    if grad in _discarded and is_cleared(grad):
        _discarded.pop(grad)()
    return grad in _discarded
