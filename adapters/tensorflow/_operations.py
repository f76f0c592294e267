"""Running the engine's operations eagerly, or adding them to a graph."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from engine.tensorflow import _definitions, _ordering, _private, _xla
from engine.tensorflow._definitions import COLLECTIVES, SUPPORTED, WITH_ROWS
from engine.tensorflow._devices import CPU, GPU, belong_on_gpu, own_device
from engine.tensorflow._errors import invalid
from engine.tensorflow._library import tf
from engine.training import adapter
from engine.training.adapter import Kind, ProcessSet, XlaCall, global_process_set


def collective(
    kind: Kind,
    tensors: Sequence[Any],
    grouped: bool,
    name: str | None,
    process_set: ProcessSet,
    ignore_name_scope: bool,
    *,
    op: int | None = None,
    prescale: float = 1.0,
    postscale: float = 1.0,
    root_rank: int = 0,
    owners: tuple[int, ...] = (),
    overwrites: bool = False,
    splits: Any = None,
    forward: _ordering.Forward | None = None,
) -> list[Any]:
    """Run a collective or add it to the graph, and return its results.

    For a collective in `WITH_ROWS`, the table of received rows follows the results. `owners` gives each
    tensor of an allreduce or a broadcast a root of its own, within the process set.
    """
    adapter.check_is_process_set(process_set)
    eager = tf.executing_eagerly()
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    try:
        if eager and all(tensor.dtype in SUPPORTED for tensor in tensors):
            outlines, checked_set = [], process_set  # the kernel checks the tensors
        else:  # a graph may hold an operation that only other ranks will run
            outlines = [_outline(tensor) for tensor in tensors]
            checked_set = global_process_set if process_set.included() is False else process_set
        options: dict[str, Any] = {"op": op, "prescale": prescale, "postscale": postscale}
        root = process_set.ranks[0] if owners else root_rank
        adapter.validate(
            kind, grouped or not outlines, outlines, name, checked_set, root_rank=root, **options
        )
    except ValueError as error:
        raise invalid(str(error)) from None
    if not tensors:
        return []
    if not eager and _xla.is_compiling():
        if splits is not None:
            raise _xla.refusal(
                "XLA cannot compile an alltoall with splits, on which its result's shape depends"
            )
        name = _ordering.numbered_name(kind, process_set.process_set_id or 0, name, ignore_name_scope)
        if not process_set.included():
            raise _xla.refusal(f"{name}: XLA cannot compile a collective on a rank outside its process set")
        fields = options | {"op": op or 0, "root_rank": root_rank, "owners": owners, "grouped": grouped}
        call = XlaCall.within(process_set, kind, name, horovod_gradient=True, **fields)
        return [*_xla.run(call, tensors), *[None] * (kind in WITH_ROWS)]

    set_id = process_set.process_set_id or 0
    dtypes = [tensor.dtype for tensor in tensors]
    attributes: dict[str, Any] = {"T": dtypes, "process_set_id": set_id, "grouped": grouped, "eager": eager}
    if kind == Kind.BROADCAST:
        attributes.update(root_rank=operator.index(root_rank), overwrites=overwrites)
    elif kind == Kind.ALLTOALL:
        attributes.update(even=splits is None)
    elif kind != Kind.ALLGATHER:
        attributes.update(reduction=operator.index(op or 0))
    constant = _eager_constant if eager else tf.constant

    if kind != Kind.ALLTOALL:
        parameter = constant((float(prescale), float(postscale), *owners), tf.float64)
        if owners and not eager:
            with tf.control_dependencies([_assert_same_position(process_set)]):
                parameter = tf.identity(parameter)
    else:
        parameter = constant((), tf.int64) if splits is None else splits
    if eager:
        device = GPU if own_device() == GPU and belong_on_gpu(tensors) else CPU
        token = _ordering.phase_token(device)
        inputs = [*tensors, constant(name or "", tf.string), parameter, token, token]
    else:
        naming = _ordering.name_in_graph(kind, set_id, name, ignore_name_scope, forward)
        inputs, device = [*tensors, naming.name, parameter, *naming.tokens], naming.device
        if device == GPU and not belong_on_gpu(tensors):
            attributes[_private.KERNEL_LABEL] = _definitions.ON_HOST
        attributes |= {"by_iteration": naming.by_iteration, _private.READ_ONLY_INPUTS: [len(inputs) - 1]}
        if naming.by_call:
            own_name = tf.compat.v1.get_default_graph().unique_name(COLLECTIVES[kind], mark_as_used=False)
            attributes["own_name_length"] = len(own_name)
    count = len(tensors) + (kind in WITH_ROWS)
    # Only the gradient needs the span.
    attributes["spans"] = spans = int(not eager or _private.is_recording())
    return _run(COLLECTIVES[kind], count + spans, inputs, attributes, device=device)[:count]


def _assert_same_position(process_set: ProcessSet) -> Any:
    """A graph that was traced for this rank's share would update the wrong variables on another rank."""
    traced = adapter.Position.within(process_set)
    now = [
        rank_info(each, process_set.process_set_id or 0)
        for each in (_definitions.POSITION, _definitions.SIZE)
    ]
    message = f"this function holds a sharded step that was traced for {traced}; make a new tf.function of it"
    return _private.unordered_assertion(tf.reduce_all(tf.equal(now, list(traced))), tf.constant(message))


