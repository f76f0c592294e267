"""Detecting misuse of gradients between `backward()` and their reduction.

Such a gradient is local to this rank, or partly reduced. Reading it does no harm. Changing it, or updating
its parameter from it, gives a different result from a single process, so both are errors.
"""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

import torch


def changed_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"the gradient {name!r} was changed while it was being reduced; call the optimizer's "
        "synchronize() before you clip or scale gradients, and then step under skip_synchronize()"
    )


def used_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"the gradient {name!r} was read before it was reduced, and then its parameter was changed; step "
        "with the optimizer that DistributedOptimizer() returned, or call its synchronize() before "
        "other code uses the gradients"
    )


def _guarded_among(values: Any) -> Iterator["GuardedTensor"]:
    for each in values:
        if type(each) is GuardedTensor:
            yield each
        elif isinstance(each, list | tuple):
            yield from _guarded_among(each)


class GuardedTensor(torch.Tensor):
    """The class that a gradient has while it is guarded. It behaves as a plain tensor does."""

    _guard: "weakref.ref[Any]"  # to its `GradientGuard`

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func == _GET_DATA:  # unlike .data, detach() shares the version counter
                func = torch.Tensor.detach
            elif func in _ON_PLAIN_TENSORS:
                return _ON_PLAIN_TENSORS[func](args[0].detach(), *args[1:], **kwargs)
            elif func == _SET_DATA:
                torch.autograd.graph.increment_version(args[0])
            elif getattr(func, "__name__", "") == "__get__" and not torch.is_tensor(result := func(*args)):
                return result  # an attribute such as the shape does not read the values
            for each in _guarded_among([*args, *kwargs.values()]):
                if (guard := each._guard()) is not None:
                    guard.note_read()
            return func(*args, **kwargs)


_GET_DATA, _SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__  # type: ignore[attr-defined]
_ON_PLAIN_TENSORS: dict[Any, Any] = {
    torch.Tensor.__deepcopy__: copy.deepcopy,
    torch.Tensor.__reduce_ex__: torch.Tensor.__reduce_ex__,
    torch.Tensor.__repr__: torch.Tensor.__repr__,
}


def is_cleared(grad: torch.Tensor | None) -> bool:
    return grad is None or not (grad._values() if grad.is_sparse else grad).any()
