"""Making the ranks' variables and Python objects equal."""

from collections.abc import Callable, Iterable
from typing import Any

from engine.tensorflow._definitions import SUPPORTED
from engine.tensorflow._devices import GPU, own_device
from engine.tensorflow._errors import entry_point
from engine.tensorflow._library import tf
from engine.tensorflow._operations import alias, collective
from engine.tensorflow._values import unwrapped
from engine.tensorflow._xla import is_compiling
from engine.training import adapter
from engine.training.adapter import Kind, ProcessSet, global_process_set, tensor_list


def _can_alias(variable: Any) -> bool:
    if not hasattr(variable, "handle") or variable.dtype not in SUPPORTED:  # v1 variables may have no handle
        return False
    if hasattr(variable, "distribute_strategy"):
        return False
    if not tf.executing_eagerly() and own_device() == GPU:  # the collective would get a copy
        return False
    return "CPU" in variable.device if variable.device else not tf.config.get_visible_devices("GPU")


def _broadcast(
    variables: Iterable[Any], root_rank: int, name: str | None, process_set: ProcessSet, in_place: bool
) -> list[Any]:
    listed = tensor_list(variables)
    given = [unwrapped(each) for each in listed]
    if wrong := [each for each in given if not isinstance(each, tf.Variable)]:
        raise TypeError(f"expected variables, not {type(wrong[0]).__name__}")
    shared = map(unwrapped, adapter.after_broadcasting_shares(listed, root_rank, process_set))
    distinct = list({id(each): each for each in shared}.values())
    results = overwrite(distinct, name, process_set, in_place, root_rank=root_rank)
    assigned = dict(zip(map(id, distinct), results, strict=True))
    return [assigned.get(id(each), each) for each in given]


def overwrite(
    variables: list[Any], name: str | None, process_set: ProcessSet, in_place: bool, **roots: Any
) -> list[Any]:
    """Broadcast distinct variables from `root_rank` or from their `owners`, and return the assignments."""
    in_place = in_place and not is_compiling() and all(map(_can_alias, variables))
    values = [alias(each) for each in variables] if in_place else variables
    results = collective(Kind.BROADCAST, values, True, name, process_set, True, overwrites=in_place, **roots)
    # After an in-place broadcast this copies nothing, but it tells TensorFlow when the value is ready.
    return [each.assign(result) for each, result in zip(variables, results, strict=True)]


@entry_point
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Overwrite variables with the root's, and return them. Those on the CPU need no memory for a copy."""
    return _broadcast(variables, root_rank, name, process_set, True)


@entry_point
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Overwrite variables with the root's values. In a graph, return the operation that does so."""
    assigned = _broadcast(variables, root_rank, None, process_set, inplace)
    return (
        None
        if tf.executing_eagerly()
        else tf.group(*filter(None, (getattr(each, "op", None) for each in assigned)))
    )


def broadcast_global_variables(root_rank: int) -> Any:
    """The operation that broadcasts a tf.compat.v1 graph's global variables."""
    if tf.executing_eagerly():
        raise RuntimeError(
            "eager mode has no global variables; use broadcast_variables(model.variables, root_rank)"
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts the global variables whenever a monitored session is created."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank
        self._operation: Any = None

    def begin(self) -> None:
        if self._operation is None or self._operation.graph is not tf.compat.v1.get_default_graph():
            self._operation = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self._operation)


@entry_point
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the object that `root_rank` gives. It is sent immediately, so `session` is unused."""
    return adapter.broadcast_object(obj, root_rank, name, process_set)


@entry_point
def allgather_object(
    obj: Any, session: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return every rank's object, in rank order. They are sent immediately, so `session` is unused."""
    return adapter.allgather_object(obj, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """`broadcast_object`, as a function of the object alone."""
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)
