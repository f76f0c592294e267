"""Reading straight from a peer's memory, and going through the buffers wherever that cannot be done."""

import ctypes
import errno
import os
import platform
import struct
from contextlib import suppress

import numpy as np
import pytest

import engine
from support.ranks import Job
from support.reference import assert_same, sample

LENGTH = 60_000  # too long to travel with an announcement
ROW_COUNTS = 200  # a bound on their bytes
PROCESS_VM_READV = {"x86_64": 310, "aarch64": 270}


def forbid_reading_other_processes():
    """Install a seccomp filter, as a container's runtime does."""
    load_number, jump_if_equal, give, error, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, PROCESS_VM_READV[platform.machine()]),
        (give, 0, 0, error | errno.EPERM),
        (give, 0, 0, allow),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(seccomp, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(program))) == 0


def may_read(pid):
    """The kernel checks the same right when this file is opened. Yama denies it to a sibling."""
    with suppress(PermissionError), open(f"/proc/{pid}/mem", "rb"):
        return True
    return False


def copy_in_every_way(rank, size, relay=np.array):
    """Return the bytes that this rank has read in a single copy, and those that it has read from buffers."""
    before = engine.global_process_set._port.comm.traffic()
    arrays = [sample(seed, (LENGTH,)) for seed in range(size)]
    assert_same(engine.broadcast_(relay(arrays[rank]), 1), arrays[1])
    assert_same(engine.allgather(relay(arrays[rank])), np.concatenate(arrays))
    parts = [np.split(each, size)[rank] for each in arrays]
    assert_same(engine.alltoall(relay(arrays[rank])), np.concatenate(parts))
    after = engine.global_process_set._port.comm.traffic()
    return tuple(after[key] - before[key] for key in ("single_copy", "read"))


def received_bytes(rank, size):
    return 4 * LENGTH * (rank != 1) + 4 * LENGTH * (size - 1) + 4 * LENGTH * (size - 1) // size


@pytest.fixture(scope="module")
def job():
    with Job(3, ENGINE_SINGLE_COPY=1) as job:
        yield job


def test_contiguous_tensors_are_copied_once_if_the_host_allows_it(job):
    @job.run
    def _(rank, size):
        is_allowed = may_read(engine.allgather_object(os.getpid())[rank - 1])
        once, buffered = copy_in_every_way(rank, size)
        direct, other = (once, buffered) if is_allowed else (buffered, once)
        assert 0 <= direct - received_bytes(rank, size) < ROW_COUNTS and other < ROW_COUNTS


def test_a_cached_alltoall_sends_its_address_with_the_round(job):
    """So it takes one step beside the round, in which the ranks say that they have read."""

    @job.run
    def _(rank, size):
        is_allowed = may_read(engine.allgather_object(os.getpid())[rank - 1])
        comm, array = engine.global_process_set._port.comm, sample(rank, (LENGTH * size,))
        engine.alltoall(array, name="cached")
        before = comm.traffic()["steps"] - comm.counters()["rounds"]
        engine.alltoall(array, name="cached")
        assert (comm.traffic()["steps"] - comm.counters()["rounds"] - before == 1) == is_allowed


def test_one_strided_tensor_sends_all_ranks_through_the_buffers(job):
    @job.run
    def _(rank, size):
        relay = (lambda array: np.repeat(array, 2)[::2]) if rank == 1 else np.array
        once, buffered = copy_in_every_way(rank, size, relay)
        assert once < ROW_COUNTS and buffered >= received_bytes(rank, size)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_rank_that_may_not_read_its_peers_makes_all_stop_trying(is_cached):
    with Job(3, init=False, ENGINE_SINGLE_COPY=1) as job:

        @job.run
        def _(rank, size):
            if rank == 2:
                forbid_reading_other_processes()
            engine.init()
            if is_cached:  # a strided tensor leaves the kernel unasked, and the request in the cache
                engine.alltoall(np.zeros(2 * LENGTH, np.float32)[::2])
                parts = [np.split(sample(seed, (LENGTH * size,)), size)[rank] for seed in range(size)]
                assert_same(engine.alltoall(sample(rank, (LENGTH * size,))), np.concatenate(parts))
            else:
                copy_in_every_way(rank, size)
            once, buffered = copy_in_every_way(rank, size)
            assert once == 0 and buffered >= received_bytes(rank, size)
