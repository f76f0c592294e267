"""The engine's errors as MXNet's, for the calls that wait."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import engine
from engine.mxnet._library import mx

P = ParamSpec("P")
R = TypeVar("R")


class EngineError(engine.EngineError, mx.MXNetError):
    pass


class MismatchError(engine.MismatchError, EngineError):
    pass


class PeerError(engine.PeerError, EngineError):
    pass


class StallError(engine.StallError, EngineError):
    pass


def converted(error: Exception) -> Exception:
    if isinstance(error, engine.PeerError):
        return PeerError(str(error), error.rank)
    if isinstance(error, engine.StallError):
        return StallError(str(error))
    return (MismatchError if isinstance(error, engine.MismatchError) else EngineError)(str(error))


def raising_mxnet_errors(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except engine.EngineError as error:
            raise converted(error) from None

    return wrapper
