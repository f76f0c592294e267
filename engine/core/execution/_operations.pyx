"""Laying out a batch as an operation: segment lists of this rank's tensors, for a back end to move."""

cimport cython

from engine.backends._gpu cimport GpuBackend
from engine.backends._int8 cimport block_bytes
from engine.backends._interface cimport (
    ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER, Backend, Kind,
)
from engine.backends._reduction cimport FLOAT16, FLOAT64, ReduceOp
from engine.backends._segment_lists cimport (
    SegmentList, append_segment, clear_list, extend_by_range, reset_lists,
)
from engine.backends._views cimport set_contiguous
from engine.core.calls._request cimport Tensor
from engine.core.execution._error_feedback cimport Errors
from engine.core.execution._kernels cimport itemsize_of, make_reduction, quantizer_for
from engine.core.monitoring._recorder cimport count_batch
from engine.core.negotiation._signature cimport (
    BY_OWNER, EVENLY, TO_REDUCE, WITH_ERROR_FEEDBACK, is_unnamed, scattered_rows,
)
from engine.core.tensors._memory cimport allocate


cdef enum:
    LEAST_SPLIT_BYTES = 256 << 10  # below this, one operation is faster than one for each owner


@cython.final
cdef class OperationBuilder:
    def __cinit__(self, Backend backend, Gpus gpus, Recorder recorder, list ranks, int simd_level):
        self.rank, self.size, self.uses_network = backend.rank, backend.size, backend.uses_network
        self.gpus = gpus
        self.recorder = recorder
        self.ranks = ranks
        self.simd_level = simd_level
        self.error_feedback = ErrorFeedback()


cdef int lay_out(OperationBuilder self, Batch* batch) except -1 nogil:
    """Lay out a batch whose sizes are all in its signatures."""
    if batch.head.purpose == EVENLY:
        return lay_out_even(self, batch)
    if batch.head.purpose == BY_OWNER:
        return lay_out_by_owner(self, batch)
    if batch.head.kind == <int>REDUCESCATTER:
        return lay_out_scattered(self, batch)
    if batch.head.compression and is_quantized(self, batch):
        return lay_out_blocks(self, batch)
    return lay_out_whole(self, batch)


cdef inline Tensor* tensor_of(OperationBuilder self, Part part) noexcept nogil:
    return &self.requests[0][part.step].tensors[part.tensor]


cdef inline const View* input_view(OperationBuilder self, Part part) noexcept nogil:
    cdef Tensor* tensor = tensor_of(self, part)
    return &tensor.output if tensor.layout and extent_of(self, part).in_memory_order else &tensor.input


cdef inline const View* result_view(OperationBuilder self, Part part) noexcept nogil:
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


cdef Operation* new_operation(OperationBuilder self, Kind kind, const Batch* batch) except NULL nogil:
    cdef Operation* op = &self.operation
    cdef int size = self.size, rank
    op.kind = kind
    op.itemsize = itemsize_of(batch.dtype)
    op.longest = 0
    op.quantizer = NULL
    op.addresses.clear()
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


cdef int lay_out_whole(OperationBuilder self, Batch* batch) except -1 nogil:
    cdef Operation* op = new_operation(self, <Kind>batch.head.kind, batch)
    cdef Part part
    for part in batch.parts:
        append_whole(self, op, part)
    op.longest = batch.bytes
    return 0


cdef inline int append_whole(OperationBuilder self, Operation* op, Part part) except -1 nogil:
    cdef Extent extent = extent_of(self, part)
    cdef const View* given = &self.absent
    cdef const View* taken = &self.absent
    if self.requests[0][part.step] != NULL:
        given, taken = input_view(self, part), result_view(self, part)
    append_segment(&op.sends[0], given, 0, extent.rows * extent.row_bytes)
    return append_segment(&op.receives[0], taken, 0, extent.rows * extent.row_bytes)


cdef bint is_quantized(OperationBuilder self, const Batch* batch) noexcept nogil:
    """An optimizer's gradients stay exact on one host, where int8 would save nothing."""
    cdef bint is_wanted = self.uses_network or batch.head.compression != WITH_ERROR_FEEDBACK
    return is_wanted and FLOAT16 <= batch.dtype <= FLOAT64


cdef int lay_out_blocks(OperationBuilder self, Batch* batch) except -1 nogil:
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


cdef int lay_out_by_owner(OperationBuilder self, Batch* batch) except -1 nogil:
    """Reducing to the owners is a reducescatter of whole tensors, and broadcasting from them an allgather.

    Those take as long as the largest owner needs to reach every other rank. If that is more than a rooted
    collective for each owner would take, which is about twice the batch's bytes, they run in its place.
    """
    cdef bint reduces = batch.head.kind == <int>ALLREDUCE
    cdef Operation* op = new_operation(self, REDUCESCATTER if reduces else ALLGATHER, batch)
    cdef vector[SegmentList]* by_owner = &op.sends if reduces else &op.receives
    cdef int size = self.size, rank
    cdef int64_t bytes
    cdef Extent extent
    cdef Part part
    for part in batch.parts:
        extent = extent_of(self, part)
        bytes = extent.rows * extent.row_bytes
        if reduces or extent.owner == self.rank:
            append_segment(&op.sends[extent.owner if reduces else 0], input_view(self, part), 0, bytes)
        if not reduces or extent.owner == self.rank:
            append_segment(&op.receives[0 if reduces else extent.owner], result_view(self, part), 0, bytes)
        op.longest = max(op.longest, by_owner[0][extent.owner].bytes)
    if op.longest >= LEAST_SPLIT_BYTES and op.longest * (size - 1) > 2 * batch.bytes:
        for rank in range(size):
            if by_owner[0][rank].bytes:
                self.later_owners.push_back(rank)
        lay_out_next_owner(self, batch)
    return 0


cdef int lay_out_next_owner(OperationBuilder self, Batch* batch) except -1 nogil:
    cdef Operation* op = new_operation(self, <Kind>batch.head.kind, batch)
    cdef Extent extent
    cdef Part part
    op.root, op.to_root = self.later_owners.back(), op.kind == ALLREDUCE
    self.later_owners.pop_back()
    cdef bint is_wanted = not op.to_root or op.root == self.rank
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


cdef int lay_out_scattered(OperationBuilder self, Batch* batch) except -1 nogil:
    cdef Operation* op = new_operation(self, REDUCESCATTER, batch)
    cdef int size = self.size, rank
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


cdef int lay_out_counts(OperationBuilder self, Batch* batch) except -1 nogil:
    """Exchange the row counts. They are not in the signature, so changing them causes no cache miss."""
    cdef Operation* op = new_operation(self, ALLGATHER, batch)
    cdef int size = self.size, rank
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


cdef int lay_out_even(OperationBuilder self, Batch* batch) except -1 nogil:
    """Lay out an allgather whose row counts are in its signature, and so need no exchange."""
    cdef Part part
    self.all_rows.clear()
    for _ in range(self.size):
        for part in batch.parts:
            self.all_rows.push_back(extent_of(self, part).rows)
    return lay_out_counted(self, batch)


cdef int find_room(OperationBuilder self, const Batch* batch, Part part, int64_t bytes) except -1 nogil:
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


cdef int lay_out_counted(OperationBuilder self, Batch* batch) except -1 nogil:
    cdef Operation* op = new_operation(self, <Kind>batch.head.kind, batch)
    cdef int size = self.size, sender, send
    cdef int sends = size if op.kind == ALLTOALL else 1
    cdef int mine = self.rank if op.kind == ALLTOALL else 0  # the send of each rank that we get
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
