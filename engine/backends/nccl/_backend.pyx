"""The back-end interface for one process set's tensors on one GPU of each rank."""

cimport cython
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from libcpp.deque cimport deque
from libcpp.vector cimport vector
from posix.unistd cimport usleep

from engine.backends._fiber cimport Fiber
from engine.backends._gpu cimport Fence, Gpu, GpuBackend, shared
from engine.backends._interface cimport (
    ALLGATHER, ALLREDUCE, ALLTOALL, BLOCKED, BROADCAST, DONE, MOVED, Backend, Operation,
)
from engine.backends._reduction cimport ADASUM
from engine.backends._sync cimport monotonic_ns, release
from engine.backends.nccl._api cimport NON_BLOCKING_STREAM, NOT_READY, Guard, Handle, UniqueId
from engine.backends.nccl._communicator cimport Communicator
from engine.backends.nccl._copies cimport allgather, alltoall, broadcast
from engine.backends.nccl._device cimport Device
from engine.backends.nccl._introductions cimport (
    NO_GPU_YET, NO_NCCL, NONE, SHARED_GPU, Introduction, Verdict, judge,
)
from engine.backends.nccl._mover cimport SPOIL, Mover, copying
from engine.backends.nccl._reductions cimport ON_HOST, Reductions
from engine.backends.nccl._staging cimport Staging
from engine.backends.nccl._workspace cimport Workspace

import hashlib
import os

from engine.net._placement import machine


cdef enum:
    BUFFER_BYTES = 64 << 20
    PINNED_BYTES = 16 << 20
    MS = 1000 * 1000
    # NCCL often fails because a rank has died. That is given time to be seen, so that the rank is named.
    BLAME_NS = 500 * MS
    FINISH_NS = 1000 * MS


