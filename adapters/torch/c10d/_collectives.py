"""torch.distributed's collectives as the engine's requests. Ranks agree on element counts, not on shapes.

Each function returns the call's result or handle, and an optional function that post-processes the result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from engine.torch._aliasing import may_overlap
from engine.torch.c10d._ordering import copy_of, wait_for_users
from engine.torch.c10d._tensors import TENSORS
from engine.training.adapter import Average, Max, Min, MismatchError, ProcessSet, Product, Sum, calls

Started = tuple[Any, Callable[[Any], None] | None]
_IN_PLACE, _INTO = calls.FLAT | calls.IN_PLACE, calls.FLAT | calls.INTO
_INTO_GROUP = _INTO | calls.GROUPED
_OPS = {"SUM": Sum, "AVG": Average, "PRODUCT": Product, "MIN": Min, "MAX": Max, "PREMUL_SUM": Sum}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_NAMES = {value.value: name for name, value in ReduceOp.RedOpType.__members__.items()}
UNSCALED_OPS = {value: _OPS[name] for value, name in _NAMES.items() if name in _OPS and name != "PREMUL_SUM"}


def op_name(op: Any) -> str:
    return _NAMES[getattr(op, "op", op).value]


def _reduction(op: Any, name: str = "") -> tuple[int, float, float]:
    """Return the engine's op, prescale factor and postscale factor for a ReduceOp."""
    if (name := name or op_name(op)) not in _OPS:
        raise ValueError(f"ReduceOp.{name} is supported by all_reduce and reduce only")
    return _OPS[name], float(op.__getstate__()[1]) if name == "PREMUL_SUM" else 1, 1


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
        raise ValueError(f"the tensors of a list must have one dtype, not {sorted(map(str, dtypes))}")
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _sizes(tensors: Sequence[Tensor], members: ProcessSet) -> list[int]:
    if len(tensors) != len(members.ranks):
        raise ValueError(
            f"the list has {len(tensors)} tensors, and needs one for each of {len(members.ranks)} ranks"
        )
    return [tensor.numel() for tensor in tensors]


