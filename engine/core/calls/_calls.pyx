"""The collectives' entry points, which turn a call's arguments into a request and submit it.

Every fault that one rank can see by itself is raised here, before the other ranks hear of the request.
"""

from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._interface cimport (
    ALLGATHER, ALLREDUCE, ALLTOALL, BARRIER, BROADCAST, JOIN, REDUCESCATTER, Kind,
)
from engine.backends._reduction cimport AVERAGE, PRODUCT, SUM
from engine.backends._sync cimport wall_ns
from engine.backends._views cimport Axis, View, dense_layout, set_contiguous, set_strided
from engine.core.calls._handles cimport Handle, new_handle, recycle
from engine.core.calls._overlap cimport Span, check_tensors_are_apart, list_spans
from engine.core.calls._persistent cimport make_persistent, restart
from engine.core.calls._request cimport Tensor
from engine.core.calls._stream_order cimport mark_inputs, put_on_gpu
from engine.core.calls._validation cimport (
    check_factors, check_name, check_op, check_owner, check_root, check_tensor, split_rows, unknown_op,
    unknown_root,
)
from engine.core.execution._kernels cimport itemsize_of
from engine.core.negotiation._signature cimport (
    BY_OWNER, EVENLY, EXACT, ITSELF, TO_GATHER, TO_REDUCE, TO_SCATTER, TO_SEND, Head, encode_head,
    encode_tensor, form_of, rows_vary, scattered_rows, set_op,
)
from engine.core.tensors._layouts cimport Layout, check_writable, lengths_from
from engine.core.tensors._lists cimport describe_list
from engine.core.tensors._memory cimport prefer_huge_pages

import math
import operator

from engine.core.calls._error_messages import label
from engine.core.calls._reduce_ops import Sum, op_from
from engine.core.execution._kernels import DTYPES


BLOCKING, ASYNC, IN_PLACE, GROUPED = 0, <int>IS_ASYNC, <int>IS_IN_PLACE, <int>IS_GROUPED
UNLAUNCHED, FLAT, INTO = <int>IS_UNLAUNCHED, <int>IS_FLAT, <int>IS_INTO

cdef object global_set = None
cdef Port global_port = None
cdef object sum_op = Sum


cpdef allreduce(Arrays arrays, int flags, tensors, name, process_set, average, op, prescale, postscale):
    cdef Port port = port_of(process_set)
    if average is not None:
        op = op_from(op, average)
    cdef Head head
    set_reducing(&head, ALLREDUCE, op, prescale, postscale, ITSELF)
    return submit(port, arrays, flags, &head, tensors, name, None)


cpdef reducescatter(Arrays arrays, int flags, tensors, name, process_set, op, prescale, postscale):
    cdef Port port = port_of(process_set)
    cdef Head head
    set_reducing(&head, REDUCESCATTER, op, prescale, postscale, ITSELF)
    return submit(port, arrays, flags, &head, tensors, name, None)


cpdef allgather(Arrays arrays, int flags, tensors, name, process_set):
    cdef Head head = plain(ALLGATHER)
    return submit(port_of(process_set), arrays, flags, &head, tensors, name, None)


def allgather_evenly(arrays, int flags, tensors, name, process_set):
    """An allgather in which all ranks have the same number of rows, so no counts are exchanged."""
    cdef Head head = plain(ALLGATHER)
    head.purpose = EVENLY
    return submit(port_of(process_set), arrays, flags, &head, tensors, name, None)


def allgather_despite_joins(arrays, int flags, tensors, name, process_set):
    """An allgather that goes on while ranks have joined. Those contribute no rows."""
    cdef Head head = plain(ALLGATHER)
    head.op = SUM
    return submit(port_of(process_set), arrays, flags, &head, tensors, name, None)


cpdef alltoall(Arrays arrays, int flags, tensors, name, process_set, splits):
    cdef Head head = plain(ALLTOALL)
    return submit(port_of(process_set), arrays, flags, &head, tensors, name, splits)


cpdef broadcast(Arrays arrays, int flags, tensors, name, process_set, root_rank):
    cdef Port port = port_of(process_set)
    cdef Head head = plain(BROADCAST)
    head.root = checked_root(root_rank, process_set)
    return submit(port, arrays, flags, &head, tensors, name, None)


def reduce(arrays, int flags, tensors, name, process_set, root_rank, op, prescale, postscale):
    cdef Port port = port_of(process_set)
    cdef Head head
    set_reducing(&head, ALLREDUCE, op, prescale, postscale, TO_REDUCE)
    head.root = checked_root(root_rank, process_set)
    if not is_root(port, &head):
        flags = flags & ~<int>IS_IN_PLACE | IS_UNWANTED
    return submit(port, arrays, flags, &head, tensors, name, None)


