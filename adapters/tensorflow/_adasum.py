"""Adasum in an optimizer: each rank steps by its own gradients, and the ranks combine the steps."""

from collections.abc import Callable, Sequence
from typing import Any

from engine.tensorflow._library import tf
from engine.tensorflow._reducer import TensorFlowReducer
from engine.tensorflow._state import unwrapped


def combine_steps(reducer: TensorFlowReducer, variables: Sequence[Any], step: Callable[[], Any]) -> Any:
    """Returns what `step` does or, in a session's graph, the operation that does all of it."""
    shared = reducer.shared(variables)
    targets = [unwrapped(each) for each in shared]
    starts = [tf.identity(each) for each in targets]
    with tf.control_dependencies(starts):
        result = step()
    done = [getattr(each, "op", each) for each in tf.nest.flatten(result) if not tf.executing_eagerly()]
    with tf.control_dependencies([each for each in done if isinstance(each, tf.Operation)]):
        own = [target.read_value() - start for target, start in zip(targets, starts, strict=True)]
    combined = zip(targets, starts, reducer.reduce(own, shared), strict=True)
    assigned = [target.assign(start + change, read_value=False) for target, start, change in combined]
    return result if tf.compat.v1.executing_eagerly_outside_functions() else tf.group(result, *assigned)