def _pair(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the inputs and outputs, with a copy of each input that may overlap an output.

    The copy is needed because the engine reads and writes the tensors of a list directly.
    """
    written = {tensor.untyped_storage().data_ptr() for tensor in outputs}
    read = [copy_of(each) if each.untyped_storage().data_ptr() in written else each for each in inputs]
    return read, list(outputs)


def _check_received(call: str, members: ProcessSet, expected: Sequence[int], received: Sequence[int]) -> None:
    for rank, room, count in zip(members.ranks, expected, received, strict=True):
        if room != count:
            raise MismatchError(f"{call}: rank {rank} sent {count} elements, but this rank expected {room}")


def _spread(flat: Tensor, outputs: Sequence[Tensor]) -> None:
    for output, part in zip(outputs, flat.split([each.numel() for each in outputs]), strict=True):
        output.detach().copy_(part.view(output.shape))


def all_reduce(flags: int, members: ProcessSet, tensors: Sequence[Tensor], op: Any) -> Started:
    if (name := op_name(op)) in _BITWISE:
        return _reduce_bits(flags, members, tensors, op, True)
    given, flags = (tensors[0], flags) if len(tensors) == 1 else (tensors, flags | calls.GROUPED)
    code, prescale, postscale = _reduction(op, name)
    flags |= _IN_PLACE
    return calls.allreduce(TENSORS, flags, given, None, members, None, code, prescale, postscale), None


def reduce(flags: int, members: ProcessSet, tensor: Tensor, op: Any, root: int, is_root: bool) -> Started:
    if op_name(op) in _BITWISE:
        return _reduce_bits(flags, members, [tensor], op, is_root)
    return calls.reduce(TENSORS, flags | _IN_PLACE, tensor, None, members, root, *_reduction(op)), None


def _reduce_bits(
    flags: int, members: ProcessSet, tensors: Sequence[Tensor], op: Any, is_wanted: bool
) -> Started:
    """Gather all values and combine them on each rank, because the engine has no bitwise kernels."""
    wait_for_users(tensors)
    own = _joined(tensors)
    if own.is_floating_point() or own.is_complex():
        raise ValueError(f"ReduceOp.{op_name(op)} is not defined on {own.dtype}")

    def conclude(rows: Tensor) -> None:
        if is_wanted:
            _spread(functools.reduce(_BITWISE[op_name(op)], rows), tensors)

    return calls.allgather(TENSORS, flags, own[None], None, members), conclude


def broadcast(flags: int, members: ProcessSet, tensor: Tensor, root: int) -> Started:
    return calls.broadcast(TENSORS, flags | _IN_PLACE, tensor, None, members, root), None


def all_gather(
    flags: int, members: ProcessSet, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]
) -> Started:
    """`outputs[rank][i]` receives that rank's `inputs[i]`."""
    _sizes([each[0] for each in outputs], members)
    expected = [sum(tensor.numel() for tensor in each) for each in outputs]
    pair = _pair(inputs, [tensor for each in outputs for tensor in each])
    call = calls.allgather_evenly if len(set(expected)) == 1 else calls.allgather
    started = call(TENSORS, flags | _INTO, pair, None, members)
    return started, functools.partial(_check_received, "all_gather", members, expected)


def all_gather_single(
    flags: int, members: ProcessSet, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Started:
    pairs = []
    for given, output in zip(inputs, outputs, strict=True):
        _check_is_multiple("all_gather", "output", output, given, len(members.ranks))
        pairs.append((copy_of(given) if _is_misplaced(given, output, members) else given, output))
    return calls.allgather_evenly(TENSORS, flags | _INTO_GROUP, pairs, None, members), None


def _is_misplaced(part: Tensor, whole: Tensor, members: ProcessSet) -> bool:
    """Whether the two overlap, and the part is not this rank's own, as it is in a call in place."""
    is_own = part.data_ptr() == whole.data_ptr() + (members.rank() or 0) * part.nbytes
    return not (is_own and part.is_contiguous() and whole.is_contiguous()) and may_overlap(part, whole)


def _check_is_multiple(call: str, role: str, whole: Tensor, part: Tensor, size: int) -> None:
    if whole.numel() != size * part.numel():
        raise ValueError(
            f"{call}: the {role} has {whole.numel()} elements, "
            f"and needs {part.numel()} for each of {size} ranks"
        )


def reduce_scatter(
    flags: int, members: ProcessSet, output: Tensor, inputs: Sequence[Tensor], op: Any, own: int
) -> Started:
    """Uneven parts are padded to one size, which is safe because the reduction is element-wise."""
    sizes = _sizes(inputs, members)
    if output.numel() != sizes[own]:
        raise ValueError(
            f"reduce_scatter: the output has {output.numel()} elements, but its input {sizes[own]}"
        )
    read, written = _pair(inputs, [output])
    padded = [part for each, size in zip(read, sizes, strict=True) for part in (each, max(sizes) - size)]
    pairs = [(padded, [*written, max(sizes) - sizes[own]])]
    flags |= _INTO_GROUP  # the tensor form is grouped too, and the ranks may use different forms
    return calls.reducescatter(TENSORS, flags, pairs, None, members, *_reduction(op)), None


def reduce_scatter_single(
    flags: int, members: ProcessSet, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Any
) -> Started:
    pairs = []
    for given, output in zip(inputs, outputs, strict=True):
        _check_is_multiple("reduce_scatter", "input", given, output, len(members.ranks))
        pairs.append((copy_of(given) if _is_misplaced(output, given, members) else given, output))
    flags |= _INTO_GROUP
    return calls.reducescatter(TENSORS, flags, pairs, None, members, *_reduction(op)), None


def all_to_all(
    flags: int, members: ProcessSet, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Started:
    sent, expected = _sizes(inputs, members), _sizes(outputs, members)
    started = calls.alltoall(TENSORS, flags | _INTO, _pair(inputs, outputs), None, members, sent)
    return started, functools.partial(_check_received, "all_to_all", members, expected)


def all_to_all_single(
    flags: int,
    members: ProcessSet,
    output: Tensor,
    given: Tensor,
    received: Sequence[int],
    sent: Sequence[int],
) -> Started:
    size = len(members.ranks)
    expected, counts = _elements(output, received, size), _elements(given, sent, size)
    if may_overlap(given, output):  # what arrives could overwrite what has yet to be sent
        given = copy_of(given)
    started = calls.alltoall(TENSORS, flags | _INTO, (given, output), None, members, counts)
    return started, functools.partial(_check_received, "all_to_all", members, expected)


def _elements(tensor: Tensor, splits: Sequence[int], size: int) -> list[int]:
    rows = len(tensor)
    splits = [int(each) for each in splits] or [rows // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise ValueError(f"all_to_all: {rows} rows cannot be split among {size} ranks as {splits}")
    return [each * (tensor.numel() // max(rows, 1)) for each in splits]


def gather(flags: int, members: ProcessSet, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Started:
    """`outputs` is empty on all ranks but the root."""
    expected = _sizes(outputs, members) if outputs else [0] * len(members.ranks)
    pair = _pair([tensor], outputs) if outputs else (tensor, tensor.new_empty(0))
    started = calls.gather(TENSORS, flags | _INTO, pair, None, members, root)
    return started, functools.partial(_check_received, "gather", members, expected)


def scatter(flags: int, members: ProcessSet, output: Tensor, inputs: Sequence[Tensor], root: int) -> Started:
    """`inputs` is empty on all ranks but the root."""
    sent = _sizes(inputs, members) if inputs else None
    pair = _pair(inputs, [output]) if inputs else (output.new_empty(0), output)
    expected = [output.numel() * (rank == root) for rank in members.ranks]
    started = calls.scatter(TENSORS, flags | _INTO, pair, None, members, root, sent)
    return started, functools.partial(_check_received, "scatter", members, expected)
