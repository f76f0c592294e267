"""Ranks that are frozen, cut off, busy, suspended or blocked on each other.

The jobs of one test run side by side, since they mostly sleep. `benchmarks/detection.py` measures how soon
each fault is found.
"""

import ctypes
import gc
import json
import logging
import multiprocessing
import os
import re
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

import engine
from support.backends import job_on
from support.namespaces import Hosts
from support.programs import eventually
from support.ranks import Job

ONES = np.ones(3)
EVERYWHERE = [("shm", 3), ("gloo", 3), ("tls", "abb"), ("openmpi", 3), ("mpich", "aab")]


def on_each(places, scenario, **variables):
    def run(place):
        with job_on(*place, **variables) as job:
            scenario(job)

    with ThreadPoolExecutor(len(places)) as pool:
        list(pool.map(run, places))


def listen():
    """The list that the engine's messages go to from now on."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("engine").handlers[:] = [handler]
    return messages


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def reduce_until_lost(victim, words):
    with pytest.raises(engine.PeerError, match=f"rank {victim} {words}") as caught:
        while True:
            assert engine.allreduce(np.ones(200_000), op=engine.Sum).min() == engine.size()
    assert caught.value.rank == victim


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
def test_a_frozen_rank_is_named_by_all_and_by_itself(victim):
    def scenario(job):
        processes = job.run(lambda rank, size: (engine.barrier(), os.getpid())[1])
        os.kill(processes[victim], signal.SIGSTOP)
        try:
            job.start(lambda rank, size: reduce_until_lost(victim, "has been silent"))
            assert job.wait_for([rank for rank in range(job.size) if rank != victim], 30)
        finally:
            os.kill(processes[victim], signal.SIGCONT)
        job.results()

    on_each(EVERYWHERE[:3] if victim == 0 else EVERYWHERE, scenario, ENGINE_PEER_TIMEOUT=2)


@pytest.mark.slow
@pytest.mark.parametrize("places", [[0, 1, 2], [0, 0, 1, 2, 2]], ids=["flat", "two levels"])
def test_a_cut_link_is_blamed_on_its_hosts_first_rank(places):
    victim = places.index(2)

    def check(rank, size):
        if places[rank] == 2:
            with pytest.raises(engine.PeerError, match="has been silent"):
                while True:
                    engine.allreduce(np.ones(200_000))
        else:
            reduce_until_lost(victim, "has been silent")

    with Hosts(3) as hosts:
        variables = {"ENGINE_RENDEZVOUS": hosts.address(0), "ENGINE_PEER_TIMEOUT": 2}
        with Job(len(places), prefix=lambda rank: hosts.on(places[rank]), **variables) as job:
            job.run(lambda rank, size: engine.allreduce(np.ones(200_000))[0])
            job.start(check)
            hosts.cut(2)
            job.results(30)


@pytest.mark.slow
def test_a_death_is_passed_on_by_a_rank_that_holds_the_gil():
    """Rank 0 has the only line to the host of rank 2, whose neighbour is not waiting for anything."""

    def check(rank, size):
        engine.barrier()
        if rank == 3:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        elif rank == 1:
            reduce_until_lost(3, "has died")
        else:
            hold_the_gil(60)

    with job_on("gloo", "aabb") as job:
        job.start(check)
        assert job.wait_for([1], 30)
        assert job.outcome(1) is None


@pytest.mark.slow
def test_a_busy_rank_gets_a_warning_and_no_error():
    def check(rank, size):
        messages = listen()
        engine.barrier()
        if rank == 1:
            hold_the_gil(5)
        handle = engine.allreduce_async(np.ones((2, 4), np.float32), name="gradient")
        assert engine.allreduce(ONES, name="loss", op=engine.Sum)[0] == size
        engine.synchronize(handle)
        return messages

    def scenario(job):
        warnings = [message for each in job.run(check) for message in each]
        for what in (r"'loss' of float64 \(3,\)", r"'gradient' of float32 \(2, 4\)"):
            line = rf"rank 0 and rank 2 have waited [\d.]+ s for allreduce {what}; missing: rank 1$"
            assert any(re.search(line, warning, re.MULTILINE) for warning in warnings), warnings
        assert all("some ranks are late" in warning for warning in warnings)

    limits = {"ENGINE_PEER_TIMEOUT": 2, "ENGINE_DEADLOCK_TIMEOUT": 1, "HOROVOD_STALL_CHECK_TIME_SECONDS": 1.5}
    on_each(EVERYWHERE, scenario, **limits)


@pytest.mark.slow
def test_an_operation_that_does_not_finish_gets_a_warning_and_no_error():
    """Rank 2 is stopped once it has announced its request, so the others start the operation without it."""

    def check(rank, size):
        messages, array = listen(), np.ones(1 << 20, np.float32)
        stopped = engine.allgather_object(os.getpid())[2]
        if rank < 2:
            eventually(lambda: psutil.Process(stopped).status() == psutil.STATUS_STOPPED)
        if rank == 0:
            threading.Timer(3, os.kill, [stopped, signal.SIGCONT]).start()
        handle = engine.allreduce_async_(array, name="large", op=engine.Sum)
        if rank == 2:
            time.sleep(0.5)
            os.kill(stopped, signal.SIGSTOP)
        assert set(engine.synchronize(handle)) == {size}
        return messages

    with Job(3, ENGINE_STALL_CHECK_TIME_SECONDS=1.5) as job:
        first, *others = job.run(check)
    words = r"allreduce 'large' of float32 \(1048576,\) has been running for \d+ s on rank 0 and rank 1; all"
    assert first and all(re.search(words, message) for message in first), first
    assert others == [[], []]


@pytest.mark.slow
def test_names_that_cannot_match_are_reported_and_then_raise():
    def check(rank, size):
        messages = listen()
        with pytest.raises(engine.StallError) as caught:
            engine.allreduce(ONES, name="a") if rank else engine.allgather(np.ones((2, 5), np.int8), name="b")
        with pytest.raises(engine.StallError):
            engine.barrier()
        for report in [str(caught.value)] + messages[:1] * (rank == 0):
            assert re.search(
                r"rank 0 has .* allgather 'b' of int8 \(any, 5\); missing: rank 1 and rank 2", report
            )
            assert re.search(
                r"rank 1 and rank 2 have .* allreduce 'a' of float64 \(3,\); missing: rank 0", report
            )
        assert rank or "cannot match; StallError follows after 3 s" in messages[0]
        engine.init()
        assert engine.allreduce(ONES, name="a", op=engine.Sum)[0] == size

    on_each(EVERYWHERE, lambda job: job.run(check, timeout=40), ENGINE_DEADLOCK_TIMEOUT=3)


def crossed_sets(rank, size):
    sets = [engine.add_process_set([each, (each + 1) % size]) for each in range(size)]
    engine.barrier(sets[rank])


def in_a_pool(rank, size):
    with ThreadPoolExecutor(2) as pool:
        pool.submit(engine.allreduce, ONES, name=f"only {rank}").result()


def after_one_has_left(rank, size):
    engine.shutdown() if rank == 2 else engine.probe(7)


def with_a_joined_rank(rank, size):
    engine.join() if rank == 2 else engine.allreduce(ONES, name=f"only {rank}")


def with_thousands_in_flight(rank, size):
    handles = [engine.allreduce_async(ONES, name=f"{'long' * 500} {rank} {each}") for each in range(2000)]
    engine.synchronize(handles[-1])


DEADLOCKS = {
    crossed_sets: r"rank 2 has waited .* barrier \(number 1 in order\); missing: rank 0",
    in_a_pool: "'only 1' .*; missing: rank 0 and rank 2",
    after_one_has_left: r"(?s)a message from any rank \(tag 7\).*rank 2 left the job",
    with_a_joined_rank: r"(?s)'only 0' [^\n]*; missing: rank 1\n.*for join; missing: rank 0 and rank 1",
    with_thousands_in_flight: r"(?s)long 0 1999'.*more requests",
}


def test_other_kinds_of_deadlock():
    def run(function):
        def check(rank, size):
            try:
                function(rank, size)
            except engine.StallError as error:
                return str(error)

        with Job(3, ENGINE_DEADLOCK_TIMEOUT=1.5) as job:
            assert re.search(DEADLOCKS[function], report := job.run(check, timeout=40)[0]), report

    with ThreadPoolExecutor(len(DEADLOCKS)) as pool:
        list(pool.map(run, DEADLOCKS))


def asleep_with_a_request(rank, size):
    handle = engine.allreduce_async(ONES, name=f"first on {rank}")
    time.sleep(3.5)
    engine.allreduce(ONES, name=f"first on {1 - rank}")
    engine.synchronize(handle)


def with_a_thread_to_come(rank, size):
    timer = threading.Timer(3.5, engine.allreduce, [ONES], {"name": f"first on {1 - rank}"})
    timer.start()
    engine.allreduce(ONES, name=f"first on {rank}")
    timer.join()


def with_a_busy_daemon(rank, size):
    def compute():
        deadline = time.monotonic() + 3.5
        while rank == 0 and time.monotonic() < deadline:
            pass
        if rank == 0:
            engine.allreduce(ONES, name="first on 1")

    (thread := threading.Thread(target=compute, daemon=True)).start()
    engine.allreduce(ONES, name=f"first on {rank}")
    thread.join() if rank == 0 else engine.allreduce(ONES, name="first on 0")


def joined_for_long(rank, size):
    time.sleep(3.5 * rank)
    engine.join()


def test_what_only_looks_like_a_deadlock():
    def run(case):
        function, variables = case

        def check(rank, size):
            messages = listen()
            function(rank, size)
            assert messages == []

        with Job(2, ENGINE_DEADLOCK_TIMEOUT=1.5, **variables) as job:
            job.run(check)

    def blocked_for_a_while(rank, size):
        signal.signal(signal.SIGALRM, lambda *_: engine.allreduce_async(ONES, name=f"first on {1 - rank}"))
        signal.alarm(3)
        engine.allreduce(ONES, name=f"first on {rank}")

    cases = [(each, {}) for each in (asleep_with_a_request, with_a_thread_to_come, with_a_busy_daemon)]
    cases += [(joined_for_long, {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 1})]
    cases += [(blocked_for_a_while, {"HOROVOD_STALL_CHECK_DISABLE": 1})]
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(run, cases))


def beside_a_process_pool(free):
    with multiprocessing.get_context("fork").Pool(1) as pool, ThreadPoolExecutor(1) as threads:
        blocked = threads.submit(engine.allreduce, ONES, name=f"first on {engine.rank()}")
        pool.map(time.sleep, [4])
        free()
        blocked.result()


def beside_a_sleeping_daemon(free):
    threading.Thread(target=lambda: (time.sleep(4), free()), name="sleeper", daemon=True).start()
    engine.allreduce(ONES, name=f"first on {engine.rank()}")


def before_an_alarm(free):
    signal.signal(signal.SIGALRM, lambda *_: free())
    signal.alarm(4)
    engine.allreduce(ONES, name=f"first on {engine.rank()}")


def test_a_deadlock_that_is_not_proved_is_reported_and_ends_no_job():
    def run(case):
        function, doubt = case

        def check(rank, size):
            messages = listen()
            function(lambda: engine.allreduce_async(ONES, name=f"first on {1 - rank}"))
            assert engine.allreduce(ONES, op=engine.Sum)[0] == size
            return messages

        with Job(2, ENGINE_DEADLOCK_TIMEOUT=1.5) as job:
            report = job.run(check)[0][0]
        assert re.search(f"(?s)keep waiting, since {doubt} of rank 0 .*'first on 1'.*missing: rank 0", report)

    cases = [
        (beside_a_process_pool, "the thread '[^']+'"),
        (beside_a_sleeping_daemon, "the thread 'sleeper'"),
        (before_an_alarm, "the handler of SIGALRM"),
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(run, cases))


@pytest.mark.slow
def test_horovods_shutdown_time_ends_the_wait_and_the_recorder_is_written(tmp_path):
    def check(rank, size):
        messages = listen()
        for handle in [engine.allreduce_async(ONES, name=f"step {step}") for step in range(190)]:
            engine.synchronize(handle)  # one plan has more than the recorder holds
        for step in range(190, 200):
            engine.allreduce(ONES, name=f"step {step}")
        if rank == 1:
            time.sleep(4)
        with pytest.raises(engine.StallError, match=r"rank 0 has waited .* 'late' .*; missing: rank 1"):
            engine.broadcast(ONES, 0, name="late")
        assert re.search(r"(?s)last operations:\n  matched .*'step 199'\n.*ing: broadcast", messages[-1])

    def scenario(job):
        job.run(check)

    on_each(
        [("shm", 2), ("gloo", 2)],
        scenario,
        HOROVOD_STALL_SHUTDOWN_TIME_SECONDS=1.5,
        ENGINE_RECORD_DIR=tmp_path,
    )
    records = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    assert sorted(record["rank"] for record in records) == [0, 0, 1, 1]
    for record in records:
        matched = [each["what"] for each in record["matched"] if "late" not in each["what"]]
        assert matched[-127:] == [f"allreduce 'step {number}'" for number in range(73, 200)]
        assert [each["what"] for each in record["unfinished"]] == ["broadcast 'late' of float64 (3,)"]


@pytest.mark.slow
def test_a_job_that_is_suspended_as_a_whole_notices_nothing():
    def check(rank, size):
        messages = listen()
        time.sleep(0.8 * (rank == 1))
        for _ in range(20):
            assert engine.allreduce(ONES, op=engine.Sum)[0] == size
            time.sleep(0.05)
        assert messages == []

    limits = {"ENGINE_PEER_TIMEOUT": 2, "ENGINE_STALL_CHECK_TIME_SECONDS": 3}
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(job_on(*on, ENGINE_STALL_SHUTDOWN_TIME_SECONDS=3, **limits))
            for on in EVERYWHERE
        ]
        processes = [each for job in jobs for each in job.run(lambda rank, size: os.getpid())]
        for job in jobs:
            job.start(check)
        for number, pause in ((signal.SIGSTOP, 0.4), (signal.SIGCONT, 4.5)):
            time.sleep(pause)
            for process in processes:
                os.kill(process, number)
        for job in jobs:
            job.results()


def test_looking_into_the_engine_does_not_stop_it_while_the_gil_is_held(tmp_path):
    """A thread that had locked the communicators, and then waited for the GIL, would."""

    def check(rank, size):
        if rank == 1:
            time.sleep(0.5)
            engine.allreduce(np.ones(1_000_000), name="x")
            return (tmp_path / "done").touch()
        handle, is_over = engine.allreduce_async(np.ones(1_000_000), name="x"), threading.Event()

        def look():
            while not is_over.is_set():
                engine.stats()

        threading.Thread(target=look).start()
        time.sleep(0.1)
        wait = f"for i in $(seq 300); do test -e {tmp_path}/done && exit; sleep 0.05; done; exit 1"
        status = ctypes.PyDLL(None).system(wait.encode())
        is_over.set()
        engine.synchronize(handle)
        assert status == 0

    with Job(2) as job:
        job.run(check)


def test_watching_a_wait_keeps_none_of_the_programs_variables_alive(pair):
    @pair.run
    def _(rank, size):
        def wait():
            local = np.ones(3)
            time.sleep(0.8 * rank)
            engine.barrier()
            return weakref.ref(local)

        gc.disable()
        try:
            assert wait()() is None
        finally:
            gc.enable()