def reduce_to_owners(arrays, int flags, tensors, name, process_set, owners, op, prescale, postscale):
    """Reduce each tensor to its owner, a rank within the set. Nothing is written on the other ranks."""
    cdef Port port = port_of(process_set)
    cdef Head head
    set_reducing(&head, ALLREDUCE, op, prescale, postscale, BY_OWNER)
    return submit(port, arrays, flags, &head, tensors, name, owners)


def broadcast_from_owners(arrays, int flags, tensors, name, process_set, owners):
    """Broadcast each tensor from its owner, a rank within the set."""
    cdef Head head = plain(BROADCAST)
    head.purpose = BY_OWNER
    return submit(port_of(process_set), arrays, flags, &head, tensors, name, owners)


def gather(arrays, int flags, tensors, name, process_set, root_rank):
    cdef Head head = plain(ALLTOALL)
    head.purpose, head.root = TO_GATHER, checked_root(root_rank, process_set)
    return submit(port_of(process_set), arrays, flags, &head, tensors, name, None)


def scatter(arrays, int flags, tensors, name, process_set, root_rank, splits):
    cdef Head head = plain(ALLTOALL)
    head.purpose, head.root = TO_SCATTER, checked_root(root_rank, process_set)
    return submit(port_of(process_set), arrays, flags, &head, tensors, name, splits)


def message(arrays, int flags, tensor, str name, Port pair, int sender):
    """Make the request for either end of a message. Pass the result to `launch`."""
    cdef Head head = plain(BROADCAST)
    head.purpose, head.root = TO_SEND, sender
    flags |= IS_UNLAUNCHED | IS_IN_PLACE | (IS_ONLY_READ if is_root(pair, &head) else 0)
    cdef Handle handle = submit(pair, arrays, flags, &head, tensor, name, None)
    handle.find_predecessor()  # a message that is refused must not use up its number
    return handle


def launch(Handle handle, int flags):
    return handle.launch(not flags & IS_ASYNC)


def barrier(process_set, int flags=0):
    cdef Head head = plain(BARRIER)
    return submit(port_of(process_set), None, flags, &head, None, None, None)


def join(Port port):
    """Returns a handle's number."""
    cdef Handle handle = Handle()
    handle.port = port
    handle.request.kind = JOIN
    handle.request.submitted_at = wall_ns()
    return handle.launch(False)


cpdef int checked_root(root_rank, process_set) except -1:
    cdef Port port = port_of(process_set)
    cdef int overflow
    if type(root_rank) is not int and not hasattr(root_rank, "__index__"):
        raise TypeError(f"root_rank must be an integer, not {type(root_rank).__name__}")
    cdef int64_t root = PyLong_AsLongLongAndOverflow(root_rank, &overflow)
    if overflow:
        raise ValueError(unknown_root(root_rank, port.ranks))
    check_root(root, port.members, NULL)
    return root


def set_global_port(process_set, Port port):
    """Say what the global set's `_port` has become, so that the usual call need not look it up."""
    global global_set, global_port
    global_set, global_port = process_set, port


cpdef inline Port port_of(process_set):
    return global_port if process_set is global_set and global_port is not None else look_up_port(process_set)


cdef Port look_up_port(process_set):
    try:
        port = process_set._port
    except AttributeError:
        raise TypeError(f"process_set must be a ProcessSet, not {type(process_set).__name__}") from None
    if port is None:
        raise process_set._why_unusable()
    return port


cdef inline Head plain(Kind kind) noexcept:
    return Head(kind, False, AVERAGE, False, 0, 1, 1, ITSELF, False, EXACT, 0)


cdef inline bint is_root(Port port, const Head* head) except -1:
    return port.ranks[port.rank] == head.root


cdef inline int set_reducing(Head* head, Kind kind, op, prescale, postscale, int purpose) except -1:
    head[0] = plain(kind)
    head.purpose = purpose
    if op is sum_op:
        head.op = SUM
    elif op is not None:
        read_op(head, op)
    if not (is_one(prescale) and is_one(postscale)):
        read_factors(head, prescale, postscale)
    return 0


cdef int read_op(Head* head, op) except -1:
    cdef int64_t number = -1
    cdef int overflow
    if type(op) is int or hasattr(op, "__index__") and not isinstance(op, bool):
        number = PyLong_AsLongLongAndOverflow(op, &overflow)
    set_op(head, number)
    if head.op > <int>PRODUCT:
        raise ValueError(unknown_op(op))
    return check_op(head, NULL) if number > <int>SUM else 0


cdef inline bint is_one(factor) noexcept:
    return type(factor) is float and PyFloat_AS_DOUBLE(factor) == 1


