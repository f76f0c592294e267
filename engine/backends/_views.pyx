"""Copying between strided tensors and flat buffers."""

from libc.stdlib cimport llabs
from libc.string cimport memcpy, memset

from engine.backends._processor cimport copy_bytes


cdef enum:
    MOST_ROWS = 128  # the most rows copied together, so that their cache lines fit the L1 cache
    MOST_ORDERED_AXES = 8  # a layout's code has four bits for each


cdef int set_strided(View* view, char* data, int64_t itemsize, const Axis* axes, int ndim) except -1 nogil:
    """Describe a tensor with as few axes as possible, by merging those that are contiguous."""
    cdef int64_t count = 1, dense_stride = itemsize
    cdef bint contiguous = True
    cdef Axis axis
    cdef int i
    for i in range(ndim - 1, -1, -1):
        if axes[i].length != 1 and axes[i].stride != dense_stride:
            contiguous = False
        count *= axes[i].length
        dense_stride = count * itemsize
    set_contiguous(view, data, count * itemsize, itemsize)
    if contiguous or count == 0:
        return 0
    for i in range(ndim):
        if axes[i].length == 1:
            continue
        axis = axes[i]
        if not view.axes.empty() and view.axes.back().stride == axis.length * axis.stride:
            axis.length *= view.axes.back().length
            view.axes.pop_back()
        view.axes.push_back(axis)
    return 0


cdef uint32_t dense_layout(int64_t itemsize, const Axis* axes, int ndim) noexcept nogil:
    """A code for the order of the axes in memory, if the tensor has no gaps or overlaps, and otherwise 0.

    Tensors with the same shape and code have each element at the same offset, as two channels-last ones do.
    """
    cdef int64_t stride = itemsize
    cdef uint32_t code = 0
    cdef int left = 0, i
    if ndim > MOST_ORDERED_AXES:
        return 0
    for i in range(ndim):
        left += axes[i].length != 1
    while left:
        for i in range(ndim):
            if axes[i].length > 1 and axes[i].stride == stride:
                break
        else:
            return 0
        code = code << 4 | i + 1
        stride *= axes[i].length
        left -= 1
    return code


cdef inline void copy_items(
    char* target, int64_t target_stride, const char* source, int64_t source_stride, int64_t count,
    size_t itemsize,
) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        memcpy(target + i * target_stride, source + i * source_stride, itemsize)


cdef inline void copy_row(
    char* target, int64_t target_stride, const char* source, int64_t source_stride, int64_t count,
    int64_t itemsize,
) noexcept nogil:
    # With a constant size, the compiler turns each memcpy into a single move.
    if target_stride == itemsize and source_stride == itemsize:
        memcpy(target, source, count * itemsize)
    elif itemsize == 4:
        copy_items(target, target_stride, source, source_stride, count, 4)
    elif itemsize == 2:
        copy_items(target, target_stride, source, source_stride, count, 2)
    elif itemsize == 8:
        copy_items(target, target_stride, source, source_stride, count, 8)
    elif itemsize == 1:
        copy_items(target, target_stride, source, source_stride, count, 1)
    else:
        copy_items(target, target_stride, source, source_stride, count, 16)


cdef inline void copy_line(
    char* flat, int64_t flat_stride, char* at, Axis axis, int64_t itemsize, bint reading
) noexcept nogil:
    if reading:
        copy_row(flat, flat_stride, at, axis.stride, axis.length, itemsize)
    else:
        copy_row(at, axis.stride, flat, flat_stride, axis.length, itemsize)


cdef void copy_strided(
    const View* view, int64_t offset, int64_t bytes, char* flat, bint reading
) noexcept nogil:
    """Copy a range of a strided view to or from a flat buffer.

    A *row* runs along the last axis. Where adjacent rows are closer in memory than the items of one row, as
    in a transposed or channels-last tensor, several rows are copied a column at a time, which uses whole
    cache lines.
    """
    cdef int64_t[MAX_DIMENSIONS] index
    cdef const Axis* axes = view.axes.const_data()
    cdef int last = view.axes.size() - 1, axis
    cdef Axis row = axes[last]
    cdef int64_t itemsize = view.itemsize, position = offset // itemsize, left = bytes // itemsize
    cdef int64_t count, rows, column
    cdef bint side_by_side = last > 0 and llabs(axes[last - 1].stride) < llabs(row.stride)
    cdef char* at = view.data
    for axis in range(last, -1, -1):
        index[axis] = position % axes[axis].length
        position //= axes[axis].length
        at += index[axis] * axes[axis].stride
    while left:
        rows = 0
        if side_by_side and index[last] == 0:
            rows = min(left // row.length, axes[last - 1].length - index[last - 1], <int64_t>MOST_ROWS)
        if rows > 1:
            count = rows * row.length
            for column in range(row.length):
                copy_line(
                    flat + column * itemsize, row.length * itemsize, at + column * row.stride,
                    Axis(rows, axes[last - 1].stride), itemsize, reading,
                )
            index[last - 1] += rows - 1
            at += (rows - 1) * axes[last - 1].stride
        else:
            count = min(left, row.length - index[last])
            copy_line(flat, itemsize, at, Axis(count, row.stride), itemsize, reading)
        flat += count * itemsize
        left -= count
        at -= index[last] * row.stride
        index[last] = 0
        for axis in range(last - 1, -1, -1):
            index[axis] += 1
            at += axes[axis].stride
            if index[axis] < axes[axis].length:
                break
            at -= index[axis] * axes[axis].stride
            index[axis] = 0


cdef void read_view(const View* view, int64_t offset, int64_t bytes, char* target) noexcept nogil:
    if bytes == 0:
        return
    if view.data == NULL:
        memset(target, 0, bytes)
    elif view.axes.empty():
        copy_bytes(target, view.data + offset, bytes)
    else:
        copy_strided(view, offset, bytes, target, True)


cdef void write_view(const View* view, int64_t offset, int64_t bytes, const char* source) noexcept nogil:
    if bytes == 0 or view.data == NULL:
        return
    if view.axes.empty():
        copy_bytes(view.data + offset, source, bytes)
    else:
        copy_strided(view, offset, bytes, <char*>source, False)
