"""The stream on which a back end enqueues its work, and the events that order it with streams and graphs.

A common launch order is not enough for NCCL: the kernels of two communicators must also never be in flight on
one GPU at the same time. So each operation waits for the device's `launched` event, and records it
afterwards. A graph does the same through event nodes, which also keep a replay and another operation from
using the fusion buffer at once.

A captured operation goes on the device's capture stream. The back end's own stream thus never joins a
capture, and its events can be queried at any time. The calling thread must have entered the device.
"""

cimport cython
from posix.unistd cimport usleep

from engine.backends._gpu cimport shared
from engine.backends._sync cimport add, exchange, load, monotonic_ns, release
from engine.backends.nccl._api cimport (
    EXTERNAL_EVENT, MOVE_REFERENCES, NOT_CAPTURING, NOT_READY, NO_DESTRUCTOR_SYNC, Guard,
)

from engine._errors import EngineError


@cython.final
@cython.no_gc
cdef class BackendStream:
    def __dealloc__(self):
        if self.device is not None:
            self.device.release_event(self.latest)

    cdef int open(self, Device device) except -1:
        self.flags = <Flags*>device.allocate_pinned(sizeof(Flags))
        self.flags[0] = Flags(False, False)
        self.handle = device.new_stream()
        self.replayed = device.new_event()
        self.device = device
        return 0

    cdef int wait_for_inputs(self, Handle stream) except -1 nogil:
        """Of the default stream's events, the last is enough.

        That does not hold for any other address, which a new stream may have been given between two events.
        """
        cdef GpuEvent* last = NULL
        cdef GpuEvent* event
        for event in self.inputs:
            if event.stream != NULL:
                self.device.order_after(stream, event)
            elif last == NULL or event.serial > last.serial:
                last = event
        return 0 if last == NULL else self.device.order_after(stream, last)

    # From `begin` to `end`, the caller must be next in the launch order.

    cdef Handle begin(self) except NULL nogil:
        self.wait_for_inputs(self.handle)
        if self.device.last_stream != self.handle:
            wait_for_launched(self, self.handle, 0)
        return self.handle

    cdef int end(self) except -1 nogil:
        self.device.last_stream = NULL if load(&self.device.graphs) else self.handle
        return self.device.platform.check(
            self.device.driver.record_event(self.device.launched, self.handle), "record an event"
        )

    cdef int record_completion(self) except -1 nogil:
        set_latest(self, self.device.record_event(self.handle, 0))
        self.unfinished.push_back(shared(self.latest))
        return 0

    # Graphs

    cdef int is_capture_open(self) except -1 nogil:
        """Whether all input events belong to one capture, and that capture has not ended."""
        cdef uint64_t capture = self.inputs.front().capture
        cdef GpuEvent* event
        for event in self.inputs:
            if event.capture != capture or self.device.capture_of(event.stream) != capture:
                return False
        return True

    cdef Handle begin_captured(self) except NULL nogil:
        cdef uint64_t capture = self.inputs.front().capture
        if self.device.capture_stream == NULL:
            self.device.capture_stream = self.device.new_stream()
        cdef Handle stream = self.device.capture_stream
        cdef bint is_first = self.device.capture_of(stream) != capture
        self.wait_for_inputs(stream)
        if is_first:
            wait_for_launched(self, stream, EXTERNAL_EVENT)
        if self.last_capture != capture:
            self.last_capture = capture
            count_graph(self)
        self.device.last_stream = NULL
        return stream

    cdef int end_captured(self) except -1 nogil:
        cdef Handle stream = self.device.capture_stream
        # Part of the operation may then be running for real.
        if self.device.capture_of(stream) != self.last_capture:
            with gil:
                raise EngineError("a graph capture ended while a collective was being recorded in it")
        self.device.platform.check(
            self.device.driver.record_event_with(self.device.launched, stream, EXTERNAL_EVENT)
            or self.device.driver.record_event_with(self.replayed, stream, EXTERNAL_EVENT),
            "record an event in a graph",
        )
        set_latest(self, self.device.record_event(stream, self.last_capture))
        return 0

    # Tracking work in flight

    cdef int retire(self) except -1 nogil:
        while not self.unfinished.empty() and self.device.has_passed(self.unfinished.front()):
            retire_oldest(self)
        return 0

    cdef bint is_replaying(self) noexcept nogil:
        """Unlike the other methods, this enters the device itself."""
        cdef Guard guard
        if not load(&self.graphs):
            return False
        self.device.enter(&guard)
        return self.device.driver.query_event(self.replayed) == NOT_READY

    cdef int64_t replay_stalled_ns(self) noexcept nogil:
        """Return for how long a replay has been in flight without finishing any operation."""
        cdef int64_t now = monotonic_ns()
        if not self.is_replaying() or exchange[int](&self.flags.has_progressed, False):
            self.progressed_at = now
        return now - self.progressed_at

    cdef void drain(self, int64_t deadline_ns) noexcept nogil:
        """Wait for the work in flight. An error counts as completion, since a failed GPU runs nothing."""
        while not self.unfinished.empty() and monotonic_ns() < deadline_ns:
            if self.device.driver.query_event(self.unfinished.front().handle) == NOT_READY:
                usleep(500)
            else:
                retire_oldest(self)

    cdef void close(self) noexcept nogil:
        """Call this only once the GPU has finished and no graph is left."""
        self.device.driver.destroy_stream(self.handle)
        self.device.driver.destroy_event(self.replayed)
        self.device.driver.free_pinned(<char*>self.flags)


cdef void set_latest(BackendStream self, GpuEvent* event) noexcept nogil:
    self.device.release_event(self.latest)
    self.latest = event


cdef void retire_oldest(BackendStream self) noexcept nogil:
    release[int](&self.unfinished.front().passed, True)
    self.device.release_event(self.unfinished.front())
    self.unfinished.pop_front()
    self.any_passed = True


cdef int wait_for_launched(BackendStream self, Handle stream, unsigned flags) except -1 nogil:
    return self.device.platform.check(
        self.device.driver.wait_for_event(stream, self.device.launched, flags), "order two streams"
    )


cdef int count_graph(BackendStream self) except -1 nogil:
    """Count the graph as live, and attach a user object whose destructor tells us when it is gone."""
    cdef Handle graph = NULL, user_object = NULL
    cdef int status = NOT_CAPTURING
    self.device.platform.check(
        self.device.driver.capture_info(self.device.capture_stream, &status, NULL, &graph, NULL, NULL)
        or self.device.driver.create_user_object(
            &user_object, <void*>self, forget_graph, 1, NO_DESTRUCTOR_SYNC
        ),
        "follow the life of a graph",
    )
    add[int](&self.graphs, 1)
    add[int](&self.device.graphs, 1)
    self.progressed_at = monotonic_ns()
    return self.device.platform.check(
        self.device.driver.retain_user_object(graph, user_object, 1, MOVE_REFERENCES),
        "follow the life of a graph",
    )


cdef void forget_graph(void* stream) noexcept nogil:
    """This runs on a driver thread. The stream's count goes last, because at 0 the back end may be freed."""
    add[int](&(<BackendStream>stream).device.graphs, -1)
    add[int](&(<BackendStream>stream).graphs, -1)
