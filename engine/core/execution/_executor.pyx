"""Carrying out a plan: running an operation for each batch, and completing the requests."""

cimport cython

from engine.backends._gpu cimport NO_FAULT, GpuBackend, GpuEvent, shared
from engine.backends._interface cimport ALLREDUCE, ALLTOALL, BROADCAST, DONE, MOVED, REDUCESCATTER, Operation
from engine.backends._reduction cimport ADASUM, Operands, ReduceOp, apply_reduction
from engine.backends._segment_lists cimport Contributions, copy_range, reduce_range, write_range
from engine.backends._sync cimport release
from engine.backends._views cimport View
from engine.core.execution._fusion cimport Part, fuse
from engine.core.execution._kernels cimport make_reduction
from engine.core.execution._operations cimport (
    extent_of, lay_out, lay_out_counted, lay_out_counts, lay_out_next_owner,
)
from engine.core.monitoring._recorder cimport FINISHED, count_batch
from engine.core.negotiation._signature cimport ITSELF, Head, Signature, hides_rows, rows_vary


@cython.final
cdef class Executor:
    def __cinit__(self, Adasum adasum, Gpus gpus, list ranks, settings, int simd_level):
        self.backend = adasum.inner
        self.adasum = adasum
        self.gpus = gpus
        self.recorder = Recorder()
        self.builder = OperationBuilder(self.backend, gpus, self.recorder, ranks, simd_level)
        self.fusion_threshold = settings.fusion_threshold
        self.deterministic = settings.deterministic
        self.payloads.resize(self.backend.size)

    cdef int begin(
        self, const Plan* plan, vector[Request*]* requests, const Announcement* announcements
    ) except -1 nogil:
        cdef Request* request
        cdef size_t step
        self.requests = self.builder.requests = requests
        if plan.is_eager and allreduce_payloads(self, plan, announcements):
            return complete(self, 0)
        self.plan = self.builder.plan = plan
        for step in range(plan.steps.size()):
            request = requests[0][step]
            if request != NULL:
                request.unfinished = request.tensors.size()
                if plan.steps[step].refusal.get() != NULL:
                    request.refusal = plan.steps[step].refusal
                    complete(self, step)
        self.batch_count = fuse(plan, self.fusion_threshold, self.deterministic, &self.batches)
        self.batch_index = 0
        if plan.is_eager:
            if not use_payloads(self, &self.batches[0], announcements):
                self.counting = False
                self.operations += 1
                return start_operation(self, &self.batches[0])
            self.batch_count = 0
        return start_batch(self)

    cdef int advance(self) except -1 nogil:
        cdef int status = (<Backend>self.carrier).advance()
        if status != <int>DONE:
            return status
        cdef Batch* batch = &self.batches[self.batch_index]
        cdef Request* request
        cdef Part part
        if self.counting:
            self.counting = False
            lay_out_counted(self.builder, batch)
            start_operation(self, batch)
            return MOVED
        if not self.builder.later_owners.empty():
            lay_out_next_owner(self.builder, batch)
            start_operation(self, batch)
            return MOVED
        for part in batch.parts:
            request = self.requests[0][part.step]
            if request != NULL:
                if self.gpu != NULL:
                    note_launch(request, part, <GpuBackend>self.gpu)
                request.unfinished -= 1
                if request.unfinished == 0:
                    complete(self, part.step)
        self.gpu = NULL
        self.batch_index += 1
        start_batch(self)
        return MOVED


cdef inline void note_launch(Request* request, Part part, GpuBackend gpu) noexcept nogil:
    if gpu.fault == NO_FAULT:
        request.tensors[part.tensor].done = shared(gpu.latest())
    else:
        request.capture_fault = gpu.fault


cdef inline int complete(Executor self, size_t index) except -1 nogil:
    if self.recorder.tracing:
        self.recorder.trace(FINISHED, self.requests[0][index])
    if self.requests[0][index].on_over != NULL:
        self.to_call_back.push_back(self.requests[0][index])
    release[int](&self.requests[0][index].done, 1)  # from here on its handle may free it
    self.requests[0][index] = NULL
    self.completed += 1
    return 0


cdef int start_batch(Executor self) except -1 nogil:
    cdef size_t index
    if self.batch_index == self.batch_count:
        for index in range(self.requests.size()):  # barriers, joins, and whatever else had no batch
            if self.requests[0][index] != NULL:
                complete(self, index)
        self.plan = NULL
        return 0
    cdef Batch* batch = &self.batches[self.batch_index]
    self.counting = hides_rows(&batch.head)
    if self.counting:
        lay_out_counts(self.builder, batch)
    else:
        lay_out(self.builder, batch)
    if not rows_vary(batch.head.kind):
        count_batch(self.recorder, batch.parts.size(), batch.bytes)
    self.operations += 1
    return start_operation(self, batch)


cdef int start_operation(Executor self, Batch* batch) except -1 nogil:
    if batch.device_index and not self.counting:
        self.carrier = self.gpu = self.gpus.backend(batch.device_index)
        follow_inputs(self, batch)
    else:
        self.carrier = <PyObject*>self.adasum if batch.head.op == <int>ADASUM else <PyObject*>self.backend
    return (<Backend>self.carrier).start(&self.builder.operation)


