"""The engine's errors as TensorFlow's, with the types that Horovod's have."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from engine._errors import EngineError, MismatchError
from engine.tensorflow._library import tf

P = ParamSpec("P")
R = TypeVar("R")


class InvalidArgumentError(tf.errors.InvalidArgumentError, ValueError):
    """A fault that this rank can see alone."""


def invalid(message: str) -> Exception:
    return InvalidArgumentError(None, None, message)


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """It raises TensorFlow's errors, and AutoGraph leaves it and all that it calls as they are."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except MismatchError as error:
            raise tf.errors.FailedPreconditionError(None, None, str(error)) from None
        except EngineError as error:
            raise tf.errors.UnknownError(None, None, str(error)) from None

    unconverted: Callable[P, R] = tf.autograph.experimental.do_not_convert(wrapper)
    return unconverted
