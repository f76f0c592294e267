"""One GPU, with its context, its events and the engine's kernels.

A thread has *entered* a device while that device is current on it; see `Device.enter`.
"""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc

from engine.backends._sync cimport add
from engine.backends.nccl._api cimport (
    CAPTURING, CUDA_HAS_MEMORY_POOLS, HIP_COHERENT, HIP_HAS_MEMORY_POOLS, NON_BLOCKING_STREAM, NOT_CAPTURING,
    NOT_READY, PORTABLE_AND_MAPPED, SUCCESS, THREADS, UNTIMED_EVENT,
)

import threading

from engine._errors import EngineError
from engine.backends.nccl import _kernel_image
from engine.backends.nccl._libraries import hip_compiler
from engine.backends.nccl._platform import platform_of


cdef dict opened = {}
cdef object opening = threading.Lock()


def open_device(vendor, int number):
    with opening:
        if (vendor, number) not in opened:
            try:
                opened[vendor, number] = Device(platform_of(vendor), number)
            except OSError as error:
                raise EngineError(f"the tensor is on {vendor.name}:{number}, but {error}") from None
    return opened[vendor, number]


def current_number(vendor):
    """The number of the GPU that a framework has made current on this thread."""
    cdef int number = 0
    cdef Platform platform
    try:
        platform = platform_of(vendor)
    except OSError as error:
        raise EngineError(f"the tensor is on a GPU, but {error}") from None
    platform.check(platform.driver.get_device(&number), "name the thread's GPU")
    return number


