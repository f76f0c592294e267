"""The GPU back end of one process set, with one GPU on each rank.

Before the first operation, the ranks exchange their peer info and choose a *transport*: NCCL, or CUDA IPC if
they share a GPU. If neither can be used, operations are *staged* through host memory and the CPU back end. A
*replay* is a launch of a CUDA graph in which an operation was captured.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uint64_t
from libc.stdio cimport fprintf, stderr
from libc.string cimport memcpy
from libcpp.vector cimport vector
from posix.unistd cimport usleep

from engine.backends._fiber cimport Fiber
from engine.backends._gpu cimport CAPTURE_OVER, NOT_WARMED_UP, NO_FAULT, STAGED, Gpu, GpuBackend, GpuEvent
from engine.backends._interface cimport (
    ALLGATHER, ALLREDUCE, ALLTOALL, BLOCKED, BROADCAST, DONE, MOVED, REDUCESCATTER, Backend, Operation,
)
from engine.backends._quantizer cimport in_whole_blocks
from engine.backends._reduction cimport ADASUM
from engine.backends._sync cimport load, monotonic_ns, store
from engine.backends.nccl._api cimport Guard, UniqueId
from engine.backends.nccl._communicator cimport NcclCommunicator
from engine.backends.nccl._copies cimport allgather, alltoall, broadcast, send_receive
from engine.backends.nccl._device cimport Device
from engine.backends.nccl._ipc cimport Ipc
from engine.backends.nccl._ordered cimport OrderedReductions
from engine.backends.nccl._packer cimport POISON, Packer, copying
from engine.backends.nccl._peer_info cimport (
    NOT_STAGED, NO_GPU_YET, NO_IPC, NO_NCCL, SHARED_GPU, PeerInfo, TransportChoice, choose_transport,
)
from engine.backends.nccl._reductions cimport ON_HOST, Reductions
from engine.backends.nccl._sequencer cimport LaunchSequencer
from engine.backends.nccl._staging cimport Staging
from engine.backends.nccl._stream cimport BackendStream
from engine.backends.nccl._teardown cimport Teardown
from engine.backends.nccl._transport cimport Transport
from engine.backends.nccl._workspace cimport Workspace

import hashlib
import os
import threading

from engine.net._placement import machine


cdef enum:
    BUFFER_BYTES = 64 << 20
    PAIR_BUFFER_BYTES = 16 << 20  # smaller, because a rank may have many pairs
    PINNED_BYTES = 16 << 20
    NCCL_THAT_SHARES_GPUS = 23000
    # An NCCL error is often caused by a rank's death. Reporting it is delayed for this long, so that the
    # death is detected first and the error can name the rank.
    DIAGNOSIS_NS = 500_000_000
    # A longer gap between two inspections means that the process was suspended.
    SUSPENSION_NS = 1_000_000_000


@cython.final
cdef class NcclBackend(GpuBackend):
    """Each operation runs as blocking code on a fiber, which pauses wherever it would have to wait."""

    cdef Fiber fiber
    cdef list ranks  # the members' global ranks
    cdef bint is_pair
    cdef Device device
    cdef BackendStream stream
    cdef Packer packer
    cdef Staging staging
    cdef LaunchSequencer sequencer
    cdef NcclCommunicator communicator
    cdef Ipc ipc
    cdef Workspace work
    cdef Reductions reductions
    cdef Teardown teardown
    cdef PeerInfo own
    cdef TransportChoice choice
    cdef Operation* operation
    cdef bint aborted
    cdef bint closed
    cdef bint is_abandoned  # the process is exiting with live graphs, so nothing is freed
    # If a replay makes no progress, a peer that has left is blamed after `stuck_ns`, a warning is printed
    # after `report_ns`, and the communicator fails after `fail_ns`.
    cdef int64_t stuck_ns, report_ns, fail_ns
    cdef bint has_reported
    cdef int64_t inspected_at

    def __init__(self, Backend host, Backend adasum, list ranks, bint is_pair, settings):
        self.rank, self.size, self.ranks, self.is_pair = host.rank, host.size, ranks, is_pair
        self.choice.staging_reason = NO_GPU_YET
        self.own.deterministic = settings.deterministic
        self.own.rounds_halves = settings.gpu_half_sums
        self.own.allows_ipc = settings.gpu_ipc
        self.stuck_ns = settings.peer_timeout * 1e9
        if not settings.stall_check_disable:
            self.report_ns = settings.stall_check_time_seconds * 1e9
            self.fail_ns = settings.stall_shutdown_time_seconds * 1e9
        self.stream = BackendStream()
        self.packer = Packer()

        self.staging = Staging()
        self.staging.host, self.staging.adasum, self.staging.packer = host, adasum, self.packer
        self.staging.fiber, self.staging.needs_host = &self.fiber, &self.needs_host
        self.staging.half = in_whole_blocks(
            self.size * slot_bytes(settings.chunk_bytes or PINNED_BYTES, self.size)
        )
        self.sequencer = LaunchSequencer()
        self.sequencer.staging = self.staging

        self.work = Workspace()
        self.work.packer, self.work.rank, self.work.size = self.packer, self.rank, self.size
        self.work.share = slot_bytes(
            settings.chunk_bytes or (PAIR_BUFFER_BYTES if is_pair else BUFFER_BYTES), self.size
        )
        self.work.capacity = 2 * self.size * self.work.share
        self.work.clear()
        self.reductions = Reductions()
        self.reductions.ordered = OrderedReductions()
        self.reductions.work = self.reductions.ordered.work = self.work

        self.communicator, self.ipc = NcclCommunicator(), Ipc()
        self.reductions.communicator = self.communicator
        self.communicator.fiber, self.ipc.slot = &self.fiber, 2 * self.work.share
        self.teardown = Teardown()
        self.teardown.stream, self.teardown.work, self.teardown.staging = self.stream, self.work, self.staging
        self.teardown.rank = ranks[self.rank]

    cdef int attach(self, Gpu gpu) except -1:
        """The fusion buffer is kept until teardown, because freeing device memory synchronizes the GPU."""
        cdef Device device = gpu
        cdef Transport transport
        cdef Guard guard
        host = (os.environ.get("NCCL_HOSTID") or machine()).encode(errors="surrogateescape")
        self.own.host = int.from_bytes(hashlib.sha256(host).digest()[:8], "little")
        self.own.nccl_version = device.platform.nccl_version
        self.own.is_hip = device.driver.is_hip
        self.own.allows_ipc &= not device.driver.is_hip
        self.own.nccl_shares_gpus = (
            self.own.nccl_version >= NCCL_THAT_SHARES_GPUS
            and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        )
        memcpy(self.own.bus_id, device.bus_id, sizeof(device.bus_id))
        device.enter(&guard)
        if self.work.buffer == NULL:
            device.platform.check(
                device.driver.allocate(&self.work.buffer, self.work.capacity), "allocate the fusion buffer"
            )
        self.stream.open(device)
        self.packer.args.flags, self.packer.stream = self.stream.flags, self.stream.handle
        self.communicator.nccl = &device.platform.nccl
        for transport in (self.communicator, self.ipc):
            transport.device, transport.packer = device, self.packer
            transport.rank, transport.size = self.rank, self.size
        self.device = self.packer.device = device
        return 0

    cdef int wait_for_event(self, GpuEvent* event) except -1 nogil:
        self.stream.inputs.push_back(event)
        return 0

    cdef GpuEvent* latest(self) noexcept nogil:
        return self.stream.latest

    cdef char* allocate(self, int64_t bytes, bint captured) noexcept nogil:
        cdef Guard guard
        self.device.enter(&guard)
        return self.device.results.allocate(bytes, self.stream.handle, captured)

    cdef int start(self, Operation* operation) except -1 nogil:
        self.operation = operation
        self.fault = NO_FAULT
        if stays_on_gpu(self, operation):  # Propose now, so that a later call cannot overtake this one.
            self.sequencer.try_to_propose(self.submitted_at)
        self.fiber.assign(run_task, <void*>self)
        return 0

    cdef int advance(self) except -1 nogil:
        cdef Guard guard
        if self.device is not None:
            self.device.enter(&guard)
        self.staging.moved = False
        self.fiber.resume()
        return DONE if not self.fiber.busy() else MOVED if self.staging.moved else BLOCKED

    cdef bint needs_watching(self) noexcept nogil:
        return is_busy(self) or load(&self.stream.graphs)

    cdef bint is_at_work(self) noexcept nogil:
        return is_busy(self) or self.stream.is_replaying()

    cdef int inspect(self) except -1 nogil:
        cdef Guard guard
        if self.device is None or self.aborted:
            return False
        self.device.enter(&guard)
        self.stream.retire()
        if self.work.transport != NULL:
            inspect_replays(self)
            if self.is_at_work():
                (<Transport>self.work.transport).inspect()
            self.has_failed = 0 < (<Transport>self.work.transport).failed_at < monotonic_ns() - DIAGNOSIS_NS
        cdef bint any_passed = self.stream.any_passed
        self.stream.any_passed = False
        return any_passed

    cdef void interrupt(self) noexcept nogil:
        self.teardown.abort(True)

    cdef void abort(self) noexcept nogil:
        self.aborted = True
        self.sequencer.deregister()
        self.teardown.abort(self.is_at_work())

    cdef void drain(self, int64_t deadline_ns) noexcept nogil:
        cdef Guard guard
        if self.device is None:
            return
        self.device.enter(&guard)
        # NCCL's abort waits for live graphs.
        if self.work.transport != NULL and not load(&self.stream.graphs):
            while (<Transport>self.work.transport).is_aborting() and monotonic_ns() < deadline_ns:
                usleep(500)
        if not self.fiber.busy() or try_record_completion(self):
            self.stream.drain(deadline_ns)

    cdef void begin_closing(self) noexcept nogil:
        self.sequencer.deregister()
        # At exit, an abort would wait for the graphs, and would then call NCCL while CUDA is being unloaded.
        self.is_abandoned = load(&self.stream.graphs) and is_exiting()
        if self.device is not None and not self.is_abandoned:
            self.teardown.begin()

    cdef int close(self, bint unused) except -1:
        cdef bint is_freed
        if self.device is None or self.closed:
            return 0
        self.closed = True
        with nogil:
            self.begin_closing()
            is_freed = not self.is_abandoned and self.teardown.wait()
        if not is_freed:
            Py_INCREF(self)  # The GPU, NCCL or a graph may still use this object, so it is leaked.
        return 0

    def explain(self):
        self.has_warning = False
        if self.has_failed:
            return (<Transport>self.work.transport).failure.decode(errors="replace")
        rank, other = self.ranks[self.choice.rank], self.ranks[self.choice.other]
        sharing = f"rank {other} and rank {rank} share a GPU"
        if self.choice.staging_reason == SHARED_GPU:
            return (
                f"{sharing}, and CUDA IPC needs NVIDIA's GPUs, one host and ENGINE_GPU_IPC=1; "
                "give each rank its own GPU, by its local_rank()"
            )
        if self.choice.staging_reason == NO_IPC:
            why = self.ipc.failure.c_str().decode(errors="replace")
            return f"{sharing}, and rank {self.ranks[self.ipc.failed_rank]} cannot use CUDA IPC ({why})"
        if self.choice.staging_reason != NO_NCCL:
            return f"rank {other} and rank {rank} do not have the same release of NCCL"
        return self.device.platform.why_no_nccl or f"rank {rank} has no NCCL (its own warning says why)"


cdef int64_t slot_bytes(int64_t total, int size) noexcept:
    """Return the size of a slot. It is a multiple of 32, so that half a slot holds whole vectors."""
    return max(total // (2 * size) // 32, 1) * 32


cdef bint is_busy(NcclBackend self) noexcept nogil:
    return (
        self.fiber.busy() or not self.stream.unfinished.empty() or self.stream.any_passed
        or (self.choice.staging_reason == NOT_STAGED and (<Transport>self.work.transport).has_unread_data())
    )


cdef bint is_exiting() noexcept with gil:
    return not threading.main_thread().is_alive()


cdef bint try_record_completion(NcclBackend self) noexcept with gil:
    try:
        self.stream.record_completion()
    except Exception:
        return False
    return True


cdef void inspect_replays(NcclBackend self) noexcept nogil:
    """Detect a stalled replay. The core's stall check cannot, because the host takes no part in a replay."""
    cdef int64_t now = monotonic_ns()
    if self.inspected_at and now - self.inspected_at > SUSPENSION_NS:
        self.stream.progressed_at = now
    self.inspected_at = now
    cdef int64_t stalled_ns = self.stream.replay_stalled_ns()
    self.is_stuck = stalled_ns > self.stuck_ns
    if 0 < self.report_ns < stalled_ns and not self.has_reported:
        fprintf(
            stderr,
            "engine: rank %d has waited %.0f s for a collective in a CUDA graph; every rank of the process "
            "set must replay the same graphs, in the same order\n",
            self.teardown.rank, stalled_ns / 1e9,
        )
    self.has_reported = 0 < self.report_ns < stalled_ns
    if 0 < self.fail_ns < stalled_ns:
        (<Transport>self.work.transport).fail("not every rank has replayed a CUDA graph in time")


