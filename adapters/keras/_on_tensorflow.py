"""What engine.keras needs of a back end, on TensorFlow. The other back ends' files have the same names."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from engine.tensorflow import _collectives, _private, _state, _xla
from engine.tensorflow._errors import entry_point
from engine.tensorflow._library import tf
from engine.tensorflow._operations import collective
from engine.tensorflow._optimizer_reducer import OptimizerReducer
from engine.tensorflow._values import unwrapped
from engine.tensorflow.compression import Compression
from engine.training.adapter import Kind, MomentOps, ProcessSet, Sum, allreduced_moments

__all__ = ["Compression", "OptimizerReducer", "collectives", "entry_point", "is_exporting"]

collectives = _collectives
python_entry_point = entry_point  # for the engine's functions that run in Python, and add nothing to a graph
executing_eagerly = tf.executing_eagerly
outside_graph = tf.init_scope
is_exporting = _private.is_saving
xla_compiles_collectives = _xla.is_supported
broadcast_global_variables = _state.broadcast_global_variables


def is_in_session_mode() -> bool:
    """Whether Keras 2 is running in a tf.compat.v1 graph, where it has a session of its own."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def evaluated(result: Any) -> Any:
    if not is_in_session_mode() or tf.inside_function():
        return result
    return tf.compat.v1.keras.backend.get_session().run(result)


def as_tensor(value: Any) -> Any:
    return value


def broadcast_variables(variables: Sequence[Any], root_rank: int, process_set: ProcessSet) -> None:
    evaluated(_state.broadcast_variables(variables, root_rank, process_set, inplace=True))


def broadcast_from_owners(
    variables: list[Any], owners: tuple[int, ...], name: str, process_set: ProcessSet
) -> None:
    _state.overwrite(list(map(unwrapped, variables)), name, process_set, True, owners=owners)


def sum_over_ranks(tensor: Any, name: str, process_set: ProcessSet) -> Any:
    return collective(Kind.ALLREDUCE, [tensor], False, name, process_set, True, op=Sum)[0]


def is_sparse(gradient: Any) -> bool:
    """Whether a reduced gradient is one that every rank has got as slices."""
    return isinstance(gradient, tf.IndexedSlices)


def before_first_step(model: Any, action: Callable[[], None]) -> None:
    """Call `action` after fit() has traced its step, which creates all variables, and before it runs it."""
    train = getattr(
        model.train_function, "engine_replaces", model.train_function
    )  # an earlier fit() may have ended early

    def first_step(iterator: Any) -> Any:
        model.train_function = train
        if not model.run_eagerly and not tf.config.functions_run_eagerly():
            iterator = _trace(model, train, iterator)
        action()
        return train(iterator)

    if not is_in_session_mode():  # in session mode, fit() has already created all variables
        first_step.engine_replaces = train  # type: ignore[attr-defined]
        model.train_function = first_step


def _trace(model: Any, train: Any, iterator: Any) -> Any:
    """Trace as `train(iterator)` would, and return the input that gives `train` the same batches."""
    if hasattr(train, "get_concrete_function"):
        train.get_concrete_function(iterator)
        return iterator
    # Keras 3 also accepts a list of batches. It traces a single step with the shape of the first batch.
    is_single = model.steps_per_execution == 1
    batch = next(iterator) if is_single else iterator.element_spec
    tf.function(lambda data: train([data]), autograph=False).get_concrete_function(batch)
    return [batch] if is_single else iterator


def scaler(variables: Sequence[Any]) -> Callable[[float], None]:
    """A function that multiplies the variables by a factor."""

    def scale(factor: Any) -> list[Any]:
        targets = map(unwrapped, variables)
        return [each.assign(each * tf.cast(factor, each.dtype), read_value=False) for each in targets]

    traced = tf.function(
        lambda factor: scale(factor) and None, [tf.TensorSpec((), tf.float64)], autograph=False
    )
    if tf.executing_eagerly():
        return lambda factor: traced(factor)
    given = tf.compat.v1.placeholder(tf.float64, ())
    operations = scale(given)
    return lambda factor: tf.compat.v1.keras.backend.get_session().run(operations, {given: factor})


@entry_point
def moments(inputs: Any, axes: list[int], mask: Any, process_set: ProcessSet) -> tuple[Any, Any]:
    """The mean and variance over `axes` and over the ranks."""
    if mask is None:
        masked = tf.convert_to_tensor
        count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes)), tf.float64)
    else:
        mask = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))
        count = tf.cast(tf.math.count_nonzero(mask, axes, keepdims=True), tf.float64)

        def masked(values: Any) -> Any:
            return tf.where(mask, values, tf.zeros((), values.dtype))

    def allreduce(parts: list[Any]) -> Any:
        count, total, squares = parts
        own = tf.stack([count + tf.zeros_like(total), total, squares])
        return tf.unstack(
            _collectives.allreduce(own, op=Sum, process_set=process_set, ignore_name_scope=True)
        )

    total = functools.partial(tf.reduce_sum, axis=axes, keepdims=True)
    ops = MomentOps(masked, total, allreduce, tf.cast, tf.maximum, tf.square, tf.stop_gradient)
    return allreduced_moments(inputs, count, ops)
