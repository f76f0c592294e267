"""Reading, writing and reducing byte ranges of a segment list, without a full-size copy.

A *segment list* addresses ranges of several tensors as one flat buffer. A *run* is the part of a range that
lies within one segment.
"""

from engine.backends._processor cimport copy_non_temporal, finish_non_temporal
from engine.backends._reduction cimport Operands, apply_reduction
from engine.backends._views cimport read_view, write_view


cdef enum:
    SCRATCH_BYTES = 65536  # the size of the stack buffer that strided data passes through


cdef char* address_of_range(SegmentList* seglist, int64_t offset, int64_t bytes) noexcept nogil:
    """Return the address of the range, or NULL unless it is contiguous in memory."""
    if not 0 < bytes <= seglist.bytes - offset:
        return NULL
    cdef Run run = run_at(seglist, offset, bytes)
    return run.data if run.bytes == bytes else NULL


cdef int extend_by_range(
    SegmentList* target, SegmentList* source, int64_t offset, int64_t bytes
) except -1 nogil:
    cdef int64_t end = offset + bytes_within(source, offset, bytes)
    cdef Run run
    while offset < end:
        run = run_at(source, offset, end - offset)
        append_segment(target, run.view, run.first, run.bytes)
        offset += run.bytes
    return 0


cdef void read_range(SegmentList* seglist, int64_t offset, int64_t bytes, char* target) noexcept nogil:
    cdef int64_t end = offset + bytes_within(seglist, offset, bytes)
    cdef Run run
    while offset < end:
        run = run_at(seglist, offset, end - offset)
        read_view(run.view, run.first, run.bytes, target)
        offset += run.bytes
        target += run.bytes


cdef void write_range(SegmentList* seglist, int64_t offset, int64_t bytes, const char* source) noexcept nogil:
    cdef int64_t end = offset + bytes_within(seglist, offset, bytes)
    cdef Run run
    while offset < end:
        run = run_at(seglist, offset, end - offset)
        write_view(run.view, run.first, run.bytes, source)
        offset += run.bytes
        source += run.bytes


cdef void move_non_temporal(
    SegmentList* seglist, int64_t offset, int64_t bytes, char* flat, bint reading
) noexcept nogil:
    """`read_range` or `write_range`, with stores that bypass the caches wherever the bytes are contiguous."""
    cdef int64_t end = offset + bytes_within(seglist, offset, bytes)
    cdef Run run
    while offset < end:
        run = run_at(seglist, offset, end - offset)
        if run.data != NULL:
            copy_non_temporal(flat if reading else run.data, run.data if reading else flat, run.bytes)
        elif reading:
            read_view(run.view, run.first, run.bytes, flat)
        else:
            write_view(run.view, run.first, run.bytes, flat)
        offset += run.bytes
        flat += run.bytes
    finish_non_temporal()


cdef void copy_range(SegmentList* source, SegmentList* target, int64_t offset, int64_t bytes) noexcept nogil:
    """Copy a range between two segment lists of equal length, skipping bytes that are already in place."""
    cdef char[SCRATCH_BYTES] scratch
    cdef int64_t end = offset + bytes_within(source, offset, bytes), length
    cdef Run given, taken
    while offset < end:
        given = run_at(source, offset, end - offset)
        taken = run_at(target, offset, given.bytes)
        length = taken.bytes
        if given.view == taken.view and given.first == taken.first:
            pass
        elif given.data != NULL:
            write_view(taken.view, taken.first, length, given.data)
        elif taken.data != NULL:
            read_view(given.view, given.first, length, taken.data)
        else:
            length = min(length, <int64_t>SCRATCH_BYTES)
            read_view(given.view, given.first, length, scratch)
            write_view(taken.view, taken.first, length, scratch)
        offset += length


cdef void reduce_range(
    const Reduction* reduction, SegmentList* source, SegmentList* target, int64_t offset, int64_t bytes,
    Contributions others, char* keep, SegmentList* refills,
) noexcept nogil:
    """Reduce a range of `source` with the other ranks' parts, in rank order, into `target`.

    Unless `keep` is NULL, the result is also written there. `refills` is NULL unless there are exactly two
    ranks: as the peer's part is read, it is overwritten from the range of that list that follows this range,
    which is what this rank sends in the next step.
    """
    cdef char[SCRATCH_BYTES] scratch
    cdef int64_t end = offset + bytes_within(source, offset, bytes)
    cdef Operands operands = Operands(NULL, others.parts, others.count, 0, NULL, NULL)
    cdef Run given, taken, following
    cdef size_t ahead = 0 if refills == NULL else refills.recent
    cdef int64_t refill_from = offset + bytes
    cdef bint refilling
    cdef int rank
    while offset < end:
        given = run_at(source, offset, end - offset)
        taken = run_at(target, offset, given.bytes)
        operands.bytes = taken.bytes
        if given.data == NULL or taken.data == NULL or keep != NULL:
            operands.bytes = min(operands.bytes, <int64_t>SCRATCH_BYTES)
        operands.refill = NULL
        refilling = refills != NULL and refill_from < refills.bytes
        if refills != NULL:
            operands.spent = <char*>others.parts[1 - others.own]
        if refilling:
            following = run_near(refills, &ahead, refill_from, operands.bytes)
            operands.bytes = following.bytes
            operands.refill = following.data

        others.parts[others.own] = given.data
        if given.data == NULL:
            read_view(given.view, given.first, operands.bytes, scratch)
            others.parts[others.own] = scratch
        operands.target = keep if keep != NULL else taken.data if taken.data != NULL else scratch
        apply_reduction(reduction[0], operands)
        if operands.target != taken.data:
            write_view(taken.view, taken.first, operands.bytes, operands.target)
        if refilling:
            if following.data == NULL:
                read_view(following.view, following.first, operands.bytes, operands.spent)
            refill_from += operands.bytes

        offset += operands.bytes
        if keep != NULL:
            keep += operands.bytes
        for rank in range(others.count):
            others.parts[rank] += operands.bytes
    if refills != NULL and refills != source:
        refills.recent = ahead