cdef int follow_inputs(Executor self, Batch* batch) except -1 nogil:
    """Make the GPU back end's stream wait until the batch's inputs have been computed."""
    cdef GpuEvent* followed = NULL
    cdef bint awaited = False
    cdef int64_t earliest = 0
    cdef Request* request
    cdef Part part
    for part in batch.parts:
        request = self.requests[0][part.step]
        if request != NULL:
            awaited |= request.awaited
            earliest = min(earliest or request.tick, request.tick)
            if request.tensors[part.tensor].ready != NULL and request.tensors[part.tensor].ready != followed:
                followed = request.tensors[part.tensor].ready
                (<GpuBackend>self.gpu).wait_for_event(followed)
    (<GpuBackend>self.gpu).awaited = awaited
    (<GpuBackend>self.gpu).captured = batch.head.captured
    (<GpuBackend>self.gpu).submitted_at = earliest
    return 0


# The payloads of announcements, which `_payload.pxd` describes

cdef inline int allreduce_payloads(
    Executor self, const Plan* plan, const Announcement* announcements
) except -1 nogil:
    """If the plan is an allreduce with a contiguous result, carry it out, and return True.

    The payloads are all its inputs, so it needs neither a batch nor segment lists.
    """
    cdef const Signature* signature = plan.steps[0].signature.get()
    cdef const Head* head = &signature.head
    cdef Request* request = self.requests[0][0]
    if head.kind != <int>ALLREDUCE or head.purpose != ITSELF or request == NULL:
        return False
    cdef const View* result = &request.tensors[0].input if request.in_place else &request.tensors[0].output
    if request.tensors[0].layout:
        result = &request.tensors[0].output
    if not result.axes.empty() or result.data == NULL:
        return False
    cdef int size = self.backend.size, rank
    for rank in range(size):
        if announcements[rank].header.payload_bytes != result.bytes:
            wrong_payload(self, rank)
        self.payloads[rank] = announcements[rank].payload
    apply_reduction(
        make_reduction(
            self.builder.simd_level, signature.tensors[0].dtype, <ReduceOp>head.op, head.prescale,
            head.postscale, size,
        ),
        Operands(result.data, self.payloads.data(), size, result.bytes, NULL, NULL),
    )
    count_batch(self.recorder, 1, result.bytes)
    return True


cdef int use_payloads(Executor self, Batch* batch, const Announcement* announcements) except -1 nogil:
    """Lay out the operation, and carry it out if the payloads have its data. Return whether they do."""
    cdef Operation* op = &self.builder.operation
    cdef int size = self.backend.size, own = self.backend.rank, rank
    if rows_vary(batch.head.kind):
        return use_counted_payloads(self, batch, announcements)
    count_batch(self.recorder, 1, batch.bytes)
    cdef int64_t start = 0
    cdef bint is_needed
    lay_out(self.builder, batch)
    for rank in range(own if op.kind == REDUCESCATTER else 0):
        start += op.sends[rank].bytes
    for rank in range(size):
        is_needed = op.kind != BROADCAST or rank == op.root
        if is_needed and announcements[rank].header.payload_bytes != batch.bytes:
            wrong_payload(self, rank)
        self.payloads[rank] = announcements[rank].payload + start
    if op.kind == BROADCAST and own == op.root:
        copy_range(&op.sends[0], &op.receives[0], 0, batch.bytes)
    elif op.kind == BROADCAST:
        write_range(&op.receives[0], 0, batch.bytes, self.payloads[op.root])
    else:
        reduce_range(
            &op.reduction, &op.sends[own if op.kind == REDUCESCATTER else 0], &op.receives[0], 0, op.longest,
            Contributions(self.payloads.data(), size, own), NULL, NULL,
        )
    return True


cdef int use_counted_payloads(Executor self, Batch* batch, const Announcement* announcements) except -1 nogil:
    cdef Operation* op = &self.builder.operation
    cdef int size = self.backend.size, rank, send
    cdef int sends = size if batch.head.kind == <int>ALLTOALL else 1
    cdef int64_t row_bytes = extent_of(self.builder, batch.parts[0]).row_bytes, start = 0, bytes, rows, given
    cdef const int64_t* counts
    cdef bint has_data = not batch.device_index, has_addresses = has_data, is_address
    self.builder.all_rows.clear()
    for rank in range(size):
        counts = <const int64_t*>announcements[rank].payload
        given = <int64_t>announcements[rank].header.payload_bytes - sends * <int64_t>sizeof(int64_t)
        if given < 0:
            wrong_payload(self, rank)
        bytes = 0
        for send in range(sends):
            if send == (self.backend.rank if sends > 1 else 0):
                start = bytes
            rows = counts[send]
            if rows < 0:
                wrong_payload(self, rank)
            self.builder.all_rows.push_back(rows)
            bytes += rows * row_bytes
        is_address = given == sizeof(int64_t) and bytes > given
        has_data &= given == bytes
        has_addresses &= is_address
        self.payloads[rank] = <const char*>counts[sends] if is_address else <const char*>&counts[sends]
        self.payloads[rank] += start
    lay_out_counted(self.builder, batch)
    if has_addresses:
        op.addresses = self.payloads
    for rank in range(size if has_data else 0):
        write_range(&op.receives[rank], 0, op.longest, self.payloads[rank])
    return has_data


cdef int wrong_payload(Executor self, int rank) except -1 nogil:
    with gil:
        raise ValueError(f"rank {self.builder.ranks[rank]} sent a payload of the wrong size")