cdef bint stays_on_gpu(NcclBackend self, Operation* op) noexcept nogil:
    if self.choice.staging_reason != NOT_STAGED or op.quantizer != NULL:
        return False
    return op.kind not in (ALLREDUCE, REDUCESCATTER) or self.reductions.choose(&op.reduction) != ON_HOST


# The functions below run on the fiber.

cdef int run_task(void* backend) except -1 nogil:
    if (<NcclBackend>backend).captured:
        capture(<NcclBackend>backend, (<NcclBackend>backend).operation)
    else:
        run(<NcclBackend>backend, (<NcclBackend>backend).operation)
    (<NcclBackend>backend).stream.inputs.clear()
    return 0


cdef int run(NcclBackend self, Operation* op) except -1 nogil:
    self.packer.stream = self.stream.handle
    if self.choice.staging_reason == NO_GPU_YET:
        set_up_transport(self)
    if stays_on_gpu(self, op):
        self.sequencer.wait(self.submitted_at, False)
        self.stream.begin()
        enqueue(self, op)
        self.stream.end()
        self.sequencer.finish()
    else:
        self.stream.wait_for_inputs(self.stream.handle)
        if op.kind == ALLREDUCE and op.reduction.op == ADASUM:
            self.staging.run_adasum(op)
        else:
            self.staging.run(op)
    if self.device is None:
        return 0
    self.packer.flush()
    if self.awaited:
        self.staging.wait_for_gpu()
        while load(&self.stream.flags.aborted):  # The result is invalid, and the engine is about to halt.
            self.fiber.pause()
    self.stream.retire()
    return self.stream.record_completion()