def join() -> Any:
    if _xla.is_compiling():
        raise _xla.refusal("XLA cannot compile join()")
    if not adapter.is_initialized() or not adapter.replica_check_interval() or _private.is_saving():
        return _xla.between_calls(_join)
    # ENGINE_CHECK_REPLICAS counts joins in Python, and Python calls are ordered only among themselves.
    with tf.control_dependencies([tf.numpy_function(bool, [], tf.bool)]):
        return _xla.between_calls(lambda: tf.reshape(tf.numpy_function(_count_join, [_join()], tf.int32), ()))


def _join() -> Any:
    device = own_device()
    return _run(_definitions.JOIN, 1, [_ordering.phase_token(device)], {}, device=device)[0]


def _count_join(last: Any) -> Any:
    adapter.count_join()
    return last


def rank_info(question: int, process_set_id: int = 0, name: str | None = None) -> Any:
    if _xla.is_compiling():
        return _xla.rank_info(question, operator.index(process_set_id))
    attributes = {"question": question, "process_set_id": operator.index(process_set_id)}
    answer = _run(_definitions.RANK_INFO, 1, [], attributes, name)[0]
    if not tf.executing_eagerly():
        _private.leave_unordered(answer.op)
    return answer


def alias(variable: Any) -> Any:
    """Return a tensor that aliases the variable's memory, which is not shared with any other tensor."""
    return _run(_definitions.ALIAS_VARIABLE, 1, [variable.handle], {"dtype": variable.dtype.base_dtype})[0]


def _outline(tensor: Any) -> tuple[str, tuple[int, ...]]:
    return tensor.dtype.base_dtype.name, (0,) * (1 if tensor.shape.rank is None else tensor.shape.rank)


@functools.lru_cache(1024)
def _eager_constant(value: Any, dtype: Any) -> Any:
    with tf.device(CPU):
        return tf.constant(value, dtype)


def _run(
    op_type: str,
    output_count: int,
    inputs: list[Any],
    attributes: dict[str, Any],
    name: str | None = None,
    device: str = CPU,
) -> list[Any]:
    """An eager operation runs on the device of its tokens."""
    flat = tuple(item for pair in attributes.items() for item in pair)
    if tf.executing_eagerly():
        try:
            outputs = _private.execute(op_type, output_count, inputs, flat)
        except tf.errors.InvalidArgumentError as error:
            raise invalid(error.message) from None
        except tf.errors.CancelledError:
            adapter.raise_interruption()
            raise
    else:
        values = {key: _attribute(value) for key, value in attributes.items()}
        with tf.device(device):
            operation = tf.compat.v1.get_default_graph().create_op(op_type, inputs, name=name, attrs=values)
        inputs, outputs = list(operation.inputs), list(operation.outputs)
    if _private.is_recording():
        _private.record_gradient(op_type, inputs, flat, outputs)
    return outputs


def _attribute(value: Any) -> Any:
    attribute = tf.compat.v1.AttrValue
    if isinstance(value, tf.DType):
        return attribute(type=value.as_datatype_enum)
    if isinstance(value, str):
        return attribute(s=value.encode())
    if not isinstance(value, list):
        return attribute(b=value) if isinstance(value, bool) else attribute(i=value)
    if isinstance(value[0], tf.DType):
        return attribute(list=attribute.ListValue(type=[each.base_dtype.as_datatype_enum for each in value]))
    return attribute(list=attribute.ListValue(i=value))
