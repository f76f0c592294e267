"""Lost ranks, signals, forks, and starting again."""

import gc
import importlib
import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
import pytest

import engine
from engine.net._link_thread import LinkThread
from engine.net._protocol import LinkError
from support.backends import OVER_TCP, job_on
from support.ranks import GONE, Job, heap_in_use

ONES = np.ones(3)
DEATHS = {
    "killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 has died"),
    "_exit": (lambda: os._exit(0), "rank 1 has died"),
    "exit": (sys.exit, "rank 1 has left"),
    "shutdown": (engine.shutdown, "rank 1 has left"),
}


@pytest.fixture(scope="module", params=["shm", "gloo", "openmpi"])
def pair(request):
    with job_on(request.param, 2) as job:
        yield job


@pytest.fixture(scope="module", params=[("shm", 3), ("tls", "aab")], ids=str)
def trio(request):
    with job_on(*request.param) as job:
        yield job


def shared_memory():
    """This process's mappings and descriptors of it."""
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [
        line for line in Path("/proc/self/maps").read_text().splitlines() + links if "memfd:engine" in line
    ]


def assert_lost(rank, words, call):
    with pytest.raises(engine.PeerError, match=words) as caught:
        call()
    assert pickle.loads(pickle.dumps(caught.value)).rank == rank


@pytest.mark.parametrize(
    ("how", "backend", "ranks"),
    [(how, *on) for how in DEATHS for on in [("shm", 3), ("gloo", 4), ("gloo", "aabb"), ("tls", "abac")]]
    + [(how, *on) for how in ("exit", "shutdown") for on in [("openmpi", 3), ("mpich", "aab")]],
)
def test_a_lost_rank_is_named_by_pending_and_later_operations(how, backend, ranks):
    def check(rank, size):
        die, words = DEATHS[how]
        engine.barrier()
        if rank == 1:
            time.sleep(0.3)
            return die()
        pending, polled = (engine.allreduce_async(ONES, name=name) for name in "ab")
        while rank == 2 and not engine.poll(polled):
            time.sleep(0.01)
        assert_lost(1, words, lambda: engine.synchronize(pending))
        for later in (lambda: engine.allgather(ONES), engine.barrier, engine.join):
            assert_lost(1, words, later)

    with job_on(backend, ranks) as job:
        job.run(check, timeout=20, may_die=True)


@pytest.mark.parametrize(
    ("backend", "ranks", "victim"),
    [("shm", 2, 0), ("shm", 4, 2), ("tls", 2, 1), ("gloo", 5, 3), ("gloo", "aabbb", 4), ("gloo", "aabc", 0)],
)
def test_a_rank_killed_in_the_middle_of_a_transfer(backend, ranks, victim):
    size = len(ranks) if isinstance(ranks, str) else ranks

    def reduce_for_ever():
        while True:
            assert (engine.allreduce(np.ones(3_000_000), op=engine.Sum) == size).all()

    def check(rank, size):
        engine.allreduce(np.ones(500_000))  # so that the connections are open
        engine.barrier()
        if rank == victim:
            threading.Timer(0.5, DEATHS["killed"][0]).start()
        assert_lost(victim, f"rank {victim} has died", reduce_for_ever)
        engine.shutdown()  # those who notice later must still blame the victim

    with job_on(backend, ranks, ENGINE_CHUNK_BYTES=1024 if backend == "shm" else 600_000) as job:
        assert job.run(check, timeout=30, may_die=True) == [
            GONE if rank == victim else None for rank in range(size)
        ]


@pytest.mark.parametrize(("culprit", "words"), [(1, "rank 1 has died"), (2, "rank 2 cannot be reached")])
def test_a_rank_that_refuses_a_connection_is_named_only_if_no_other_has_failed(culprit, words):
    """It may have heard of that failure first, and have shut down because of it."""

    def check(rank, size):
        async def refuse(*_):
            if culprit == 1:
                threading.Timer(0.03, os.kill, (processes[1], signal.SIGKILL)).start()
            raise LinkError("it refused the connection")

        engine.barrier()
        if rank == 0:
            LinkThread.connect = refuse
        call = engine.barrier if rank else lambda: engine.recv_(np.ones(3), 2)
        assert_lost(culprit, words, call)

    with job_on("gloo", 3) as job:
        processes = job.run(lambda rank, size: os.getpid())
        job.run(check, timeout=20, may_die=True)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_forked_child_does_not_hide_its_parents_death(backend):
    def check(rank, size):
        if rank == 0:
            return assert_lost(1, "rank 1 has died", engine.barrier)
        if os.fork() == 0:
            gc.unfreeze()
            (pipe,) = (each for each in gc.get_objects() if type(each) is Connection)
            pipe.close()  # the test's own
            time.sleep(15)
        os._exit(1)

    with job_on(backend, 2) as job:
        job.run(check, timeout=10, may_die=True)


@pytest.mark.parametrize(("backend", "ranks"), [("shm", 3), ("gloo", 3), ("tls", "abb"), ("openmpi", 3)])
def test_a_rank_may_leave_once_it_is_not_needed(backend, ranks):
    def check(rank, size):
        low = engine.add_process_set([0, 1])
        assert engine.broadcast(np.full(1_000_000, rank), 2).min() == 2
        if rank == 2:
            return engine.shutdown()
        time.sleep(0.3 * rank)
        assert engine.allreduce(ONES, op=engine.Sum, process_set=low)[0] == 2

    with job_on(backend, ranks) as job:
        job.run(check)


