"""Carrying out a plan: each batch becomes segment lists of this rank's tensors, for the back end to move."""

cimport cython

from engine.backends._gpu cimport NO_FAULT, GpuBackend, GpuEvent, shared
from engine.backends._int8 cimport block_bytes
from engine.backends._interface cimport (
    ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, DONE, MOVED, REDUCESCATTER, Kind,
)
from engine.backends._reduction cimport ADASUM, FLOAT16, FLOAT64, ReduceOp
from engine.backends._segment_lists cimport (
    Contributions, SegmentList, append_segment, clear_list, copy_range, extend_by_range, reduce_range,
    reset_lists, write_range,
)
from engine.backends._sync cimport release
from engine.backends._views cimport set_contiguous
from engine.core.calls._request cimport Tensor
from engine.core.execution._error_feedback cimport Errors
from engine.core.execution._fusion cimport Part, fuse
from engine.core.execution._kernels cimport itemsize_of, make_reduction, quantizer_for
from engine.core.monitoring._recorder cimport FINISHED, count_batch
from engine.core.negotiation._signature cimport (
    BY_OWNER, EVENLY, TO_REDUCE, WITH_ERROR_FEEDBACK, Extent, hides_rows, is_unnamed, rows_vary,
)
from engine.core.tensors._memory cimport allocate


cdef enum:
    LEAST_SPLIT_BYTES = 256 << 10  # below this, one operation is faster than one for each owner


@cython.final
cdef class Executor:
    def __cinit__(self, Adasum adasum, Gpus gpus, list ranks, settings, int simd_level):
        self.backend = adasum.inner
        self.adasum = adasum
        self.gpus = gpus
        self.recorder = Recorder()
        self.ranks = ranks
        self.fusion_threshold = settings.fusion_threshold
        self.deterministic = settings.deterministic
        self.error_feedback = ErrorFeedback()
        self.simd_level = simd_level
        self.payloads.resize(self.backend.size)

    cdef int begin(
        self, const Plan* plan, vector[Request*]* requests, const Announcement* announcements
    ) except -1 nogil:
        cdef Request* request
        cdef size_t step
        self.plan = plan
        self.requests = requests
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
            lay_out_counted(self, batch)
            start_operation(self, batch)
            return MOVED
        if not self.later_owners.empty():
            lay_out_next_owner(self, batch)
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
        lay_out_counts(self, batch)
    elif batch.head.purpose == EVENLY:
        lay_out_even(self, batch)
    elif batch.head.purpose == BY_OWNER:
        lay_out_by_owner(self, batch)
    elif batch.head.kind == <int>REDUCESCATTER:
        lay_out_scattered(self, batch)
    elif batch.head.compression and is_quantized(self, batch):
        lay_out_blocks(self, batch)
    else:
        lay_out_whole(self, batch)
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
    return (<Backend>self.carrier).start(&self.operation)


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

cdef int use_payloads(Executor self, Batch* batch, const Announcement* announcements) except -1 nogil:
    """Lay out the operation, and carry it out if the payloads have its data. Return whether they do."""
    cdef Operation* op = &self.operation
    cdef int size = self.backend.size, own = self.backend.rank, rank
    if rows_vary(batch.head.kind):
        return use_counted_payloads(self, batch, announcements)
    count_batch(self.recorder, 1, batch.bytes)
    cdef int64_t start = 0
    cdef bint is_needed
    if batch.head.kind == <int>REDUCESCATTER:
        lay_out_scattered(self, batch)
        for rank in range(own):
            start += op.sends[rank].bytes
    else:
        lay_out_whole(self, batch)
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
            Contributions(self.payloads.data(), size, own), NULL, -1,
        )
    return True


cdef int use_counted_payloads(Executor self, Batch* batch, const Announcement* announcements) except -1 nogil:
    cdef int size = self.backend.size, rank, send
    cdef int sends = size if batch.head.kind == <int>ALLTOALL else 1
    cdef int64_t row_bytes = extent_of(self, batch.parts[0]).row_bytes, bytes, rows
    cdef bint has_data = not batch.device_index
    self.all_rows.clear()
    for rank in range(size):
        bytes = sends * sizeof(int64_t)
        if announcements[rank].header.payload_bytes < bytes:
            wrong_payload(self, rank)
        for send in range(sends):
            if send == (self.backend.rank if sends > 1 else 0):
                self.payloads[rank] = announcements[rank].payload + bytes
            rows = (<const int64_t*>announcements[rank].payload)[send]
            if rows < 0:
                wrong_payload(self, rank)
            self.all_rows.push_back(rows)
            bytes += rows * row_bytes
        has_data &= announcements[rank].header.payload_bytes == bytes
    lay_out_counted(self, batch)
    for rank in range(size if has_data else 0):
        write_range(&self.operation.receives[rank], 0, self.operation.longest, self.payloads[rank])
    return has_data


