"""Finding tensors that share memory, within a request or between those in flight. The GIL guards the table.

Spans are classed by whether they are written and by their length, in powers of 4. Each class divides memory
into blocks that are as long as its longest span, and has a hash table of the spans by the block in which
they start. So a search meets few others, however many are in flight.
"""

from cpython.ref cimport Py_XDECREF, Py_XINCREF
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport llabs
from libcpp.algorithm cimport sort
from libcpp.numeric cimport gcd

from engine.backends._views cimport set_contiguous
from engine.core.calls._request cimport Concatenation, Tensor

from types import SimpleNamespace

import numpy


cdef extern from * nogil:
    int leading_zeros "__builtin_clzll"(uint64_t)
    int trailing_zeros "__builtin_ctzll"(uint64_t)


cdef enum:
    LENGTHS = 29  # classes of them: the reads' come first, and then the writes'
    BITS_PER_CLASS = 2
    SMALLEST_BLOCK_BITS = 6
    FEWEST_BUCKETS = 8
    MOST_IDLE_BUCKETS = 8192


cdef cppclass Table:
    vector[Access*] buckets  # a power of two of them
    size_t count
    int block_bits
    int hash_shift  # leaves as many bits as a bucket's index has


# An access whose span meets that of a new request.
cdef cppclass Candidate:
    PyObject* owner  # a strong reference
    View view
    const View* new_view
    bint both_write


cdef Table* tables = <Table*>(new vector[Table](<size_t>(2 * LENGTHS))).data()  # handles may outlive statics
cdef vector[Span]* scratch = new vector[Span]()
cdef uint64_t classes_in_use = 0


# Spans

cdef int list_spans(const Request* request, vector[Span]* spans) except -1:
    """An output that the engine makes is left out, since the program does not have it yet."""
    cdef const Tensor* tensor
    cdef size_t i
    spans.clear()
    for i in range(request.tensors.size()):
        tensor = &request.tensors[i]
        add_spans(spans, &tensor.input, tensor.inputs.get(), i, request.writes_inputs)
        if tensor.has_output:
            add_spans(spans, &tensor.output, tensor.outputs.get(), i, True)
    return 0


cdef inline bint find_only_span(const Request* request, Span* span) noexcept:
    """Whether the request's memory is one range of addresses, as is usual. If so, `span` is set to it."""
    if request.tensors.size() != 1:
        return False
    cdef const Tensor* tensor = &request.tensors[0]
    cdef const View* view = &tensor.input
    if tensor.has_output or view.data == NULL or view.bytes == 0 or not view.axes.empty():
        return False
    span.start, span.end = <size_t>view.data, <size_t>view.data + view.bytes
    span.view, span.tensor, span.is_written = view, 0, request.writes_inputs
    return tensor.inputs.get() == NULL


cdef inline int add_spans(
    vector[Span]* spans, const View* whole, const Concatenation* parts, int tensor, bint is_written
) except -1:
    cdef size_t i
    if parts == NULL:
        return add_span(spans, whole, tensor, is_written)
    for i in range(parts.views.size()):
        add_span(spans, &parts.views[i], tensor, is_written)
    return 0


cdef inline int add_span(vector[Span]* spans, const View* view, int tensor, bint is_written) except -1:
    if view.data == NULL or view.bytes == 0:
        return 0
    cdef size_t start = <size_t>view.data, i
    cdef size_t end = start + (view.bytes if view.axes.empty() else view.itemsize)
    cdef int64_t reach
    for i in range(view.axes.size()):
        reach = (view.axes[i].length - 1) * view.axes[i].stride
        start, end = start + min(reach, 0), end + max(reach, 0)
    cdef Span* span = &spans.emplace_back()
    span.start, span.end, span.view, span.tensor, span.is_written = start, end, view, tensor, is_written
    return 0


# Whether two views whose spans meet have a byte in common

cdef int share_memory(const View* first, const View* second) except -1:
    if first.axes.empty() and second.axes.empty():
        return True
    if are_different_columns(first, second):
        return False
    return numpy.shares_memory(as_array(first), as_array(second))


cdef bint are_different_columns(const View* first, const View* second) noexcept:
    """The usual way to interleave, which needs no search. The views repeat with a common period."""
    cdef int64_t period = 0
    cdef int64_t first_width = width_of(first, &period), second_width = width_of(second, &period)
    if period == 0:
        return False
    cdef int64_t distance = ((second.data - first.data) % period + period) % period
    return first_width <= distance and distance + second_width <= period