@cython.final
cdef class Device(Gpu):
    def __init__(self, Platform platform, int number):
        cdef Guard guard
        cdef Handle module = NULL
        cdef int device = 0, has_pools = False
        self.platform = platform
        self.driver = &platform.driver
        self.number = number
        self.name = f"{platform.vendor.name}:{number}"
        if not 0 <= number < (count := platform.count_gpus()):
            raise ValueError(f"the tensor is on {self.name}, but the driver sees {count} GPUs")
        platform.check(self.driver.find_device(&device, number), "find the GPU")
        platform.check(self.driver.bus_id(self.bus_id, sizeof(self.bus_id), device), "identify the GPU")
        if not self.driver.is_hip:
            platform.check(self.driver.primary_context(&self.context, device), "open the GPU")
        self.enter(&guard)
        cdef bytes image = (
            _kernel_image.for_hip(hip_compiler(platform.library)) if self.driver.is_hip
            else _kernel_image.PTX.read_bytes()
        )
        platform.check(self.driver.load_module(&module, <const char*>image), "load the engine's kernels")
        platform.check(self.driver.find_kernel(&self.pack_kernel, module, "engine_pack"), "find a kernel")
        platform.check(self.driver.find_kernel(&self.poison_kernel, module, "engine_poison"), "find a kernel")
        platform.check(self.driver.find_kernel(&self.reduce_kernel, module, "engine_reduce"), "find a kernel")
        if self.driver.attribute(
            &has_pools, HIP_HAS_MEMORY_POOLS if self.driver.is_hip else CUDA_HAS_MEMORY_POOLS, device
        ):
            has_pools = False
            platform.clear_error()
        self.results = ResultAllocator(self, platform, has_pools)
        self.launched = self.new_event()

    def shared_memory(self, int64_t bytes):
        """Return the address of pinned memory that both the host and the GPU can use. It is never freed."""
        return <uintptr_t>self.allocate_pinned(bytes)

    cdef int enter(self, Guard* guard) except -1 nogil:
        """Make this GPU current on the calling thread, until the guard goes out of scope.

        CUDA's runtime reports GPU 0 for a thread that has no device, and restoring that would create a
        context on GPU 0. So this asks the driver instead, and a thread that had no context keeps this GPU's.
        """
        cdef Handle context = NULL
        cdef int number = 0
        guard.driver = self.driver
        if self.driver.is_hip:
            self.platform.check(self.driver.get_device(&number), "name the thread's GPU")
            if number != self.number:
                self.platform.check(self.driver.set_device(self.number), "switch GPUs")
                guard.device = number
        else:
            self.platform.check(self.driver.get_context(&context), "name the thread's GPU")
            if context != self.context:
                self.platform.check(self.driver.set_context(self.context), "switch GPUs")
                guard.context = context
        # In the default capture mode, even a query here would invalidate another thread's graph capture.
        self.driver.swap_capture_mode(&guard.capture_mode)
        guard.undo = restore_thread
        return 0

    cdef bint is_current(self) noexcept nogil:
        cdef int number = -1
        return self.driver.get_device(&number) == SUCCESS and number == self.number

    cdef int finish_all(self) except -1 nogil:
        cdef Guard guard
        self.enter(&guard)
        return self.platform.check(self.driver.finish_device(), "finish its work")

    cdef int transfer(
        self, char* target, char* source, int64_t bytes, void* stream, bint to_host
    ) except -1 nogil:
        cdef Guard guard
        self.enter(&guard)
        cdef int status = (
            SUCCESS if not bytes else self.driver.copy_to_host(target, source, bytes, stream) if to_host
            else self.driver.copy_from_host(target, source, bytes, stream)
        )
        return self.platform.check(status or self.driver.finish_stream(stream), "copy a tensor")

    cdef Handle new_stream(self) except NULL nogil:
        """Create a stream of the highest priority. The thread must have entered the device."""
        cdef Handle stream = NULL
        cdef int lowest = 0, highest = 0
        self.platform.check(self.driver.priority_range(&lowest, &highest), "read the stream priorities")
        self.platform.check(
            self.driver.create_stream(&stream, NON_BLOCKING_STREAM, highest), "create a stream"
        )
        return stream

    cdef Handle new_event(self) except NULL nogil:
        """The thread must have entered the device."""
        cdef Handle event = NULL
        self.platform.check(self.driver.create_event(&event, UNTIMED_EVENT), "create an event")
        return event

    cdef GpuEvent* record_event(self, void* stream, uint64_t capture) except NULL nogil:
        cdef Guard guard
        self.enter(&guard)
        self.lock.lock()
        cdef GpuEvent* event = self.unused
        if event != NULL:
            self.unused = event.next_unused
        self.events_recorded += 1
        cdef uint64_t serial = self.events_recorded
        self.lock.unlock()
        if event == NULL:
            event = <GpuEvent*>calloc(1, sizeof(GpuEvent))
            if event == NULL:
                with gil:
                    raise MemoryError
        event.stream, event.capture, event.serial = stream, capture, serial
        event.users = 1
        event.passed = event.holds_default_stream = False
        cdef int status = SUCCESS
        if event.handle == NULL:
            status = self.driver.create_event(&event.handle, UNTIMED_EVENT)
        status = status or self.driver.record_event(event.handle, stream)
        if status:
            self.release_event(event)
        self.platform.check(status, "record an event")
        return event

    cdef void release_event(self, GpuEvent* event) noexcept nogil:
        if event != NULL and add[int](&event.users, -1) == 0:
            self.lock.lock()
            event.next_unused = self.unused
            self.unused = event
            self.lock.unlock()

    cdef int order_after(self, void* stream, GpuEvent* event) except -1 nogil:
        cdef Guard guard
        self.enter(&guard)
        return self.platform.check(self.driver.wait_for_event(stream, event.handle, 0), "order two streams")

    cdef int has_passed(self, GpuEvent* event) except -1 nogil:
        cdef Guard guard
        self.enter(&guard)
        cdef int status = self.driver.query_event(event.handle)
        if status != NOT_READY:
            self.platform.check(status, "finish its work")
        else:
            self.platform.clear_error()
        return status == SUCCESS

    cdef uint64_t capture_of(self, void* stream) except? 0 nogil:
        cdef Guard guard
        cdef int status = NOT_CAPTURING
        cdef uint64_t capture = 0
        if stream == NULL:  # The default stream can never be captured.
            return 0
        self.enter(&guard)
        self.platform.check(
            self.driver.capture_status(stream, &status) if self.driver.is_hip
            else self.driver.capture_info(stream, &status, &capture, NULL, NULL, NULL),
            "look at the tensor's stream",
        )
        if status != NOT_CAPTURING and self.driver.is_hip:
            with gil:
                raise ValueError("its stream is capturing a graph, which on ROCm cannot hold a collective")
        return capture if status == CAPTURING else 0

    cdef int copy_result(
        self, char* memory, char* target, int64_t bytes, void* stream, bint wait
    ) except -1 nogil:
        cdef Guard guard
        self.enter(&guard)
        cdef int status = self.driver.copy(target, memory, bytes, stream) if bytes else SUCCESS
        self.results.release(memory, stream)
        if wait:
            status = status or self.driver.finish_stream(stream)
        return self.platform.check(status, "copy a result")

    cdef void free(self, char* memory) noexcept nogil:
        cdef Guard guard
        self.enter(&guard)
        self.results.discard(memory)

    cdef char* allocate_pinned(self, int64_t bytes) except NULL nogil:
        cdef Guard guard
        cdef char* memory = NULL
        cdef unsigned flags = PORTABLE_AND_MAPPED | (HIP_COHERENT if self.driver.is_hip else 0)
        self.enter(&guard)
        self.platform.check(self.driver.allocate_pinned(&memory, bytes, flags), "pin host memory")
        return memory

    cdef int launch(self, Handle kernel, unsigned blocks, void* arguments, Handle stream) except -1 nogil:
        """The thread must have entered the device."""
        return self.platform.check(
            self.driver.launch(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, &arguments, NULL),
            "launch a kernel",
        )


cdef void restore_thread(Guard* guard) noexcept nogil:
    guard.driver.swap_capture_mode(&guard.capture_mode)
    if guard.context != NULL:
        guard.driver.set_context(guard.context)
    if guard.device >= 0:
        guard.driver.set_device(guard.device)