@cython.final
cdef class NcclBackend(GpuBackend):
    """An operation is plain code on a fiber, which pauses where it would wait."""

    cdef Fiber fiber
    cdef list ranks  # global
    cdef Device device
    cdef Handle stream
    cdef Mover mover
    cdef Staging staging
    cdef Communicator communicator
    cdef Workspace work
    cdef Reductions reductions
    cdef Introduction own
    cdef Verdict verdict
    cdef Operation* operation
    cdef deque[Fence*] unfinished  # one after each operation
    cdef bint any_passed  # since the last inspection
    cdef bint aborted
    cdef bint closed

    def __init__(self, Backend host, Backend adasum, list ranks, settings):
        self.rank, self.size, self.ranks = host.rank, host.size, ranks
        self.verdict.obstacle = NO_GPU_YET
        self.own.deterministic = settings.deterministic
        self.own.rounds_halves = settings.gpu_half_sums
        self.mover = Mover()
        self.communicator = Communicator()
        self.communicator.fiber = &self.fiber

        self.staging = Staging()
        self.staging.host, self.staging.adasum, self.staging.mover = host, adasum, self.mover
        self.staging.fiber, self.staging.needs_host = &self.fiber, &self.needs_host
        self.staging.half = self.size * slot_bytes(settings.chunk_bytes or PINNED_BYTES, self.size)

        self.work = Workspace()
        self.work.communicator, self.work.mover = self.communicator, self.mover
        self.work.rank, self.work.size = self.rank, self.size
        self.work.share = slot_bytes(settings.chunk_bytes or BUFFER_BYTES, self.size)
        self.work.capacity = 2 * self.size * self.work.share
        self.work.sent.resize(self.size)
        self.work.sent_bytes.resize(self.size)
        self.work.received.resize(self.size)
        self.work.received_bytes.resize(self.size)
        self.reductions = Reductions()
        self.reductions.work = self.work

    cdef int attach(self, Gpu gpu) except -1:
        """What this allocates, it keeps: freeing would make the whole GPU wait."""
        cdef Device device = gpu
        cdef Guard guard
        cdef int lowest = 0, highest = 0
        host = (os.environ.get("NCCL_HOSTID") or machine()).encode(errors="surrogateescape")
        self.own.host = int.from_bytes(hashlib.sha256(host).digest()[:8], "little")
        self.own.nccl_version = device.platform.nccl_version
        self.own.is_hip = device.driver.is_hip
        memcpy(self.own.bus_id, device.bus_id, sizeof(device.bus_id))
        device.enter(&guard)
        if self.own.nccl_version:
            device.platform.check(
                device.driver.allocate(&self.work.buffer, self.work.capacity), "allocate the fusion buffer"
            )
            self.mover.moves.aborted = <int*>device.allocate_pinned(sizeof(int))
            self.mover.moves.aborted[0] = False
        device.platform.check(device.driver.priority_range(&lowest, &highest), "rank streams")
        device.platform.check(
            device.driver.create_stream(&self.stream, NON_BLOCKING_STREAM, highest), "create a stream"
        )
        self.mover.stream = self.work.stream = self.stream
        self.communicator.nccl = self.work.nccl = &device.platform.nccl
        self.device = self.mover.device = self.communicator.device = device
        return 0

    cdef int follow(self, Fence* fence) except -1 nogil:
        return self.device.order_after(self.stream, fence)

    cdef char* allocate(self, int64_t bytes) noexcept nogil:
        cdef Guard guard
        cdef char* memory = NULL
        self.device.enter(&guard)
        if self.device.driver.allocate_on(&memory, max(bytes, 1), self.stream) == 0:
            return memory
        if self.device.driver.is_hip:
            self.device.driver.clear_error()
        return NULL

    cdef int start(self, Operation* operation) except -1 nogil:
        self.operation = operation
        self.fiber.assign(run_task, <void*>self)
        return 0

    cdef int advance(self) except -1 nogil:
        cdef Guard guard
        if self.device is not None:
            self.device.enter(&guard)
        self.staging.moved = False
        self.fiber.resume()
        return DONE if not self.fiber.busy() else MOVED if self.staging.moved else BLOCKED

    cdef int is_at_work(self) noexcept nogil:
        return self.fiber.busy() or not self.unfinished.empty() or self.any_passed

    cdef int inspect(self) except -1 nogil:
        cdef Guard guard
        if self.device is None or self.aborted:
            return False
        self.device.enter(&guard)
        retire(self)
        if self.fiber.busy() or not self.unfinished.empty():
            self.communicator.is_busy()
        self.has_failed = 0 < self.communicator.failed_at < monotonic_ns() - BLAME_NS
        cdef bint any_passed = self.any_passed
        self.any_passed = False
        return any_passed

    cdef void abort(self) noexcept nogil:
        self.aborted = True
        if self.communicator.handle != NULL:
            release[int](self.mover.moves.aborted, True)
            self.communicator.abort(self.is_at_work())

    cdef void drain(self, int64_t deadline_ns) noexcept nogil:
        """Errors are of no interest any more. A GPU that has one is running nothing."""
        cdef Guard guard
        if self.device is None:
            return
        self.device.enter(&guard)
        while not self.communicator.has_ended() and monotonic_ns() < deadline_ns:
            usleep(500)
        if self.fiber.busy() and not mark_quietly(self):
            return
        while not self.unfinished.empty() and monotonic_ns() < deadline_ns:
            if self.device.driver.query_event(self.unfinished.front().event) == NOT_READY:
                usleep(500)
            else:
                retire_oldest(self)

    cdef int close(self, bint unused) except -1:
        cdef Guard guard
        if self.device is None or self.closed:
            return 0
        self.closed = True
        self.device.enter(&guard)
        with nogil:
            self.communicator.finish(monotonic_ns() + FINISH_NS)
            self.drain(monotonic_ns() + FINISH_NS)
        if not self.communicator.has_ended() or not self.unfinished.empty():
            Py_INCREF(self)  # the GPU or NCCL may yet use any of it
            return 0
        with nogil:
            free_resources(self)
        return 0

    def news(self):
        self.has_news = False
        if self.communicator.failed_at:
            return self.communicator.failure.decode(errors="replace")
        rank, other = self.ranks[self.verdict.rank], self.ranks[self.verdict.other]
        if self.verdict.obstacle == SHARED_GPU:
            return f"rank {other} and rank {rank} share a GPU; give each its own, by its local_rank()"
        if self.verdict.obstacle != NO_NCCL:
            return f"rank {other} and rank {rank} do not have the same release of NCCL"
        return self.device.platform.why_no_nccl or f"rank {rank} has no NCCL (its own warning says why)"


