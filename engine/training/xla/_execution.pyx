"""Carrying out a custom call on the thread on which XLA runs the program."""

from libc.stdint cimport int32_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from engine.backends._gpu cimport Gpu
from engine.backends._interface cimport ALLREDUCE, ALLTOALL
from engine.backends._reduction cimport INT32, MAX, DType
from engine.core.calls._graph_calls cimport (
    accept, add_input, finish, raise_interruption_later, run_for_xla, set_output,
)
from engine.core.calls._graph_errors cimport attempt, fail, label_of
from engine.core.calls._graph_request cimport BAD_ARGUMENT, INTERRUPTED, MISMATCH, NO_FAULT, NO_MEMORY, Call
from engine.core.calls._set_registry cimport SetEntry, ask
from engine.core.execution._gpus cimport current_gpu
from engine.core.execution._kernels cimport itemsize_of
from engine.core.negotiation._signature cimport rows_vary, set_op
from engine.training.xla._descriptor cimport AGREEMENT, COLLECTIVE, RANK_INFO, Fields, notes_of
from engine.training.xla._ffi cimport (
    FAILED_PRECONDITION, INVALID_ARGUMENT, OK, OUT_OF_RANGE, RESOURCE_EXHAUSTED, UNKNOWN, Buffer,
)

import numpy

from engine.core.execution._kernels import DTYPES
from engine.training.xla import _checks


cdef enum:
    XLA_DTYPES = 64

cdef vector[int] dtypes = [-1] * XLA_DTYPES  # ours, by XLA's number
for dtype, number in {
    "bool": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint8": 6, "uint16": 7, "uint32": 8,
    "uint64": 9, "float16": 10, "float32": 11, "float64": 12, "complex64": 15, "bfloat16": 16,
    "complex128": 18, "float8_e5m2": 19, "float8_e4m3fn": 20, "float8_e4m3b11fnuz": 23,
    "float8_e5m2fnuz": 24, "float8_e4m3fnuz": 25, "float8_e4m3": 28, "float8_e3m4": 29, "float8_e8m0fnu": 33,
}.items():
    dtypes[<int>number] = DTYPES.index(dtype)


cdef void execute(Run* run) noexcept nogil:
    cdef Call* call = new Call()
    cdef int64_t action = run.descriptor.fields.action
    call.context = run
    call.process_set_id = run.descriptor.fields.process_set_id
    call.name = run.descriptor.name
    run.status = OK
    if not has_its_buffers(run):
        call.fault = BAD_ARGUMENT
        call.message.assign(b"a custom call of the engine lacks a tensor, or has one of an unsupported dtype")
    elif action == <int>COLLECTIVE:
        run_collective(call, run)
    elif action == <int>AGREEMENT:
        require_agreement(call, run)
    elif action == <int>RANK_INFO:
        attempt(write_rank_info, call, fail)
    else:
        attempt(check_replicas, call, fail)
    if call.fault != NO_FAULT:
        report(call, run)
    if call.fault == INTERRUPTED:
        raise_interruption_later()
    finish(call)


cdef bint has_its_buffers(const Run* run) noexcept nogil:
    cdef const Fields* fields = &run.descriptor.fields
    cdef int dtype
    cdef bint is_collective = fields.action == <int>COLLECTIVE
    cdef int64_t index, results = fields.tensors if is_collective else fields.action == <int>RANK_INFO
    if not is_collective <= fields.tensors <= run.operands.count or run.results.count < results:
        return False
    for index in range(fields.tensors):
        dtype = run.operands.items[index].dtype
        if not 0 <= dtype < XLA_DTYPES or dtypes[dtype] < 0:
            return False
    return True


cdef int64_t bytes_of(const Buffer* buffer) noexcept nogil:
    cdef int64_t i, bytes = itemsize_of(<DType>dtypes[buffer.dtype])
    for i in range(buffer.ndim):
        bytes *= buffer.shape[i]
    return bytes


cdef void run_collective(Call* call, Run* run) noexcept nogil:
    cdef const Fields* fields = &run.descriptor.fields
    cdef const Buffer* buffer
    cdef int64_t index
    call.head.kind, call.head.grouped = fields.kind, fields.grouped
    set_op(&call.head, fields.op)
    call.head.prescale, call.head.postscale = fields.prescale, fields.postscale
    call.head.root, call.head.structure = fields.root, fields.structure
    call.device_type, call.stream = run.device_type, run.stream
    if fields.kind == <int>ALLTOALL:
        call.has_splits, call.splits = not run.descriptor.sent.empty(), run.descriptor.sent
    elif not rows_vary(fields.kind):
        call.owners = run.descriptor.sent
    for index in range(fields.tensors):
        buffer = run.operands.items[index]
        add_input(call, <DType>dtypes[buffer.dtype], buffer.shape, buffer.ndim, buffer.data)
    if not accept(call):
        return
    if not fits_the_process_set(call, run):
        with gil:
            fail(call, _checks.stale_program(label_of(call), (<SetEntry>call.entry).ranks))
        return
    for index in range(fields.tensors):
        buffer = run.results.items[index]
        set_output(call, index, buffer.data, bytes_of(buffer))
        call.request.tensors[index].has_output = rows_vary(fields.kind)
    run_for_xla(call)
    if call.fault == NO_FAULT and rows_vary(fields.kind):
        require_expected_rows(call, run)


