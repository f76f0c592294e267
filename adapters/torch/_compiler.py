"""Keeping `torch.compile` out of code that it has no use for, and would fail on."""

import sys
from typing import TypeVar

import torch

Function = TypeVar("Function")


def not_compiled(function: Function) -> Function:
    """Unlike torch.compiler.disable, this does not import the compiler until the function is called."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, no-any-return, call-overload]


def is_in_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "in_compiled_autograd_region", False)