def test_init_starts_afresh_after_a_loss(pair):
    @pair.run
    def _(rank, size):
        if rank == 1:
            engine.shutdown()
        else:
            assert_lost(1, "left", engine.barrier)
        engine.init()
        assert engine.allgather_object(rank) == [0, 1]


def test_shutdown_ends_another_threads_wait(pair):
    @pair.run
    def _(rank, size):
        if rank == 0:
            threading.Timer(0.2, engine.shutdown).start()
        with pytest.raises(engine.EngineError, match="rank 0 has left" if rank else "shut down"):
            engine.allreduce(ONES, name=f"only on rank {rank}")
        engine.init()


WAITS = {
    "blocking": lambda: engine.allreduce(np.ones(1_000_000), name="late"),
    "synchronize": lambda: engine.synchronize(engine.allgather_async(ONES)),
    "barrier": engine.barrier,
    "join": engine.join,
    "add_process_set": lambda: engine.add_process_set([0]),
    "init": engine.init,
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize(("waiter", "over"), [(0, {}), (1, {}), (0, OVER_TCP), (1, OVER_TCP)], ids=str)
def test_ctrl_c_interrupts_any_wait(wait, waiter, over):
    def interrupted(rank, size):
        if rank == waiter:
            importlib.import_module(
                "engine.core.session._networks"
            )  # asyncio does not survive an interrupted import
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                WAITS[wait]()
            gc.collect()

    def carry_on(rank, size):  # the interrupted request is still under way
        if rank != waiter or wait == "init":
            WAITS[wait]()
        assert engine.allreduce(ONES, op=engine.Sum)[0] == 2

    with Job(2, init=wait != "init", **over) as job:
        job.run(interrupted, timeout=20)
        if wait != "add_process_set":
            job.run(carry_on, timeout=20)


def test_restarts_neither_race_nor_leak(trio):
    @trio.run
    def _(rank, size):
        def cycle(count):
            for step in range(count):
                engine.shutdown()
                assert not shared_memory()
                engine.init(process_sets=[engine.ProcessSet([0, 1])])
                if step % 3:  # otherwise the next shutdown follows at once
                    assert engine.allreduce(np.full(100_000, step + rank), name="x").min() == step + 1
            engine.shutdown()  # how many connections a running engine has depends on timing
            return psutil.Process().num_fds(), threading.active_count(), heap_in_use()

        *before, memory_before = cycle(6)
        *after, memory_after = cycle(45)
        assert after == before
        assert memory_after - memory_before < 1 << 20
        engine.init()


@pytest.mark.parametrize("pair", ["shm", "gloo"], indirect=True)  # at its exit, mpi4py would finalize MPI
def test_a_forked_child_leaves_the_engine_alone(pair):
    def in_child(rank):
        assert (engine.rank(), engine.size(), shared_memory()) == (rank, 2, [])
        engine.init()
        with pytest.raises(engine.EngineError, match="forked child"):
            engine.allreduce(ONES)
        engine.shutdown()

    @pair.run
    def _(rank, size):
        time.sleep(0.2 * rank)
        handle = engine.allreduce_async(ONES, op=engine.Sum)
        if (child := os.fork()) == 0:
            try:
                in_child(rank)
            except BaseException:
                os._exit(1)
            sys.exit(0)  # with the exit handlers
        assert os.waitpid(child, 0)[1] == 0
        assert engine.synchronize(handle)[0] == 2
        engine.barrier()


def test_an_idle_engine_sleeps(pair):
    """Counts the thread's wake-ups. The benchmark measures the processor time."""

    @pair.run
    def _(rank, size):
        def switches():
            (thread,) = (each for each in threading.enumerate() if each.name == "engine-progress")
            lines = Path(f"/proc/self/task/{thread.native_id}/status").read_text().splitlines()
            assert any(line.startswith("State:\tS") for line in lines)
            return [line for line in lines if "ctxt_switches" in line]

        engine.synchronize(engine.allreduce_async(ONES))
        time.sleep(0.5)
        before = switches()
        if rank == 0:  # a peer's request is no reason to wake
            handle = engine.allreduce_async(ONES)
        time.sleep(1)
        assert rank == 0 or switches() == before
        engine.synchronize(engine.allreduce_async(ONES) if rank else handle)


def test_no_memory_for_a_result_fails_on_that_rank_alone(pair):
    @pair.run
    def _(rank, size):
        process, own = psutil.Process(), np.broadcast_to(np.ones(1), (20_000_000,))
        limits = process.rlimit(psutil.RLIMIT_AS)
        if rank == 0:
            assert engine.allgather(own).sum() == 40_000_000
        else:
            process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (100 << 20), limits[1]))
            with pytest.raises(MemoryError, match="no memory for the result of unnamed allgather"):
                engine.allgather(own)
            process.rlimit(psutil.RLIMIT_AS, limits)
        engine.barrier()
