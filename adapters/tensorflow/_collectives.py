"""The collectives, with their arguments in Horovod's order for TensorFlow.

`device_dense` and `device_sparse` have no effect: `_devices.py` chooses where a collective runs.
"""

from collections.abc import Iterable
from typing import Any

from engine.tensorflow import _definitions, _operations, _xla
from engine.tensorflow._errors import entry_point, invalid
from engine.tensorflow._library import tf
from engine.tensorflow._operations import collective, rank_info
from engine.tensorflow._values import dense as as_dense
from engine.training import adapter
from engine.training.adapter import (
    Average,
    Compressor,
    Kind,
    NoneCompressor,
    ProcessSet,
    Sum,
    global_process_set,
)


def handle_average_backwards_compatibility(op: int | None, average: bool | None) -> int:
    """The op that `op` and its deprecated form, `average`, ask for."""
    try:
        return adapter.op_from(op, average)
    except ValueError as error:
        raise invalid(str(error)) from None


def _compressed(
    compression: type[Compressor], kind: Kind, tensors: list[Any], *arguments: Any, **options: Any
) -> list[Any]:
    if compression is NoneCompressor:
        return collective(kind, tensors, *arguments, **options)
    options["op"] = adapter.op_with(compression, options["op"])
    converted = map(tf.convert_to_tensor, tensors)
    return adapter.with_compression(
        compression, converted, lambda sent: collective(kind, sent, *arguments, **options)
    )


def reduce_all(
    tensors: list[Any],
    grouped: bool,
    name: str | None,
    process_set: ProcessSet,
    ignore_name_scope: bool,
    compression: type[Compressor],
    op: int,
    prescale: float,
    postscale: float,
    owners: tuple[int, ...] = (),
) -> list[Any]:
    """Allreduce the dense tensors or reduce them to their owners, and allgather the slices of the others."""
    where = name, process_set, ignore_name_scope
    if _xla.is_compiling():  # XLA needs the shape of a result in advance
        tensors = list(map(as_dense, tensors))
    sparse = [each for each in tensors if isinstance(each, tf.IndexedSlices)]
    if sparse and op not in (Average, Sum):
        raise NotImplementedError("IndexedSlices take only op=Average or op=Sum; make them dense first")
    dense = [each for each in tensors if not isinstance(each, tf.IndexedSlices)]
    options = {"op": op, "prescale": prescale, "postscale": postscale}
    owners = tuple(
        owner for owner, each in zip(owners, tensors, strict=False) if not isinstance(each, tf.IndexedSlices)
    )
    reduced = iter(_compressed(compression, Kind.ALLREDUCE, dense, grouped, *where, owners=owners, **options))
    parts = [part for each in sparse for part in (each.values, each.indices)]
    gathered = iter(collective(Kind.ALLGATHER, parts, True, *where) if parts else ())
    return [
        _scaled(tf.IndexedSlices(next(gathered), next(gathered), each.dense_shape), process_set, **options)
        if isinstance(each, tf.IndexedSlices)
        else next(reduced)
        for each in tensors
    ]


def _scaled(slices: Any, process_set: ProcessSet, op: Any, prescale: float, postscale: float) -> Any:
    values, indices, dtype = slices.values, slices.indices, slices.dtype
    if op == Sum and prescale * postscale == 1:
        return slices
    ranks = rank_info(_definitions.SIZE, process_set.process_set_id or 0) if op == Average else 1
    if not dtype.is_integer:
        values = values * tf.cast(prescale * postscale / tf.cast(ranks, tf.float64), dtype)
    else:  # sum first, because truncating each rank's entry would not give the truncated average
        indices, positions = tf.unique(indices)
        totals = tf.math.unsorted_segment_sum(tf.cast(values, tf.int64), positions, tf.size(indices))
        if prescale * postscale != 1:
            totals = tf.cast(tf.cast(totals, tf.float64) * (prescale * postscale), tf.int64)
        values = tf.cast(tf.truncatediv(totals, tf.cast(ranks, tf.int64)), dtype)
    return tf.IndexedSlices(values, indices, slices.dense_shape)


@entry_point
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """postscale_factor * op(prescale_factor * tensor) over the ranks. IndexedSlices stay sparse."""
    how = compression, handle_average_backwards_compatibility(op, average), prescale_factor, postscale_factor
    return reduce_all([tensor], False, name, process_set, ignore_name_scope, *how)[0]