cdef int read_factors(Head* head, prescale, postscale) except -1:
    """Adding 0.0 gives -0.0 and 0.0 one signature."""
    head.prescale = as_real(prescale, "prescale_factor") + 0.0
    head.postscale = as_real(postscale, "postscale_factor") + 0.0
    return check_factors(head, NULL) if head.prescale != 1 or head.postscale != 1 else 0


cdef double as_real(given, str name) except? -1:
    try:
        return given
    except TypeError:
        raise TypeError(f"{name} must be a real number, not {type(given).__name__}") from None


cdef object submit(Port port, Arrays arrays, int flags, Head* head, tensors, name, splits):
    """`splits` is what a tensor needs beside its array: an alltoall's splits, or its owner."""
    cdef bint may_persist = flags & ~<int>IS_ASYNC == IS_IN_PLACE and head.purpose == ITSELF
    cdef Handle handle = None
    if may_persist and type(name) is str:
        handle = restart(port, arrays, head, tensors, <str>name)
    if handle is None:
        handle = make_handle(port, arrays, flags, head, tensors, name, splits)
        if may_persist:
            make_persistent(handle)
    if flags & (IS_ASYNC | IS_UNLAUNCHED):
        handle.hold_memory()
    if flags & IS_UNLAUNCHED:
        return handle
    result = handle.launch(not flags & IS_ASYNC)
    if not flags & IS_ASYNC:
        recycle(handle)
    return result


cdef Handle make_handle(Port port, Arrays arrays, int flags, Head* head, tensors, name, splits):
    cdef Handle handle = new_handle()
    handle.port = port
    handle.arrays = arrays
    handle.grouped = head.grouped = flags & IS_GROUPED != 0
    handle.without_splits = flags & IS_WITHOUT_SPLITS
    handle.request.kind = <Kind>head.kind
    handle.request.in_place = flags & IS_IN_PLACE
    handle.request.writes_inputs = flags & (IS_IN_PLACE | IS_ONLY_READ) == IS_IN_PLACE
    if name is not None:
        set_name(handle, name)
    encode_head(&handle.request.signature, head)
    try:
        if handle.grouped:
            add_group(handle, head, flags, tensors, splits)
        elif head.kind != <int>BARRIER:
            handle.request.tensors.emplace_back()
            handle.output = add_tensor(handle, &handle.request.tensors[0], head, flags, tensors, splits)
        if handle.request.on_gpu:
            mark_inputs(&handle.request, port.comm.gpus)
    except (TypeError, ValueError) as error:
        error.args = (f"{label(head.kind, handle.grouped, name, head.purpose)}: {error}",)
        raise
    return handle


cdef int set_name(Handle handle, name) except -1:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string or None, not {type(name).__name__}")
    cdef Py_ssize_t length
    cdef const char* encoded = PyUnicode_AsUTF8AndSize(name, &length)
    check_name(encoded, length, NULL)
    if length:  # as in Horovod, an empty name is none
        handle.name = name if type(name) is str else encoded[:length].decode()
        handle.request.key.push_back(form_of(handle.request.kind, handle.grouped))
        handle.request.key.append(encoded, length)
    return 0


cdef int add_group(Handle handle, const Head* head, int flags, tensors, splits) except -1:
    if hasattr(tensors, "shape") or not hasattr(tensors, "__iter__"):
        raise TypeError(f"expected a sequence of tensors, not {type(tensors).__name__}")
    cdef list members = list(tensors)
    cdef list member_splits = [None] * len(members) if splits is None else list(splits)
    if len(member_splits) != len(members):
        raise ValueError(f"there are {len(members)} tensors, but splits for {len(member_splits)}")
    cdef vector[Span] spans
    cdef Tensor* tensor
    cdef Py_ssize_t i
    handle.output = []
    handle.request.tensors.resize(len(members))
    for i in range(len(members)):
        tensor = &handle.request.tensors[i]
        handle.output.append(add_tensor(handle, tensor, head, flags, members[i], member_splits[i]))
    cdef bint gives_shared_bytes_one_value = head.kind == <int>BROADCAST and head.purpose != BY_OWNER
    if flags & (IS_IN_PLACE | IS_INTO) and not gives_shared_bytes_one_value:
        list_spans(&handle.request, &spans)
        check_tensors_are_apart(&spans)
    return 0