cdef int64_t slot_bytes(int64_t total, int size) noexcept:
    """A multiple of 32, so that half a slot is whole vectors."""
    return max(total // (2 * size) // 32, 1) * 32


cdef void free_resources(NcclBackend self) noexcept nogil:
    self.device.drop(self.latest)
    self.latest = NULL
    self.device.driver.destroy_stream(self.stream)
    if self.work.buffer != NULL:
        self.device.driver.free(self.work.buffer)
        self.device.driver.free_pinned(<char*>self.mover.moves.aborted)
    if self.staging.pinned.data != NULL:
        self.device.driver.free_pinned(self.staging.pinned.data)


# Fences

cdef int mark(NcclBackend self) except -1 nogil:
    cdef Fence* fence = self.device.mark(self.stream)
    self.unfinished.push_back(shared(fence))
    self.device.drop(self.latest)
    self.latest = fence
    return 0


cdef bint mark_quietly(NcclBackend self) noexcept with gil:
    try:
        mark(self)
    except Exception:
        return False
    return True


cdef void retire_oldest(NcclBackend self) noexcept nogil:
    release[int](&self.unfinished.front().passed, True)
    self.device.drop(self.unfinished.front())
    self.unfinished.pop_front()
    self.any_passed = True


cdef int retire(NcclBackend self) except -1 nogil:
    while not self.unfinished.empty() and self.device.has_passed(self.unfinished.front()):
        retire_oldest(self)
    return 0


# On the fiber

cdef int run_task(void* backend) except -1 nogil:
    return run(<NcclBackend>backend, (<NcclBackend>backend).operation)


cdef int run(NcclBackend self, Operation* op) except -1 nogil:
    if self.verdict.obstacle == NO_GPU_YET:
        introduce(self)
    cdef bint reduces = op.kind != BROADCAST and op.kind != ALLGATHER and op.kind != ALLTOALL
    if reduces and op.reduction.op == ADASUM:
        self.staging.run_adasum(op)
    elif self.verdict.obstacle != NONE or (reduces and self.reductions.choose(&op.reduction) == ON_HOST):
        self.staging.run(op)
    elif op.longest:
        run_over_nccl(self, op)
    if self.device is None:
        return 0
    self.mover.flush()
    if self.awaited:
        self.staging.wait_for_gpu()
    retire(self)
    return mark(self)


cdef int run_over_nccl(NcclBackend self, Operation* op) except -1 nogil:
    cdef int i
    if op.kind == BROADCAST:
        broadcast(self.work, op)
    elif op.kind == ALLGATHER:
        allgather(self.work, op)
    elif op.kind == ALLTOALL:
        alltoall(self.work, op)
    elif op.kind == ALLREDUCE:
        self.reductions.allreduce(op)
    else:
        self.reductions.reducescatter(op)
    # The results are handed out before they exist. If NCCL is aborted, they must not look like numbers.
    if not self.awaited:
        for i in range(self.size if op.kind == ALLGATHER or op.kind == ALLTOALL else 1):
            self.mover.add(SPOIL, copying(op.itemsize), &op.receives[i], 0, op.receives[i].bytes, NULL)
    return 0


cdef int introduce(NcclBackend self) except -1 nogil:
    """A rank that has joined may have no GPU yet. Then this operation is staged, and the next asks again."""
    cdef vector[Introduction] said = vector[Introduction](self.size)
    cdef vector[UniqueId] ids
    said[self.rank] = self.own
    said[self.rank].has_gpu = self.device is not None
    self.staging.allgather(<char*>said.data(), sizeof(Introduction))
    self.verdict = judge(said)
    self.has_news = self.verdict.obstacle != NONE and self.verdict.obstacle != NO_GPU_YET
    if self.verdict.obstacle != NONE:
        return 0
    self.reductions.deterministic = self.verdict.deterministic
    self.reductions.spans_hosts = self.verdict.spans_hosts
    self.reductions.rounds_halves = self.verdict.rounds_halves
    ids.resize(self.size)
    if self.rank == 0:
        self.communicator.settle(self.communicator.nccl.unique_id(&ids[0]))
    self.staging.allgather(<char*>ids.data(), sizeof(UniqueId))
    return self.communicator.start(&ids[0], self.rank, self.size)
