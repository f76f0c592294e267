"""`engine status`, `stats()` and the timeline."""

import json
import os
import signal
import sys
import time

import numpy as np
import pytest

import engine
from support.backends import job_on
from support.namespaces import UNSHARE
from support.programs import eventually, output_of, run
from support.ranks import Job

ONES = np.ones(3)
STATUS = [sys.executable, "-m", "engine", "status"]


def test_stats(pair):
    @pair.run
    def _(rank, size):
        part = engine.add_process_set([0])
        before = engine.stats()
        for _ in range(10):
            engine.grouped_allreduce([np.ones(1000), np.ones(500_000)], name="two")
        engine.allgather(ONES)
        if rank == 0:
            engine.allreduce(ONES, process_set=part)
        middle = engine.stats()
        engine.remove_process_set(part)
        change = {name: middle[name] - before[name] for name in before}
        own = rank == 0
        assert (change["requests"], change["cache_hits"], change["cache_misses"]) == (11 + own, 9, 2 + own)
        assert (change["batches"], change["tensors"]) == (11 + own, 21 + own)
        assert change["bytes"] == 10 * 4_008_000 + 48 + 24 * own
        assert middle["largest_batch_bytes"] == 4_008_000 and 0 < middle["cache_hit_rate"] < 1
        assert engine.stats()["requests"] == middle["requests"] + 1  # a removed set still counts


@pytest.mark.parametrize(
    ("backend", "ranks"),
    [("shm", 4), ("tls", "aabc"), pytest.param("openmpi", 4, marks=pytest.mark.extended)],
)
def test_status_shows_who_waits_for_whom(backend, ranks, tmp_path):
    def check(rank, size):
        for _ in range(4):
            engine.allreduce(ONES, name="warm")
        (tmp_path / str(rank)).touch()
        while rank == 2 and not (tmp_path / "go").exists():
            time.sleep(0.05)
        engine.allreduce(np.ones((2, 2), np.float32), name="loss")

    with job_on(backend, ranks) as job:
        processes = job.run(lambda rank, size: os.getpid())
        job.start(check)
        eventually(lambda: len(list(tmp_path.iterdir())) == 4)
        time.sleep(0.7)
        (report,) = json.loads(output_of(*STATUS, "--json", str(processes[3])))["jobs"]
        assert report["slowest_rank"] == 2
        for each in report["ranks"]:
            assert each["process"] == processes[each["rank"]] and each["stats"]["cache_hits"] == 3
            waits = [(wait["what"], wait["missing"], wait["seconds"] > 0.5) for wait in each["waits"]]
            assert waits == [("allreduce 'loss' of float32 (2, 2)", [2], True)] * (each["rank"] != 2)
        if backend == "shm":
            os.kill(processes[2], signal.SIGSTOP)
            table = run(*STATUS, report["job"]).stdout
            os.kill(processes[2], signal.SIGCONT)
            assert table.count("for allreduce 'loss' of float32 (2, 2); missing: rank 2") == 3
            assert "stopped\n" in table and table.endswith("slowest: rank 2\n")
        (tmp_path / "go").touch()
        job.results()


def test_status_finds_the_slowest_rank_of_a_job_that_runs(trio, tmp_path):
    def check(rank, size):
        while not engine.broadcast_object((tmp_path / "stop").exists()):
            time.sleep(0.05 * (rank == 1))
            engine.allreduce(np.ones(1000))

    process = trio.run(lambda rank, size: os.getpid())[0]
    trio.start(check)
    (report,) = json.loads(output_of(*STATUS, "--json", str(process)))["jobs"]
    (tmp_path / "stop").touch()
    trio.results()
    assert report["slowest_rank"] == 1
    assert all(each["recent_bytes_per_second"] > 1000 for each in report["ranks"])


def test_status_without_such_a_job():
    result = run(*STATUS, "nonesuch")
    assert result.returncode == 1 and "no job of yours that matches nonesuch" in result.stderr


def spans(path):
    """By (rank, row): the (name, start, end) of what has ended. Also returns all events."""
    events = json.loads(path.read_text())
    titles, ranks = (
        {each["pid"]: each["args"][key] for each in events if each.get("name") == f"process_{key}"}
        for key in ("name", "labels")
    )
    rows, open_ = {}, {}
    for event in events:
        if event["ph"] == "B":
            assert open_.setdefault(event["pid"], event) is event
        elif event["ph"] == "E":
            start = open_.pop(event["pid"])
            assert start["ts"] <= event["ts"]
            row = rows.setdefault((ranks[event["pid"]], titles[event["pid"]]), [])
            row.append((start["name"], start["ts"], event["ts"]))
    return rows, events


