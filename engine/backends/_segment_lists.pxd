from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from engine.backends._reduction cimport Reduction
from engine.backends._views cimport View


# A range of one tensor. It begins at byte `first` of the view, and lies at [start, end) in its segment list.
cdef struct Segment:
    const View* view
    int64_t first
    int64_t start
    int64_t end


# Ranges of several tensors, addressed as if they were one flat buffer. This is how fused tensors reach a back
# end without being copied.
cdef cppclass SegmentList:
    vector[Segment] segments
    int64_t bytes
    size_t recent  # the index of the segment used last, where the next search begins


# The other ranks' inputs for one range of a reduction.
cdef struct Contributions:
    const char** parts  # indexed by rank; `reduce_range` overwrites these pointers
    int count
    int own  # this rank, whose input is read from its segment list instead


# The part of a segment from some offset to its end, or to a given limit.
cdef struct Run:
    const View* view
    int64_t first
    int64_t bytes
    char* data  # NULL unless the bytes are contiguous in memory


cdef inline Run run_at(SegmentList* seglist, int64_t offset, int64_t limit) noexcept nogil:
    return run_near(seglist, &seglist.recent, offset, limit)


cdef inline Run run_near(SegmentList* seglist, size_t* recent, int64_t offset, int64_t limit) noexcept nogil:
    """A loop that works at two places of a list needs a `recent` for each, or it would walk between them."""
    cdef const Segment* segment = &seglist.segments[recent[0]]
    cdef Run run
    while offset >= segment.end:
        segment += 1
    while offset < segment.start:
        segment -= 1
    recent[0] = segment - seglist.segments.data()
    run.view = segment.view
    run.first = segment.first + offset - segment.start
    run.bytes = min(limit, segment.end - offset)
    run.data = run.view.data + run.first if run.view.data != NULL and run.view.axes.empty() else NULL
    return run


cdef inline void clear_list(SegmentList* seglist) noexcept nogil:
    seglist.segments.clear()
    seglist.bytes = 0
    seglist.recent = 0


cdef inline int append_segment(
    SegmentList* seglist, const View* view, int64_t first, int64_t bytes
) except -1 nogil:
    cdef Segment* segment
    if bytes:  # Filling the segment in place is faster than copying one that has only just been written.
        segment = &seglist.segments.emplace_back()
        segment.view, segment.first, segment.start = view, first, seglist.bytes
        segment.end = seglist.bytes = seglist.bytes + bytes
    return 0


cdef inline int64_t bytes_within(const SegmentList* seglist, int64_t offset, int64_t bytes) noexcept nogil:
    return max(0, min(bytes, seglist.bytes - offset))


cdef inline bint overlaps(const SegmentList* seglist, const char* start, int64_t bytes) noexcept nogil:
    """Whether any of the list's contiguous segments shares a byte with that memory."""
    cdef const char* other
    cdef size_t i
    cdef Segment segment
    for i in range(seglist.segments.size()):
        segment = seglist.segments[i]
        if segment.view.data != NULL and segment.view.axes.empty():
            other = segment.view.data + segment.first
            if start < other + (segment.end - segment.start) and other < start + bytes:
                return True
    return False


cdef inline int reset_lists(vector[SegmentList]* lists, size_t count) except -1 nogil:
    cdef size_t i
    if lists.size() < count:  # The vector never shrinks, so that the lists' memory is reused.
        lists.resize(count)
    for i in range(count):
        clear_list(&lists[0][i])
    return 0


# In all of these, a range that runs past the end of its segment list is truncated there.
cdef char* address_of_range(SegmentList* seglist, int64_t offset, int64_t bytes) noexcept nogil
cdef int extend_by_range(
    SegmentList* target, SegmentList* source, int64_t offset, int64_t bytes
) except -1 nogil
cdef void read_range(SegmentList* seglist, int64_t offset, int64_t bytes, char* target) noexcept nogil
cdef void write_range(SegmentList* seglist, int64_t offset, int64_t bytes, const char* source) noexcept nogil
cdef void move_non_temporal(
    SegmentList* seglist, int64_t offset, int64_t bytes, char* flat, bint reading
) noexcept nogil
cdef void copy_range(SegmentList* source, SegmentList* target, int64_t offset, int64_t bytes) noexcept nogil
cdef void reduce_range(
    const Reduction* reduction, SegmentList* source, SegmentList* target, int64_t offset, int64_t bytes,
    Contributions others, char* keep, SegmentList* refills,
) noexcept nogil
