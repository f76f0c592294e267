"""Staging, which runs an operation on GPU tensors through pinned host memory and the CPU back end.

An operation is processed in *windows* that fit the pinned memory. All of this runs on the fiber.
"""

cimport cython
from libc.string cimport memcpy
from libcpp.vector cimport vector

from engine.backends._interface cimport ALLGATHER, ALLTOALL, BROADCAST, DONE, MOVED, REDUCESCATTER
from engine.backends._segment_lists cimport (
    Segment, append_segment, bytes_within, clear_list, extend_by_range, reset_lists,
)
from engine.backends._views cimport set_contiguous
from engine.backends.nccl._packer cimport PACK, UNPACK, Conversion, copying


@cython.final
cdef class Staging:
    cdef int on_host(self, Backend backend, Operation* op) except -1 nogil:
        cdef int status
        self.needs_host[0] = True
        backend.start(op)
        while True:
            status = backend.advance()
            if status == <int>DONE:
                break
            self.moved = status == <int>MOVED
            self.fiber.pause()
        self.needs_host[0] = False
        return 0

    cdef int wait_for_gpu(self) except -1 nogil:
        self.packer.flush()
        cdef GpuEvent* event = self.packer.device.record_event(self.packer.stream, 0)
        while not self.packer.device.has_passed(event):
            self.fiber.pause()
        self.packer.device.release_event(event)
        return 0

    cdef int allgather(self, char* parts, int64_t bytes) except -1 nogil:
        """Allgather host memory in place: the ranks' parts are adjacent, and this rank's is already there."""
        cdef View view
        cdef int rank
        set_contiguous(&view, parts, bytes * self.host.size, 1)
        self.window.kind = ALLGATHER
        self.window.longest = bytes
        reset_lists(&self.window.sends, 1)
        reset_lists(&self.window.receives, self.host.size)
        append_segment(&self.window.sends[0], &view, self.host.rank * bytes, bytes)
        for rank in range(self.host.size):
            append_segment(&self.window.receives[rank], &view, rank * bytes, bytes)
        return self.on_host(self.host, &self.window)

    cdef int run(self, Operation* op) except -1 nogil:
        """The kernels access the pinned memory directly. A rank without a GPU contributes zeros."""
        cdef Conversion copy = copying(op.itemsize)
        cdef int size = self.host.size, i
        cdef int sends = size if op.kind == ALLTOALL or op.kind == REDUCESCATTER else 1
        cdef int receives = size if op.kind == ALLTOALL or op.kind == ALLGATHER else 1
        cdef int64_t offset = 0, window = self.half // max(sends, receives) // 16 * 16, at
        cdef bint has_gpu = pin(self)
        self.window.kind, self.window.reduction, self.window.root = op.kind, op.reduction, op.root
        self.window.to_root = op.to_root
        while offset < op.longest:
            self.window.longest = min(window, op.longest - offset)
            reset_lists(&self.window.sends, sends)
            reset_lists(&self.window.receives, receives)
            for i in range(sends):
                at = i * window
                append_segment(
                    &self.window.sends[i], &self.pinned, at, bytes_within(&op.sends[i], offset, window)
                )
                if has_gpu and (op.kind != BROADCAST or op.root == self.host.rank):
                    self.packer.add(PACK, copy, &op.sends[i], offset, window, self.pinned.data + at)
            for i in range(receives):
                at = self.half + i * window
                append_segment(
                    &self.window.receives[i], &self.pinned, at, bytes_within(&op.receives[i], offset, window)
                )
            if has_gpu:  # This also waits until the previous window's result has been unpacked.
                self.wait_for_gpu()
            self.window.quantizer = op.quantizer
            extend_by_range(
                &self.window.errors, &op.errors, offset * 4 // op.itemsize, window * 4 // op.itemsize
            )
            self.on_host(self.host, &self.window)
            self.window.quantizer = NULL
            clear_list(&self.window.errors)
            for i in range(receives if has_gpu else 0):
                self.packer.add(
                    UNPACK, copy, &op.receives[i], offset, window, self.pinned.data + self.half + i * window
                )
            offset += window
        return 0

    cdef int run_adasum(self, Operation* op) except -1 nogil:
        """Adasum needs whole tensors, so they go through the pinned memory into a full-size buffer."""
        cdef Conversion copy = copying(op.itemsize)
        cdef bint has_gpu = pin(self)
        cdef vector[char] whole = vector[char](op.longest)
        cdef int64_t window = 2 * self.half, i
        cdef int64_t windows = (op.longest + window - 1) // window if has_gpu else 0
        cdef Segment segment
        cdef View view
        for i in range(windows):
            self.packer.add(PACK, copy, &op.sends[0], i * window, window, self.pinned.data)
            self.wait_for_gpu()
            memcpy(&whole[i * window], self.pinned.data, min(window, op.longest - i * window))
        set_contiguous(&view, whole.data(), op.longest, op.itemsize)
        self.window.kind, self.window.reduction = op.kind, op.reduction
        self.window.longest, self.window.itemsize, self.window.to_root = op.longest, op.itemsize, False
        reset_lists(&self.window.sends, 1)
        reset_lists(&self.window.receives, 1)
        for segment in op.sends[0].segments:
            append_segment(&self.window.sends[0], &view, segment.start, segment.end - segment.start)
        append_segment(&self.window.receives[0], &view, 0, op.longest)
        self.on_host(self.adasum, &self.window)
        for i in range(windows):
            memcpy(self.pinned.data, &whole[i * window], min(window, op.longest - i * window))
            self.packer.add(UNPACK, copy, &op.receives[0], i * window, window, self.pinned.data)
            self.wait_for_gpu()
        return 0


cdef int pin(Staging self) except -1 nogil:
    """Allocate the pinned memory at its first use. Return whether this rank has a GPU."""
    if self.packer.device is not None and self.pinned.data == NULL:
        set_contiguous(&self.pinned, self.packer.device.allocate_pinned(2 * self.half), 2 * self.half, 1)
    return self.pinned.data != NULL