def test_a_timeline_can_be_started_and_stopped(pair, tmp_path):
    path, awkward = tmp_path / "timeline.json", 'a"b\\c\n\x01é𝄞'

    @pair.run
    def _(rank, size):
        engine.allreduce(ONES, name="before")
        if rank == 0:
            with pytest.raises(ValueError, match="cannot be written: No such file"):
                engine.start_timeline(tmp_path / "missing/timeline.json")
        engine.start_timeline(path, mark_cycles=True)
        for _ in range(3):
            engine.allreduce(ONES, name=awkward)
        for handle in [engine.allgather_async(ONES) for _ in range(50)]:
            engine.synchronize(handle)
        first = engine.add_process_set([0])
        if rank == 0:
            engine.broadcast(ONES, 0, name="alone", process_set=first)
        engine.remove_process_set(first)
        engine.stop_timeline()
        engine.allreduce(ONES, name="after")

    rows, events = spans(path)
    assert [name for name, *_ in rows["rank 0", f"allreduce.{awkward}"]] == [
        "NEGOTIATE_ALLREDUCE",
        "ALLREDUCE",
    ] * 3
    assert sum(len(row) for (_, title), row in rows.items() if title.startswith("allgather.noname.")) == 100
    assert ("rank 0", "broadcast.alone (ranks 0)") in rows and {rank for rank, _ in rows} == {"rank 0"}
    assert not any("before" in title or "after" in title for _, title in rows)
    assert sum(event.get("name") == "CYCLE_START" for event in events) >= 4


@pytest.mark.slow
@pytest.mark.needs("namespaces")
def test_a_timeline_holds_all_ranks_on_one_clock_and_outlives_them(tmp_path):
    """Rank 1 is given another machine, whose clock is an hour ahead."""
    path = tmp_path / "timeline.json"
    path.write_text("an older run")

    def check(rank, size):
        from engine.core.monitoring import _tracer

        if rank == 1:
            _tracer.machine = lambda: "another"
        engine.init()
        time.sleep(0.5 * rank)
        engine.allreduce(ONES, name="x")
        engine.allreduce_async(ONES, name=f"never {rank}")
        eventually(lambda: path.read_text().count("never") == 2)
        os.kill(os.getpid(), signal.SIGKILL)

    def ahead(rank):
        return [*UNSHARE, "--time", "--monotonic", "3600", "--fork", "--kill-child"] * rank

    variables = {"HOROVOD_TIMELINE": path, "ENGINE_TIMELINE_ALL_RANKS": 1, "ENGINE_BACKEND": "gloo"}
    with Job(2, init=False, prefix=ahead, ENGINE_RENDEZVOUS="127.0.0.1", **variables) as job:
        job.run(check, may_die=True)
    rows, events = spans(path)
    early, late = (rows[f"rank {rank}", "allreduce.x"] for rank in (0, 1))
    assert early[0][1] + 200_000 < late[0][1] and abs(early[1][2] - late[1][2]) < 200_000
    assert sum(each["ph"] == "B" for each in events) == sum(each["ph"] == "E" for each in events) + 2


def test_a_later_init_keeps_the_earlier_timeline(tmp_path):
    program = (
        "import engine\nfor name in 'ab': engine.init(); engine.allreduce(b'x', name=name); engine.shutdown()"
    )
    output_of(sys.executable, "-c", program, ENGINE_TIMELINE=tmp_path / "t.json")
    assert [list(spans(tmp_path / name)[0]) for name in ("t.json.1", "t.json")] == [
        [("rank 0", f"allreduce.{name}")] for name in "ab"
    ]


@pytest.mark.parametrize("prefix", ["ENGINE", "HOROVOD"])
def test_the_tuners_variables_are_accepted_with_a_notice(prefix):
    program = "import engine, numpy; engine.init(); print(engine.allreduce(numpy.ones(1)))"
    result = run(sys.executable, "-W", "error", "-c", program, **{f"{prefix}_AUTOTUNE": 1})
    assert (result.returncode, result.stdout) == (0, "[1.]\n")
    assert f"accepted, with no effect here: {prefix}_AUTOTUNE (" in result.stderr
