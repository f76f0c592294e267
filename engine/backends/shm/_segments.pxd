# The table that assigns a segment of the memory file to each channel. It lies in the file itself, because
# only a channel's members take part in allocating its segment, and they arrive in any order. The allocation
# is lock-free, since a member may die at any point.

from libc.stdint cimport int64_t

from engine.backends._sync cimport add, load, replace


cdef enum:
    MOST_SEGMENTS = 1 << 20  # over the life of a job, since entries are never reused


cdef struct ShmSegment:
    int64_t number  # the number that was given to `Fabric.connect`, or 0 if the entry is free
    int64_t end  # the offset of the segment's end from the start of the first segment
    int64_t members_gone


cdef struct ShmSegments:
    int64_t used
    int64_t caches  # the sizes that all ranks go by, which `describe_host` keeps here
    ShmSegment[MOST_SEGMENTS] table


cdef inline ShmSegment* claim_segment(ShmSegments* segments, int64_t number, int64_t bytes) except NULL:
    cdef ShmSegment* segment
    cdef int i
    for i in range(MOST_SEGMENTS):
        segment = &segments.table[i]
        if load(&segment.number) == 0:
            replace[int64_t](&segment.number, 0, number)
        if load(&segment.number) == number:
            # The loser of a race wastes its range, but untouched pages cost nothing.
            if load(&segment.end) == 0:
                replace[int64_t](&segment.end, 0, add(&segments.used, bytes))
            return segment
    raise ValueError(
        f"a job can open {<int>MOST_SEGMENTS} process sets and pairs on a host; call init() anew"
    )
