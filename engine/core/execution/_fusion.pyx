"""Sorting a plan's tensors into batches. Like the planner, this gives every rank the same result."""

from libc.stdint cimport INT64_MAX
from libc.string cimport memcmp

from engine.core.negotiation._signature cimport BY_OWNER, VARIES, Extent, Signature


cdef enum:
    LOOK_BACK = 16  # batches that a tensor may be added to, which keeps fusion linear
    CAPTURED_BYTES = 25 << 20  # in a batch, so that a replay can start it while later tensors are computed


cdef inline bint are_alike(const Head* first, const Head* second) noexcept nogil:
    """Whether they are equal in all but how the program has arranged its tensors."""
    return (
        first.kind == second.kind and memcmp(
            &first.op, &second.op, <char*>&first.structure - <char*>&first.op
        ) == 0
    )


cdef int fuse(
    const Plan* plan, int64_t threshold, bint deterministic, vector[Batch]* batches
) except -1 nogil:
    """Fill the start of `batches`, and return how many there are. The rest keep their memory for later."""
    cdef const Signature* signature
    cdef Batch* batch
    cdef Extent extent
    cdef const Head* head
    cdef Part* part
    cdef int64_t bytes, limit
    cdef int count = 0, step, tensor, i
    for step in range(<int>plan.steps.size()):
        if plan.steps[step].refusal.get() != NULL:
            continue
        signature = plan.steps[step].signature.get()
        head = &signature.head
        limit = min(threshold, <int64_t>CAPTURED_BYTES) if head.captured else threshold
        if head.purpose == BY_OWNER and limit and not head.captured:
            limit = INT64_MAX  # a smaller batch would have fewer owners, and leave the others' links idle
        for tensor in range(<int>signature.tensors.size()):
            extent = signature.tensors[tensor]
            bytes = extent.row_bytes * (1 if extent.rows == VARIES else extent.rows)
            for i in range(count - 1, max(count - LOOK_BACK, 0) - 1, -1):
                batch = &batches[0][i]
                if (
                    batch.dtype == extent.dtype and batch.device_index == extent.device_index
                    and are_alike(&batch.head, head)
                    and limit and batch.bytes + bytes <= limit
                    # In int8, an element's result depends on which member's share it falls in.
                    and not (deterministic and head.compression and batch.parts[0].step != step)
                ):
                    break
            else:
                if count == <int>batches.size():
                    batches.resize(count + 1)
                batch = &batches[0][count]
                count += 1
                batch.head = head[0]
                batch.dtype = extent.dtype
                batch.device_index = extent.device_index
                batch.bytes = 0
                batch.parts.clear()
            part = &batch.parts.emplace_back()
            part.step, part.tensor = step, tensor
            batch.bytes += bytes
    return count