cdef bint fits_the_process_set(const Call* call, const Run* run) noexcept nogil:
    """Whether the ranks are those from which the program's shapes and constants were computed."""
    cdef const vector[int]* ranks = &(<SetEntry>call.entry).ranks
    cdef size_t i, size = run.descriptor.ranks.size()
    if size and (size != ranks.size() or run.descriptor.fields.position != (<SetEntry>call.entry).port.rank):
        return False
    for i in range(size):
        if ranks[0][i] != run.descriptor.ranks[i]:
            return False
    return True


cdef void require_expected_rows(Call* call, Run* run) noexcept nogil:
    """Without `received`, the program expects the same number of rows from every rank."""
    cdef size_t index, i, size = (<SetEntry>call.entry).ranks.size()
    cdef vector[int64_t] expected
    for index in range(call.request.tensors.size()):
        expected.assign(size, run.results.items[index].shape[0] // <int64_t>size)
        if run.descriptor.received.size() >= (index + 1) * size:
            for i in range(size):
                expected[i] = run.descriptor.received[index * size + i]
        if call.request.tensors[index].rows != expected:
            run.status = OUT_OF_RANGE
            with gil:
                rows = call.request.tensors[index].rows
                fail(call, _checks.unexpected_rows(label_of(call), call.head.kind, index, rows, expected))
            return


cdef void require_agreement(Call* call, Run* run) noexcept nogil:
    cdef vector[int32_t] own, highest
    cdef int64_t entry, length = run.descriptor.sent.size()
    for entry in run.descriptor.sent:
        own.push_back(entry)
    highest = own
    call.head.kind, call.head.op = ALLREDUCE, MAX
    call.head.prescale = call.head.postscale = 1
    add_input(call, INT32, &length, 1, <char*>highest.data())
    if not accept(call):
        return
    set_output(call, 0, <char*>highest.data(), length * sizeof(int32_t))
    run_for_xla(call)
    if call.fault == NO_FAULT and highest != own:
        with gil:
            fail(call, _checks.disagreement(call.name.decode(), own, highest, notes_of(&run.descriptor)))


cdef int write_rank_info(Call* call) except -1 nogil:
    cdef Run* run = <Run*>call.context
    cdef char* target = run.results.items[0].data
    cdef int answer = 0
    if not ask(call.process_set_id, run.descriptor.fields.kind, &answer, &call.message):
        call.fault = BAD_ARGUMENT
    elif run.device_type:
        (<Gpu>current_gpu(run.device_type)).transfer(
            target, <char*>&answer, sizeof(answer), <void*>run.stream, False
        )
    else:
        memcpy(target, &answer, sizeof(answer))
    return 0


cdef int check_replicas(Call* call) except -1 nogil:
    cdef Run* run = <Run*>call.context
    with gil:
        check = _checks.replica_check(call.name.decode(), call.process_set_id, notes_of(&run.descriptor))
        if check.count_step():
            check.compare(zip(notes_of(&run.descriptor)["paths"], host_copies(<size_t>run)))
    return 0


def host_copies(size_t address):
    """Yield the bytes of each operand of the `Run` at that address."""
    cdef Run* run = <Run*>address
    cdef const Buffer* buffer
    for index in range(run.descriptor.fields.tensors):
        buffer = run.operands.items[index]
        copy = bytearray(bytes_of(buffer))
        copy_to_host(run, copy, buffer)
        yield numpy.frombuffer(copy, numpy.uint8)


cdef int copy_to_host(Run* run, char* target, const Buffer* buffer) except -1:
    with nogil:
        if run.device_type:
            (<Gpu>current_gpu(run.device_type)).transfer(
                target, buffer.data, bytes_of(buffer), <void*>run.stream, True
            )
        elif bytes_of(buffer):
            memcpy(target, buffer.data, bytes_of(buffer))
    return 0


cdef void report(Call* call, Run* run) noexcept nogil:
    if run.status == OK:
        run.status = (
            INVALID_ARGUMENT if call.fault == BAD_ARGUMENT else FAILED_PRECONDITION if call.fault == MISMATCH
            else RESOURCE_EXHAUSTED if call.fault == NO_MEMORY else UNKNOWN
        )
    run.message = call.message
    with gil:
        message = _checks.with_paths(call.message.decode(errors="replace"), notes_of(&run.descriptor))
        run.message = message.encode()