cdef int capture(NcclBackend self, Operation* op) except -1 nogil:
    """Record an operation in a graph, or set `fault`.

    The transport must be running already, since starting NCCL would invalidate the capture. A staged
    operation cannot be captured, since the host takes no part in a replay.
    """
    if not stays_on_gpu(self, op):
        self.fault = NOT_WARMED_UP if self.choice.staging_reason == NO_GPU_YET else STAGED
        return 0
    if self.sequencer.wait(self.submitted_at, not self.stream.is_capture_open()):
        self.fault = CAPTURE_OVER
    else:
        self.packer.stream = self.stream.begin_captured()
        enqueue(self, op)
        self.stream.end_captured()
    self.sequencer.finish()
    return 0


cdef int enqueue(NcclBackend self, Operation* op) except -1 nogil:
    cdef int i, results = self.size if op.kind == ALLGATHER or op.kind == ALLTOALL else 1
    if not op.longest:
        return 0
    if self.is_pair:
        send_receive(self.work, op)
        results = self.rank != op.root
    elif op.kind == BROADCAST:
        broadcast(self.work, op)
    elif op.kind == ALLGATHER:
        allgather(self.work, op)
    elif op.kind == ALLTOALL:
        alltoall(self.work, op)
    elif op.kind == ALLREDUCE:
        self.reductions.allreduce(op)
    else:
        self.reductions.reducescatter(op)
    if self.awaited:
        return self.packer.flush()
    # The caller gets the results before the GPU has computed them. If the operation is then aborted, the
    # poison kernel overwrites them with NaN, so that garbage cannot pass for a gradient.
    for i in range(results):
        self.packer.add(POISON, copying(op.itemsize), &op.receives[i], 0, op.receives[i].bytes, NULL)
    return self.packer.finish()


