"""`engine bench`. Its times are not tested."""

import json
import os
import pty
import subprocess
import sys

import pytest

from engine.diagnostics.bench import _report, _sweep
from support.programs import RUN, run
from support.ranks import MPI_LIBRARIES, clean_environment

pytestmark = pytest.mark.slow

BENCH = [sys.executable, "-m", "engine", "bench", "--samples", "1"]


def report_of(*command):
    result = run(*command, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("collective", "share"),
    [
        ("allreduce", 4 / 3),
        ("broadcast", 1),
        ("allgather", 2 / 3),
        ("alltoall", 2 / 3),
        ("reducescatter", 2 / 3),
    ],
)
def test_each_collective_and_its_bus_bandwidth(collective, share):
    report = report_of(*BENCH, collective, "-np", "3", "--sizes", "12..200,3K", "--peers", "none")
    (ours,) = report["contenders"]
    assert (report["version"], report["ranks"], ours["name"]) == (1, 3, "engine")
    last = 200 if collective in ("allreduce", "broadcast") else 204
    assert [each["bytes"] for each in ours["points"]] == [12, 48, 192, last, 3072]
    for each in ours["points"]:
        assert each["bus_bytes_per_second"] * each["seconds"] == pytest.approx(share * each["bytes"])


@pytest.mark.extended
def test_installed_peers_stand_beside_us_and_in_the_plot(tmp_path):
    plot = tmp_path / "a plot.svg"
    report = report_of(*BENCH, "--sizes", "1K", "--peer-python", MPI_LIBRARIES["mpich"][0], "--plot", plot)
    names = [each["name"] for each in report["contenders"]]
    assert [name.rstrip("0123456789. ") for name in names] == [
        "engine",
        "Open MPI",
        "PyTorch's Gloo",
        "MPICH",
    ]
    assert all(name in plot.read_text() for name in names)


def test_a_terminal_gets_a_progress_bar_and_the_table_stays_clean():
    ours, theirs = pty.openpty()
    command = [*BENCH, "--sizes", "4,1M", "--peers", "none"]
    table = subprocess.check_output(command, stderr=theirs, env=clean_environment(), text=True, timeout=60)
    os.close(theirs)
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    assert f"[{'#' * 15}{'.' * 15}] 1/2 engine, 4 B" in shown
    assert [line.split()[:2] for line in table.splitlines()[2:4]] == [["4", "B"], ["1", "MiB"]]


@pytest.mark.needs("gloo")
def test_a_job_on_several_hosts_is_told_when_int8_and_local_steps_pay():
    report = report_of(*BENCH, "-H", "localhost,127.0.0.2", "--sizes", "4,1M", "--peers", "none")
    small, large = report["contenders"][0]["points"]
    assert "int8_seconds" not in small and large["int8_seconds"] > 0
    large |= {"bytes": 40_000_000, "seconds": 0.4, "int8_seconds": 0.1}
    assert "1 s (4.0x). Use it if a step computes for less than 4 s." in _report.table(report)
    assert (
        "less than 1 s. The link then costs under a tenth if its `every` steps take 10 s."
        in _report.table(report)
    )
    large["int8_seconds"] = 0.39
    assert "It does not pay here" in _report.table(report)


def test_under_a_launcher_it_uses_that_job():
    result = run(*RUN, *BENCH[1:], "--sizes", "4", "--peers", "none")
    assert (result.returncode, result.stdout.count("allreduce of float32 on 2 ranks")) == (0, 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--sizes 1X", "not a size"),
        ("--sizes 2M..1M", "is empty"),
        ("--sizes 0", "from 4 B"),
        ("--peers nccl", "choose from"),
        ("--peers horovod", "needs horovod"),
        ("--peer-python /no/python", "cannot be run"),
        ("--plot a.doc", "ends in .png"),
        ("--plot /no/folder/a.png", "cannot be written"),
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(flags, words):
    result = run(*BENCH, *flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


def test_a_wrong_result_gets_no_time(pair):
    @pair.run
    def _(rank, size):
        class Wrong(_sweep.Engine):
            def call(self, collective, given, output):
                call = super().call(collective, given, output)
                return (lambda: call() + rank) if collective == "allgather" else call

        with pytest.raises(ValueError, match="wrong allgather"):
            _sweep._measure(Wrong(), "allgather", 64, 1)
