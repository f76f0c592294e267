"""Making `GradScaler` check the reduced gradients, so that all ranks skip the same steps.

GradScaler has no hook before it reads an optimizer's gradients, and the program creates the instance, so two
methods of the class are wrapped. That happens when the first optimizer is made distributed. For any other
optimizer, the wrappers only call the originals.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def patch_grad_scaler() -> None:
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    for name in ("unscale_", "step"):
        setattr(scaler, name, _after_reducing(getattr(scaler, name), name == "step"))


def _after_reducing(method: Callable[..., Any], steps: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(optimizer, "_unscaling") or "closure" in kwargs or args:
            return method(self, optimizer, *args, **kwargs)
        with optimizer._unscaling(steps):
            return method(self, optimizer, **kwargs)

    return wrapper