cdef int wrong_payload(Executor self, int rank) except -1 nogil:
    with gil:
        raise ValueError(f"rank {self.ranks[rank]} sent a payload of the wrong size")


# From a batch to an operation

cdef inline Extent extent_of(Executor self, Part part) noexcept nogil:
    return self.plan.steps[part.step].signature.get().tensors[part.tensor]


cdef inline Tensor* tensor_of(Executor self, Part part) noexcept nogil:
    return &self.requests[0][part.step].tensors[part.tensor]


cdef inline const View* input_view(Executor self, Part part) noexcept nogil:
    cdef Tensor* tensor = tensor_of(self, part)
    return &tensor.output if tensor.layout and extent_of(self, part).in_memory_order else &tensor.input


cdef inline const View* result_view(Executor self, Part part) noexcept nogil:
    return input_view(self, part) if self.requests[0][part.step].in_place else &tensor_of(self, part).output


cdef inline int extend_by_input(
    SegmentList* seglist, Tensor* tensor, int64_t first, int64_t bytes
) except -1 nogil:
    if tensor.inputs.get() != NULL:
        return extend_by_range(seglist, &tensor.inputs.get().seglist, first, bytes)
    return append_segment(seglist, &tensor.input, first, bytes)


cdef inline int extend_by_output(
    SegmentList* seglist, Tensor* tensor, int64_t first, int64_t bytes
) except -1 nogil:
    if tensor.outputs.get() != NULL:
        return extend_by_range(seglist, &tensor.outputs.get().seglist, first, bytes)
    return append_segment(seglist, &tensor.output, first, bytes)


cdef Operation* new_operation(Executor self, Kind kind, const Batch* batch) except NULL nogil:
    cdef Operation* op = &self.operation
    cdef int size = self.backend.size, rank
    op.kind = kind
    op.itemsize = itemsize_of(batch.dtype)
    op.longest = 0
    op.quantizer = NULL
    clear_list(&op.errors)
    reset_lists(&op.sends, size if kind == ALLTOALL or kind == REDUCESCATTER else 1)
    reset_lists(&op.receives, size if kind == ALLTOALL or kind == ALLGATHER else 1)
    op.to_root = batch.head.purpose == TO_REDUCE
    if kind == BROADCAST or op.to_root:
        for rank in range(size):
            if self.ranks[rank] == batch.head.root:
                op.root = rank
    if kind == ALLREDUCE or kind == REDUCESCATTER:
        op.reduction = make_reduction(
            self.simd_level, batch.dtype, <ReduceOp>batch.head.op, batch.head.prescale, batch.head.postscale,
            size,
        )
    return op


cdef int lay_out_whole(Executor self, Batch* batch) except -1 nogil:
    cdef Operation* op = new_operation(self, <Kind>batch.head.kind, batch)
    cdef Part part
    for part in batch.parts:
        append_whole(self, op, part)
    op.longest = batch.bytes
    return 0


cdef inline int append_whole(Executor self, Operation* op, Part part) except -1 nogil:
    cdef Extent extent = extent_of(self, part)
    cdef const View* given = &self.absent
    cdef const View* taken = &self.absent
    if self.requests[0][part.step] != NULL:
        given, taken = input_view(self, part), result_view(self, part)
    append_segment(&op.sends[0], given, 0, extent.rows * extent.row_bytes)
    return append_segment(&op.receives[0], taken, 0, extent.rows * extent.row_bytes)


cdef bint is_quantized(Executor self, const Batch* batch) noexcept nogil:
    """An optimizer's gradients stay exact on one host, where int8 would save nothing."""
    cdef bint is_wanted = self.backend.uses_network or batch.head.compression != WITH_ERROR_FEEDBACK
    return is_wanted and FLOAT16 <= batch.dtype <= FLOAT64