cdef int64_t width_of(const View* view, int64_t* period) noexcept:
    """The bytes in each contiguous run. `period` becomes a divisor of the distances between the runs."""
    cdef size_t outer = view.axes.size(), i
    cdef int64_t width = view.itemsize if outer else view.bytes
    if outer and view.axes[outer - 1].stride == view.itemsize:
        outer -= 1
        width *= view.axes[outer].length
    for i in range(outer):
        period[0] = gcd[int64_t](period[0], llabs(view.axes[i].stride))
    return width


cdef object as_array(const View* view):
    """Only for its addresses, which may be a GPU's."""
    cdef size_t i
    shape = [view.axes[i].length for i in range(view.axes.size())]
    strides = [view.axes[i].stride for i in range(view.axes.size())]
    shape.append(view.itemsize if shape else view.bytes)
    interface = dict(shape=tuple(shape), strides=(*strides, 1), typestr="|u1", data=(<size_t>view.data, True))
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))


# Within a request

cdef inline bint starts_earlier(const Span& first, const Span& second) noexcept nogil:
    return first.start < second.start


cdef int check_tensors_are_apart(vector[Span]* spans) except -1:
    cdef const Span* first
    cdef const Span* second
    cdef size_t i, j
    sort(spans.begin(), spans.end(), starts_earlier)
    for i in range(spans.size()):
        first = &spans[0][i]
        for j in range(i + 1, spans.size()):
            second = &spans[0][j]
            if second.start >= first.end:
                break
            if first.tensor == second.tensor or not (first.is_written or second.is_written):
                continue
            if share_memory(first.view, second.view):
                low, high = sorted((first.tensor, second.tensor))
                raise ValueError(
                    f"tensors {low} and {high} share memory, so one's result would overwrite the other"
                )
    return 0


# Between requests

cdef inline int class_of(const Span* span) noexcept:
    cdef unsigned bits = 64 - leading_zeros((span.end - span.start - 1) | ((1 << SMALLEST_BLOCK_BITS) - 1))
    cdef int length = (bits - SMALLEST_BLOCK_BITS + BITS_PER_CLASS - 1) // <unsigned>BITS_PER_CLASS
    return min(length, <int>LENGTHS - 1) + LENGTHS * span.is_written


cdef inline Access** bucket_of(Table* table, size_t block) noexcept:
    """Fibonacci hashing, so that tensors at a regular distance spread out."""
    return &table.buckets[(block * 0x9E3779B97F4A7C15ULL) >> table.hash_shift]


cdef bint may_conflict(const Request* request) except -1:
    """Whether `find_conflicts` could find anything. This is the quicker of the two."""
    cdef Span span
    if classes_in_use == 0:
        return False
    if not find_only_span(request, &span):
        return True
    cdef uint64_t classes = classes_against(&span)
    while classes:
        if meets_any(&span, &tables[trailing_zeros(classes)]):
            return True
        classes &= classes - 1
    return False


cdef list find_conflicts(const Request* request):
    """The owners of requests that use its memory, each with whether both write it; or None if there are none.

    NumPy lets go of the GIL while it compares two views, so that happens only after the search.
    """
    cdef vector[Candidate] candidates
    cdef uint64_t classes
    cdef size_t i
    try:
        list_spans(request, scratch)
        for i in range(scratch.size()):
            classes = classes_against(&scratch[0][i])
            while classes:
                search(&scratch[0][i], &tables[trailing_zeros(classes)], &candidates)
                classes &= classes - 1
        if candidates.empty():
            return None
        return [
            (<object>candidates[i].owner, candidates[i].both_write)
            for i in range(candidates.size())
            if share_memory(candidates[i].new_view, &candidates[i].view)
        ]
    finally:
        for i in range(candidates.size()):
            Py_XDECREF(candidates[i].owner)


cdef inline uint64_t classes_against(const Span* span) noexcept:
    """Those in use whose spans could conflict with this one, as bits."""
    return classes_in_use if span.is_written else classes_in_use >> LENGTHS << LENGTHS