@entry_point
def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of each tensor."""
    how = compression, handle_average_backwards_compatibility(op, average), prescale_factor, postscale_factor
    return reduce_all(adapter.tensor_list(tensors), True, name, process_set, ignore_name_scope, *how)


@entry_point
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: type[Compressor] = NoneCompressor,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Reduce, and return this rank's share of the rows. Spare rows go to the lowest ranks."""
    call = Kind.REDUCESCATTER, [tensor], False, name, process_set, ignore_name_scope
    return _compressed(compression, *call, op=op, prescale=prescale_factor, postscale=postscale_factor)[0]


@entry_point
def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: type[Compressor] = NoneCompressor,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    ignore_name_scope: bool = False,
) -> list[Any]:
    """`reducescatter` of each tensor."""
    call = Kind.REDUCESCATTER, adapter.tensor_list(tensors), True, name, process_set, ignore_name_scope
    return _compressed(compression, *call, op=op, prescale=prescale_factor, postscale=postscale_factor)


@entry_point
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Concatenate the ranks' tensors along their first dimension, in which they may differ."""
    return collective(Kind.ALLGATHER, [tensor], False, name, process_set, ignore_name_scope)[0]


@entry_point
def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """`allgather` of each tensor."""
    return collective(
        Kind.ALLGATHER, adapter.tensor_list(tensors), True, name, process_set, ignore_name_scope
    )[:-1]


@entry_point
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the tensor of `root_rank`, which is a global rank even with a process set."""
    where = name, process_set, ignore_name_scope
    return collective(Kind.BROADCAST, [tensor], False, *where, root_rank=root_rank)[0]


@entry_point
def grouped_broadcast(
    tensors: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """`broadcast` of each tensor."""
    where = name, process_set, ignore_name_scope
    return collective(Kind.BROADCAST, adapter.tensor_list(tensors), True, *where, root_rank=root_rank)


def _exchange(tensors: list[Any], splits: list[Any] | None, grouped: bool, *where: Any) -> list[Any]:
    if splits is None:
        return collective(Kind.ALLTOALL, tensors, grouped, *where)[:-1]
    if len(splits) != len(tensors):
        raise invalid(f"there are {len(tensors)} tensors, but splits for {len(splits)}")
    splits = [tf.convert_to_tensor(each) for each in splits]
    if wrong := [each for each in splits if not each.dtype.is_integer or each.shape.rank not in (1, None)]:
        raise TypeError(f"splits must be a sequence of integers, not {wrong[0]!r}")
    if not tensors:
        return []
    table = tf.stack([tf.cast(each, tf.int64) for each in splits])
    *results, rows = collective(Kind.ALLTOALL, tensors, grouped, *where, splits=table)
    return [(each, tf.cast(rows[i], splits[i].dtype)) for i, each in enumerate(results)]


@entry_point
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[i]` rows to member i, or equal parts. With `splits`, also return the rows received."""
    listed = None if splits is None else [splits]
    return _exchange([tensor], listed, False, name, process_set, ignore_name_scope)[0]


@entry_point
def grouped_alltoall(
    tensors: Iterable[Any],
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """`alltoall` of each tensor. `splits` holds the splits of each."""
    listed = None if splits is None else tf.unstack(splits) if tf.is_tensor(splits) else list(splits)
    return _exchange(adapter.tensor_list(tensors), listed, True, name, process_set, ignore_name_scope)


@entry_point
def join() -> Any:
    """Add zeros to the others' allreduces until all ranks have joined, and return the last rank to join."""
    return tf.constant(adapter.join()) if tf.executing_eagerly() else _operations.join()


@entry_point
def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """The size of a process set, as it is when the operation runs."""
    return rank_info(_definitions.SIZE, process_set_id, name)


@entry_point
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """Return 1 on a member and 0 elsewhere, -1 before `init()`, and -2 if no process set has the id."""
    return rank_info(_definitions.INCLUDED, process_set_id, name)


@entry_point
def rank_op(name: str | None = None) -> Any:
    """`rank()`, as it is when the operation runs."""
    return rank_info(_definitions.RANK, name=name)


@entry_point
def local_rank_op(name: str | None = None) -> Any:
    """`local_rank()`, as it is when the operation runs."""
    return rank_info(_definitions.LOCAL_RANK, name=name)


@entry_point
def local_size_op(name: str | None = None) -> Any:
    """`local_size()`, as it is when the operation runs."""
    return rank_info(_definitions.LOCAL_SIZE, name=name)
