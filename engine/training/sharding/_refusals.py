"""What cannot be sharded or loaded, in the same words for every framework."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy

from engine._errors import MismatchError, warn
from engine.training.sharding._owners import Position

_REMEDY = "call full_state_dict() on every rank, and save its result"


def cannot_shard(name: str, reason: str) -> ValueError:
    return ValueError(f"shard_state=True cannot work with {name}, because {reason}")


def coupling_error(name: str, advice: str = "") -> ValueError:
    reason = "its update of one tensor depends on other tensors, which other ranks would own"
    return cannot_shard(name, f"{reason}; {advice}" if advice else reason)


def incomplete_message(position: Position) -> str:
    return f"this optimizer state is incomplete, for it is only the share of {position}; {_REMEDY}"


def warn_of_share(call: str) -> None:
    warn(f"with shard_state=True, {call} has only this rank's share, and cannot be loaded; {_REMEDY}")


def lost_error(then: Position, now: Position) -> RuntimeError:
    return RuntimeError(
        f"this process holds the optimizer state of {then}, but it is now {now}, and the other shares are "
        "gone; load the result of full_state_dict(), or keep the optimizer in the elastic state"
    )


def partly_loaded_error(remedy: str) -> MismatchError:
    """The replicas stay equal whatever state each owner has, so nothing else would show this fault."""
    return MismatchError(f"only some ranks have loaded the sharded optimizer's state; {remedy}")


def refuse_loading(rank: int, size: int) -> NoReturn:
    """Saved shares name this function, so it must keep its name and its arguments."""
    raise ValueError(incomplete_message(Position(rank, size)))


# Takes a few steps of a new optimizer of two matrices, and returns the first matrix, its state, and any
# numbers that the optimizer keeps beside the states. Each step lists two gradients, of which the second may
# be None.
Trial = Callable[[list[Any], list[tuple[Any, Any]]], Sequence[Any]]


def require_independence(name: str, trial: Trial, advice: str = "") -> None:
    """Raise if an optimizer's update of one tensor depends on whether it also updates another.

    The second gradient is large and varies, so that it shows in any norm over all gradients. An optimizer
    whose results do not repeat cannot be judged.
    """
    random = numpy.random.default_rng(0)
    weights = list(random.standard_normal((2, 4, 4), numpy.float32))
    # The gradients share a direction, or an optimizer that estimates its step size would not change that.
    firsts, seconds = random.standard_normal((2, 3, 4, 4), numpy.float32) + 3
    together = [(firsts[step], seconds[step] * scale) for step, scale in enumerate((1e4, 1e-2, 1e2))]
    try:
        first, again, alone = (
            numpy.concatenate([numpy.ravel(each) for each in trial(weights, steps)])
            for steps in (together, together, [(each, None) for each in firsts])
        )
    except Exception as error:
        warn(
            f"shard_state=True needs {name} to update each tensor by itself, and could not check that it "
            f"does: {error!r}"
        )
        return
    if numpy.array_equal(first, again) and not (
        first.shape == alone.shape and numpy.allclose(first, alone, rtol=1e-5, atol=0)
    ):
        raise coupling_error(name, advice)