cdef int lay_out_blocks(Executor self, Batch* batch) except -1 nogil:
    """Lay out an allreduce in int8. Tensors are padded with zeros, so that no two share a block's scale."""
    cdef Operation* op = new_operation(self, ALLREDUCE, batch)
    cdef int64_t size = block_bytes(&op.reduction), padding, error_bytes
    cdef Errors* errors = NULL
    cdef const Request* request
    cdef int step = -1
    cdef Part part
    op.quantizer = quantizer_for(self.simd_level)
    self.error_feedback.in_use.clear()
    for part in batch.parts:
        append_whole(self, op, part)
        padding = (size - op.sends[0].bytes % size) % size
        append_segment(&op.sends[0], &self.absent, 0, padding)
        append_segment(&op.receives[0], &self.absent, 0, padding)
        if batch.head.compression != WITH_ERROR_FEEDBACK:
            continue
        if part.step != step:
            step, request = part.step, self.requests[0][part.step]
            errors = NULL
            if request != NULL and not is_unnamed(request.key):
                errors = self.error_feedback.errors_of(request, self.plan.steps[step].signature.get())
        error_bytes = op.sends[0].bytes // op.itemsize * sizeof(float) - op.errors.bytes
        if errors == NULL:
            append_segment(&op.errors, &self.absent, 0, error_bytes)
        else:
            append_segment(&op.errors, &errors.view, errors.starts[part.tensor], error_bytes)
    op.longest = op.sends[0].bytes
    return 0


cdef int lay_out_by_owner(Executor self, Batch* batch) except -1 nogil:
    """Reducing to the owners is a reducescatter of whole tensors, and broadcasting from them an allgather.

    Those take as long as the largest owner needs to reach every other rank. If that is more than a rooted
    collective for each owner would take, which is about twice the batch's bytes, they run in its place.
    """
    cdef bint reduces = batch.head.kind == <int>ALLREDUCE
    cdef Operation* op = new_operation(self, REDUCESCATTER if reduces else ALLGATHER, batch)
    cdef vector[SegmentList]* by_owner = &op.sends if reduces else &op.receives
    cdef int size = self.backend.size, rank
    cdef int64_t bytes
    cdef Extent extent
    cdef Part part
    for part in batch.parts:
        extent = extent_of(self, part)
        bytes = extent.rows * extent.row_bytes
        if reduces or extent.owner == self.backend.rank:
            append_segment(&op.sends[extent.owner if reduces else 0], input_view(self, part), 0, bytes)
        if not reduces or extent.owner == self.backend.rank:
            append_segment(&op.receives[0 if reduces else extent.owner], result_view(self, part), 0, bytes)
        op.longest = max(op.longest, by_owner[0][extent.owner].bytes)
    if op.longest >= LEAST_SPLIT_BYTES and op.longest * (size - 1) > 2 * batch.bytes:
        for rank in range(size):
            if by_owner[0][rank].bytes:
                self.later_owners.push_back(rank)
        lay_out_next_owner(self, batch)
    return 0


cdef int lay_out_next_owner(Executor self, Batch* batch) except -1 nogil:
    cdef Operation* op = new_operation(self, <Kind>batch.head.kind, batch)
    cdef Extent extent
    cdef Part part
    op.root, op.to_root = self.later_owners.back(), op.kind == ALLREDUCE
    self.later_owners.pop_back()
    cdef bint is_wanted = not op.to_root or op.root == self.backend.rank
    for part in batch.parts:
        extent = extent_of(self, part)
        if extent.owner == op.root:
            append_segment(&op.sends[0], input_view(self, part), 0, extent.rows * extent.row_bytes)
            append_segment(
                &op.receives[0], result_view(self, part) if is_wanted else &self.absent, 0,
                extent.rows * extent.row_bytes,
            )
    op.longest = op.sends[0].bytes
    return 0


cdef int lay_out_scattered(Executor self, Batch* batch) except -1 nogil:
    cdef Operation* op = new_operation(self, REDUCESCATTER, batch)
    cdef int size = self.backend.size, rank
    cdef int64_t first, bytes
    cdef Tensor* tensor
    cdef Extent extent
    cdef Part part
    for part in batch.parts:
        extent = extent_of(self, part)
        tensor = tensor_of(self, part)
        first = 0
        for rank in range(size):
            bytes = scattered_rows(extent.rows, rank, size) * extent.row_bytes
            extend_by_input(&op.sends[rank], tensor, first, bytes)
            first += bytes
        extend_by_output(&op.receives[0], tensor, 0, tensor.output.bytes)
    op.longest = op.sends[0].bytes
    return 0