cdef object add_tensor(Handle handle, Tensor* tensor, const Head* head, int flags, array, splits):
    """Returns the tensor's part of `handle.output`."""
    cdef Layout layout
    cdef bint is_written = handle.request.writes_inputs
    output = None
    if flags & IS_INTO:
        array, output = array
    if flags & IS_INTO and type(array) is list:
        describe_list(handle, array, False, &layout, &tensor.inputs)
    else:
        handle.describe(array, is_written, &layout)
    check_tensor(head, layout.dtype, 1 if flags & IS_FLAT else layout.ndim, NULL)
    set_view(&tensor.input, &layout)
    if is_written and (layout.read_only or not tensor.input.axes.empty()):
        check_writable(&layout)
    if layout.device_type:
        if handle.port.progress.halted:  # as in a forked child, which must leave the driver alone
            raise handle.port.progress.error()
        stream = handle.arrays.stream(array, layout.device_number)
        put_on_gpu(&handle.request, tensor, handle.port.comm.gpus, &layout, stream)
    if flags & IS_FLAT:
        layout.ndim, layout.axes[0] = 1, Axis(tensor.input.bytes // tensor.input.itemsize, 0)
    elif flags & IS_IN_PLACE and not tensor.input.axes.empty():
        tensor.layout = dense_layout(tensor.input.itemsize, layout.axes, layout.ndim)
        if tensor.layout:
            set_contiguous(&tensor.output, layout.data, tensor.input.bytes, tensor.input.itemsize)
    cdef int owner = 0
    if head.purpose == BY_OWNER:
        check_owner(splits, handle.port.size, NULL)
        owner = splits
    encode_tensor(
        &handle.request.signature, layout.dtype, tensor.device_index, tensor.layout, owner, layout.axes,
        layout.ndim,
    )
    if flags & IS_IN_PLACE:
        return array

    # From here on, the layout's lengths are the result's, except where rows vary.
    if rows_vary(head.kind):
        set_rows_sent(tensor, handle.port, head, layout.axes[0].length, splits)
    elif head.kind == <int>REDUCESCATTER:
        layout.axes[0].length = scattered_rows(layout.axes[0].length, handle.port.rank, handle.port.size)
    if output is not None:
        return take_output(handle, tensor, output, &layout, not rows_vary(head.kind))
    if rows_vary(head.kind):
        return array, <int>layout.dtype, lengths_from(&layout, 1)
    if flags & IS_UNWANTED:
        set_contiguous(&tensor.output, NULL, tensor.input.bytes, tensor.input.itemsize)
        return None
    output = handle.arrays.make(array, layout.dtype, lengths_from(&layout, 0))
    handle.describe(output, True, &layout)
    set_view(&tensor.output, &layout)
    if not tensor.device_index:
        prefer_huge_pages(tensor.output.data, tensor.output.bytes)
    return output


cdef object take_output(Handle handle, Tensor* tensor, output, const Layout* given, bint is_sized):
    """If `is_sized`, the result has the lengths that are given."""
    cdef Layout layout
    if type(output) is list:
        describe_list(handle, output, True, &layout, &tensor.outputs)
    else:
        handle.describe(output, True, &layout)
    check_writable(&layout)
    set_view(&tensor.output, &layout)
    if layout.dtype != given.dtype:
        raise ValueError(
            f"the output is {DTYPES[<int>layout.dtype]}, but the input {DTYPES[<int>given.dtype]}"
        )
    cdef bint on_another_gpu = layout.device_type and layout.device_number != given.device_number
    if layout.device_type != given.device_type or on_another_gpu:
        raise ValueError("the output is not on the input's device")
    elements = tensor.output.bytes // tensor.output.itemsize
    if is_sized and elements != (expected := math.prod(lengths_from(given, 0))):
        raise ValueError(f"the output has {elements} elements, but the result has {expected}")
    tensor.has_output = True
    return output


cdef int set_rows_sent(Tensor* tensor, Port port, const Head* head, int64_t rows, splits) except -1:
    cdef vector[int64_t] counts
    tensor.rows.reserve(port.size)
    if head.kind == <int>ALLGATHER:
        tensor.rows.push_back(rows)
    elif head.purpose == TO_GATHER:
        tensor.rows = [rows if rank == head.root else 0 for rank in port.ranks]
    elif head.purpose == TO_SCATTER and not is_root(port, head):
        tensor.rows.assign(port.size, 0)
    elif splits is None:
        split_rows(rows, NULL, port.size, &tensor.rows, NULL)
    else:
        counts = read_splits(splits)
        split_rows(rows, &counts, port.size, &tensor.rows, NULL)
    return 0


cdef inline int set_view(View* view, const Layout* layout) except -1:
    return set_strided(view, layout.data, itemsize_of(layout.dtype), layout.axes, layout.ndim)


cdef vector[int64_t] read_splits(splits) except *:
    try:
        return list(map(operator.index, splits.tolist() if hasattr(splits, "tolist") else splits))
    except TypeError:
        raise TypeError(f"splits must be a sequence of integers, not {splits!r}") from None
    except OverflowError:
        raise ValueError(f"splits {splits!r} has an entry that does not fit in 64 bits") from None
