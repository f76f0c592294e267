"""Gradients that a parameter has kept after leaving its optimizer, whose zero_grad() no longer clears them.

Two kinds must not be reduced again. One that was in flight when its window was discarded lacks the values of
the ranks that had not sent theirs. And a sum would count once more for each rank.
"""

import weakref

import torch
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakTensorKeyDictionary

from engine.torch._compiler import not_compiled
from engine.torch._unreduced import is_cleared


class LeftBehind:
    """A set of gradients, each of which leaves it when it is cleared."""

    def __init__(self) -> None:
        self._gradients = WeakTensorKeyDictionary()  # each one's value is a function that removes its hook

    def add(self, parameter: torch.Tensor, grad: torch.Tensor) -> None:
        """A hook sees whether the gradient was cleared in place, before a pass adds to it."""
        reference = weakref.ref(grad)

        @not_compiled
        def before_gradient(_: torch.Tensor) -> None:
            self.has(reference())

        if grad not in self._gradients:
            hook = unserializable_hook(before_gradient)
            hooks = [parameter.register_hook(hook)] if parameter.requires_grad else []
            self._gradients[grad] = weakref.finalize(grad, lambda: [each.remove() for each in hooks])

    def has(self, grad: torch.Tensor | None) -> bool:
        if grad in self._gradients and is_cleared(grad):
            self._gradients.pop(grad)()
        return grad in self._gradients

    def __len__(self) -> int:
        return len(self._gradients)


discarded, sums = LeftBehind(), LeftBehind()


def discarded_message(key: str) -> str:
    return (
        f"the parameter {key!r} left an optimizer between backward() and its zero_grad(), and so has kept a "
        "partly reduced gradient; clear that before it is trained again"
    )