cdef int lay_out_counts(Executor self, Batch* batch) except -1 nogil:
    """Exchange the row counts. They are not in the signature, so changing them causes no cache miss."""
    cdef Operation* op = new_operation(self, ALLGATHER, batch)
    cdef int size = self.backend.size, rank
    cdef int64_t rows
    cdef Part part
    self.own_rows.clear()
    for part in batch.parts:
        if self.requests[0][part.step] == NULL:  # this rank has joined
            self.own_rows.push_back(0)
            continue
        for rows in tensor_of(self, part).rows:
            self.own_rows.push_back(rows)
    self.all_rows.resize(self.own_rows.size() * size)
    op.longest = self.own_rows.size() * sizeof(int64_t)
    set_contiguous(&self.own_rows_view, <char*>self.own_rows.data(), op.longest, sizeof(int64_t))
    set_contiguous(&self.all_rows_view, <char*>self.all_rows.data(), op.longest * size, sizeof(int64_t))
    append_segment(&op.sends[0], &self.own_rows_view, 0, op.longest)
    for rank in range(size):
        append_segment(&op.receives[rank], &self.all_rows_view, rank * op.longest, op.longest)
    return 0


cdef int lay_out_even(Executor self, Batch* batch) except -1 nogil:
    """Lay out an allgather whose row counts are in its signature, and so need no exchange."""
    cdef Part part
    self.all_rows.clear()
    for _ in range(self.backend.size):
        for part in batch.parts:
            self.all_rows.push_back(extent_of(self, part).rows)
    return lay_out_counted(self, batch)


cdef int find_room(Executor self, const Batch* batch, Part part, int64_t bytes) except -1 nogil:
    """Allocate a result. If that fails the data is discarded, so that the other ranks still get theirs."""
    cdef Tensor* tensor = tensor_of(self, part)
    if tensor.has_output:
        if tensor.output.bytes != bytes:
            tensor.outputs.reset()
            set_contiguous(&tensor.output, NULL, bytes, itemsize_of(batch.dtype))
        return 0
    if batch.device_index:
        tensor.allocated = (<GpuBackend>self.gpus.backend(batch.device_index)).allocate(
            bytes, batch.head.captured
        )
    else:
        tensor.allocated = allocate(bytes)
    self.requests[0][part.step].out_of_memory |= tensor.allocated == NULL
    set_contiguous(&tensor.output, tensor.allocated, bytes, itemsize_of(batch.dtype))
    return 0


cdef int lay_out_counted(Executor self, Batch* batch) except -1 nogil:
    cdef Operation* op = new_operation(self, <Kind>batch.head.kind, batch)
    cdef int size = self.backend.size, sender, send
    cdef int sends = size if op.kind == ALLTOALL else 1
    cdef int mine = self.backend.rank if op.kind == ALLTOALL else 0  # the send of each rank that we get
    cdef size_t parts = batch.parts.size(), index
    cdef int64_t row_bytes, first, bytes, received = 0
    cdef Tensor* tensor
    for index in range(parts):
        row_bytes = extent_of(self, batch.parts[index]).row_bytes
        if self.requests[0][batch.parts[index].step] == NULL:
            for sender in range(size):
                bytes = self.all_rows[sender * parts + index] * row_bytes
                append_segment(&op.receives[sender], &self.absent, 0, bytes)
            continue
        tensor = tensor_of(self, batch.parts[index])
        first = 0
        for send in range(sends):
            extend_by_input(&op.sends[send], tensor, first, tensor.rows[send] * row_bytes)
            first += tensor.rows[send] * row_bytes
        tensor.rows.resize(size)
        first = 0
        for sender in range(size):
            tensor.rows[sender] = self.all_rows[(sender * parts + index) * sends + mine]
            first += tensor.rows[sender] * row_bytes
        received += first
        find_room(self, batch, batch.parts[index], first)
        first = 0
        for sender in range(size):
            extend_by_output(&op.receives[sender], tensor, first, tensor.rows[sender] * row_bytes)
            first += tensor.rows[sender] * row_bytes
    count_batch(self.recorder, parts, received)

    for sender in range(size):
        for send in range(sends):
            bytes = 0
            for index in range(parts):
                row_bytes = extent_of(self, batch.parts[index]).row_bytes
                bytes += self.all_rows[(sender * parts + index) * sends + send] * row_bytes
            op.longest = max(op.longest, bytes)
    return 0