cdef inline size_t first_block(const Span* span, const Table* table) noexcept:
    """The first in which a span of the table could start, and still meet this one."""
    return max(span.start >> table.block_bits, 1) - 1


cdef inline bint meets(const Access* access, const Span* span) noexcept:
    return access.start < span.end and span.start < access.end


cdef inline bint meets_any(const Span* span, Table* table) noexcept:
    """Also true for a span that is so long that `search` should go through the whole table."""
    cdef size_t first = first_block(span, table), last = (span.end - 1) >> table.block_bits, block
    cdef Access* access
    if last - first >= table.buckets.size():
        return True
    for block in range(first, last + 1):
        access = bucket_of(table, block)[0]
        while access != NULL:
            if meets(access, span):
                return True
            access = access.next
    return False


cdef int search(const Span* span, Table* table, vector[Candidate]* candidates) except -1:
    cdef size_t first = first_block(span, table), last = (span.end - 1) >> table.block_bits, i
    cdef bint visits_all = last - first >= table.buckets.size()
    cdef Access* access
    for i in range(table.buckets.size() if visits_all else last - first + 1):
        access = table.buckets[i] if visits_all else bucket_of(table, first + i)[0]
        while access != NULL:
            # Blocks may share a bucket.
            if meets(access, span) and (visits_all or access.start >> table.block_bits == first + i):
                add_candidate(candidates, access, span)
            access = access.next
    return 0


cdef int add_candidate(vector[Candidate]* candidates, const Access* access, const Span* span) except -1:
    cdef Candidate candidate
    candidate.owner, candidate.view, candidate.new_view = access.owner, access.view, span.view
    candidate.both_write = span.is_written and access.number >= LENGTHS
    candidates.push_back(candidate)
    Py_XINCREF(candidate.owner)
    return 0


cdef int add_accesses(const Request* request, PyObject* owner, vector[Access]* accesses) except -1:
    """`accesses` must be empty."""
    cdef Span only
    cdef size_t i
    if find_only_span(request, &only):
        return add_access(&only, owner, accesses)
    list_spans(request, scratch)
    accesses.reserve(scratch.size())
    for i in range(scratch.size()):
        add_access(&scratch[0][i], owner, accesses)
    return 0


cdef inline int add_access(const Span* span, PyObject* owner, vector[Access]* accesses) except -1:
    global classes_in_use
    cdef int number = class_of(span)
    cdef Table* table = &tables[number]
    if 2 * table.count >= table.buckets.size():
        grow(table, number)
    cdef Access* access = &accesses.emplace_back()
    access.start, access.end, access.number, access.owner = span.start, span.end, number, owner
    insert(table, access)
    table.count += 1
    classes_in_use |= (<uint64_t>1) << number
    set_contiguous(&access.view, span.view.data, span.view.bytes, span.view.itemsize)
    if not span.view.axes.empty():
        access.view.axes = span.view.axes
    return 0


cdef inline void insert(Table* table, Access* access) noexcept:
    access.link = bucket_of(table, access.start >> table.block_bits)
    access.next = access.link[0]
    access.link[0] = access
    if access.next != NULL:
        access.next.link = &access.next


cdef int grow(Table* table, int number) except -1:
    cdef vector[Access*] old
    cdef Access* access
    cdef Access* following
    cdef size_t i
    old.resize(max(2 * table.buckets.size(), <size_t>FEWEST_BUCKETS))
    old.swap(table.buckets)
    table.block_bits = SMALLEST_BLOCK_BITS + BITS_PER_CLASS * (number % LENGTHS)
    table.hash_shift = 64 - trailing_zeros(table.buckets.size())
    for i in range(old.size()):
        access = old[i]
        while access != NULL:
            following = access.next
            insert(table, access)
            access = following
    return 0


cdef void remove_accesses(vector[Access]* accesses) noexcept:
    global classes_in_use
    cdef Access* access
    cdef Table* table
    cdef size_t i
    for i in range(accesses.size()):
        access = &accesses[0][i]
        access.link[0] = access.next
        if access.next != NULL:
            access.next.link = access.link
        table = &tables[access.number]
        table.count -= 1
        if table.count == 0:
            classes_in_use &= ~((<uint64_t>1) << access.number)
            if table.buckets.size() > MOST_IDLE_BUCKETS:
                table.buckets.clear()
                table.buckets.shrink_to_fit()
    accesses.clear()