cdef int set_up_transport(NcclBackend self) except -1 nogil:
    """Exchange peer info, and start the transport that follows from it.

    A rank that has joined may not have a GPU yet. The current operation is then staged, and the next one
    tries again.
    """
    cdef vector[PeerInfo] peers = vector[PeerInfo](self.size)
    cdef vector[uint64_t] hosts
    cdef PeerInfo each
    peers[self.rank] = self.own
    peers[self.rank].has_gpu = self.device is not None
    self.staging.allgather(<char*>peers.data(), sizeof(PeerInfo))
    cdef TransportChoice choice = choose_transport(peers)
    if choice.staging_reason == NOT_STAGED:
        for each in peers:
            hosts.push_back(each.host)
        self.reductions.ordered.find_hierarchy(hosts)
        self.reductions.deterministic = choice.deterministic
        self.reductions.rounds_halves = choice.rounds_halves
        if not choice.uses_ipc:
            start_nccl(self)
        elif not start_ipc(self):
            choice.staging_reason = NO_IPC
    self.choice = choice
    self.has_warning = choice.staging_reason != NOT_STAGED and choice.staging_reason != NO_GPU_YET
    return 0


cdef int start_ipc(NcclBackend self) except -1 nogil:
    store(&self.work.transport, <PyObject*>self.ipc)
    return self.ipc.connect(self.staging)


cdef int start_nccl(NcclBackend self) except -1 nogil:
    """This follows the launch order, since it may wait for the GPU, and so for other sets' peers."""
    cdef vector[UniqueId] ids = vector[UniqueId](self.size)
    store(&self.work.transport, <PyObject*>self.communicator)
    self.reductions.has_nccl = True
    if self.rank == 0:
        self.communicator.wait_for_call(self.communicator.nccl.unique_id(&ids[0]))
    self.staging.allgather(<char*>ids.data(), sizeof(UniqueId))
    self.sequencer.wait(0, False)
    self.communicator.start(&ids[0])
    self.sequencer.finish()
    return 0
