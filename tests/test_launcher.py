import os
import pty
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import closing

import psutil
import pyte
import pytest

from engine import _topology
from engine.launch.local._binding import cpus_of_ranks
from engine.net import _control_channel
from support.programs import eventually, is_alive
from support.ranks import clean_environment

ENGINE = [sys.executable, "-m", "engine"]
PRELUDE = "import os, subprocess, sys, time\nrank = int(os.environ['HOROVOD_RANK'])\n"
# Each rank starts a child and a daemon, and prints the three process ids.
FAMILY = """
    children = [subprocess.Popen(["sleep", "100"], start_new_session=new) for new in (False, True)]
    print(os.getpid(), *(child.pid for child in children))
"""


def command(size, program):
    return [*ENGINE, "run", "-np", str(size), sys.executable, "-c", PRELUDE + textwrap.dedent(program)]


def finish(arguments, variables=None, **keywords):
    environment = clean_environment(**variables or {})
    return subprocess.run(
        arguments,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        timeout=60,
        env=environment,
        **keywords,
    )


def start(size, program):
    return subprocess.Popen(command(size, program), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_ranks_get_their_variables_arguments_and_input():
    program = """
        import engine
        engine.init()
        names = "RANK SIZE LOCAL_RANK LOCAL_SIZE CROSS_RANK CROSS_SIZE".split()
        heard = engine.allgather_object(sys.stdin.read() if rank else input())
        print(*(os.environ["HOROVOD_" + name] for name in names), heard)
        print(sys.argv[1:], file=sys.stderr)
    """
    result = finish([*command(2, program), "-np", "a b", "$x'"], input="typed\n")
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == [
        "[0] 0 2 0 2 0 1 ['typed', '']",
        "[1] 1 2 1 2 0 1 ['typed', '']",
    ]
    assert sorted(result.stderr.splitlines()) == [
        f"[{rank}] {['-np', 'a b', '$x' + chr(39)]}" for rank in range(2)
    ]


@pytest.mark.slow
@pytest.mark.needs("gloo")
def test_two_names_for_this_machine_are_two_hosts():
    program = "import engine; engine.init(); print(engine.allgather_object(engine.cross_rank()))"
    result = finish([*ENGINE, "run", "-H", "localhost:2,127.0.0.1:1", sys.executable, "-c", program])
    assert result.stdout.count("[0, 0, 1]") == 3


def test_lines_never_mix_and_none_is_lost():
    program = r"""
        for line in range(2000):
            for part in (b"%d " % line, b"\xc3", b"\xa9\xff", b"x" * (200_000 if line == 7 else 5), b"\r\n"):
                sys.stdout.buffer.write(part)
        print("no newline", end="")
    """
    lines = finish(command(3, program)).stdout.splitlines()
    expected = [f"{line} é\udcff{'x' * (200_000 if line == 7 else 5)}" for line in range(2000)] + [
        "no newline"
    ]
    for rank in range(3):
        assert [line[4:] for line in lines if line.startswith(f"[{rank}] ")] == expected
    assert len(lines) == 3 * len(expected)


BARS = """
    from tqdm import tqdm
    for step in tqdm(range(60), desc=f"bar{rank}", mininterval=0):
        time.sleep(0.05)
        if step == 30:
            tqdm.write(f"half {rank}")
"""


def test_progress_bars_in_a_log():
    result = finish(command(2, BARS))
    for rank in range(2):
        lines = [line for line in result.stderr.splitlines() if line.startswith(f"[{rank}] bar{rank}:")]
        assert 2 <= len(lines) <= 10  # a snapshot now and then, and the end
        assert "60/60" in lines[-1]
    assert all(line.count("bar") == 1 for line in result.stderr.splitlines())


def test_progress_bars_on_a_terminal():
    ours, theirs = pty.openpty()
    screen = pyte.Screen(80, 24)
    stream, screens = pyte.ByteStream(screen), []
    with (
        subprocess.Popen(command(2, BARS), stdout=theirs, stderr=theirs),
        open(ours, "rb", buffering=0) as terminal,
    ):
        os.close(theirs)
        with pytest.raises(OSError, match="Input/output error"):  # the end of a terminal
            while True:
                stream.feed(terminal.read(65536))
                screens.append([line.rstrip() for line in screen.display if line.strip()])
    assert sorted(line[:14] for line in screens[-1]) == [
        "[0] bar0: 100%",
        "[0] half 0",
        "[1] bar1: 100%",
        "[1] half 1",
    ]
    assert all(line.endswith("it/s]") for line in screens[-1] if "bar" in line)
    assert max(map(len, screens)) == 4
    assert len({tuple(lines) for lines in screens if sum("bar" in line for line in lines) == 2}) > 20


@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [
        ("sys.exit(7)", 7, "rank 1 exited with status 7"),
        ("os.kill(os.getpid(), 9)", 137, "rank 1 was killed by SIGKILL"),
        (
            "engine.shutdown(); time.sleep(1); sys.exit(5)",
            5,
            "rank 1 exited with status 5",
        ),  # after the others
    ],
)
def test_the_first_failure_is_the_jobs(failure, status, words):
    program = f"""
        import engine
        engine.init()
        engine.barrier()
        if rank == 1:
            time.sleep(0.2)
            {failure}
        engine.barrier()
    """
    result = finish(command(3, program))
    assert result.returncode == status
    assert result.stderr.splitlines()[-1] == f"engine run: {words}"
    assert result.stderr.count("engine.PeerError: rank 1 ") == 2


@pytest.mark.parametrize("ending", ["raise", "pass"])
def test_a_frozen_rank_is_the_first_cause_and_is_ended(ending):
    program = f"""
        import signal, engine
        os.environ["ENGINE_PEER_TIMEOUT"] = "2"
        engine.init()
        if rank == 1:
            print(os.getpid())
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            engine.barrier()
        except engine.PeerError:
            {ending}
    """
    result = finish(command(3, program))
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("engine run: rank 1 has been silent")
    assert not is_alive(int(result.stdout.split()[1]))


def test_a_rank_that_left_too_early_is_named_though_it_succeeded():
    result = finish(command(3, "import engine; engine.init(); rank == 2 or engine.barrier()"))
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("engine run: rank 2 has left the job")


def test_a_loss_that_the_ranks_got_over_is_not_blamed():
    program = """
        import contextlib, engine
        engine.init()
        with contextlib.suppress(engine.PeerError):
            engine.shutdown() if rank else engine.barrier()
        engine.init()
        sys.exit(0 if rank else 4)
    """
    lines = finish(command(2, program)).stderr.splitlines()
    assert [line for line in lines if not line.startswith("[")] == ["engine run: rank 0 exited with status 4"]


def test_output_goes_to_files_too_with_the_time(tmp_path):
    (tmp_path / "rank.03").mkdir()
    (tmp_path / "rank.03/stdout").write_text("of an earlier job\n")
    flags = ["--output-filename", tmp_path, "--prefix-output-with-timestamp", "--verbose"]
    script = "echo out $HOROVOD_RANK; printf err >&2"
    result = finish([*ENGINE, "run", "-np", "11", *flags, "sh", "-c", script])
    stamp = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "
    assert sorted(each.name for each in tmp_path.iterdir()) == [f"rank.{rank:02}" for rank in range(11)]
    assert re.fullmatch(f"{stamp}out 3\n", (tmp_path / "rank.03/stdout").read_text())
    assert re.fullmatch(f"{stamp}err\n", (tmp_path / "rank.10/stderr").read_text())
    assert re.fullmatch(rf"({stamp}\[ ?\d+\] out \d+\n){{11}}", result.stdout)
    assert re.search(f"{stamp}engine run: starting rank 0, .* on localhost: sh -c", result.stderr)
    assert "engine run: rank 10 exited with status 0" in result.stderr


def test_the_control_channel_takes_only_signed_datagrams():
    with closing(_control_channel.LauncherEnd(b"secret")) as ours:
        for secret in ("other", "secret"):
            variables = {"ENGINE_JOB_SECRET": secret, "ENGINE_LAUNCHER": ours.name}
            with closing(_control_channel.RankEnd(variables)) as theirs:
                theirs.socket.send(b"x" * 10_000)
                theirs.send({"kind": secret})
        assert list(ours.receive()) == [{"kind": "secret"}]


@pytest.mark.slow
@pytest.mark.needs("namespaces")
@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("sys.exit(3) if rank else time.sleep(100)", 3)])
def test_nothing_is_left_behind(ending, status, tmp_path):
    """The job gets a /dev/shm of its own, because other tests use the real one meanwhile."""
    script = 'mount --bind "$0" /dev/shm && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    program = f"{FAMILY}    import engine; engine.init(); open('/dev/shm/ours', 'w'); {ending}"
    result = finish([*private, *command(2, program)])
    pids = [int(word) for word in result.stdout.split() if word.isdigit()]
    assert (result.returncode, len(pids)) == (status, 6)
    assert not any(map(is_alive, pids))
    assert os.listdir(tmp_path) == ["ours"]


def test_killing_the_launcher_kills_the_ranks():
    with start(2, f"{FAMILY}    time.sleep(100)") as launcher:
        families = [[int(word) for word in launcher.stdout.readline().split()[1:]] for _ in range(2)]
        helpers = [child.pid for child in psutil.Process(launcher.pid).children()]
        launcher.kill()
    for _, _, daemon in families:  # it has left its rank's process group, which only the launcher can follow
        os.kill(daemon, signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, [*helpers, *families[0], *families[1]])))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ranks_get_our_signal_and_time_to_save(number):
    program = f"""
        import signal
        signal.signal({int(number)}, lambda *_: (time.sleep(0.5), print("saved"), sys.exit(0)))
        print("ready")
        time.sleep(100)
    """
    with start(2, program) as launcher:
        assert all("ready" in launcher.stdout.readline() for _ in range(2))
        launcher.send_signal(number)
        assert launcher.stdout.read().count("saved") == 2
    assert launcher.returncode == 128 + number


def test_a_rank_that_ignores_signals_is_killed_by_a_second_ctrl_c():
    program = "import signal; signal.signal(2, lambda *_: print('ignored')); print('ready'); time.sleep(100)"
    with start(1, program) as launcher:
        for line in ("[0] ready\n", "[0] ignored\n"):
            assert launcher.stdout.readline() == line
            launcher.send_signal(signal.SIGINT)
        assert launcher.wait(5) == 130


def test_suspending_the_launcher_suspends_the_ranks():
    with start(1, "print(os.getpid()); time.sleep(2)") as launcher:
        processes = [psutil.Process(int(launcher.stdout.readline().split()[1])), psutil.Process(launcher.pid)]
        launcher.send_signal(signal.SIGTSTP)
        eventually(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))
        launcher.send_signal(signal.SIGCONT)
        assert launcher.wait(20) == 0


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "words"),
    [
        (["-np", "0", "true"], {}, 2, "must be a whole number from 1"),
        (["true"], {}, 2, "required: -np"),
        (["-np", "2"], {}, 2, "give a command"),
        (["-np", "3", "-H", "localhost:2", "true"], {}, 2, "only 2 slots"),
        (["-H", "localhost:two", "true"], {}, 2, "'localhost:two' is not"),
        (["--hostfile", "no-such-file", "true"], {}, 2, "no-such-file cannot be read"),
        (["-np", "2", "true"], {"ENGINE_BACKEND": "mpi"}, 2, "started by mpirun"),
        (["-np", "2", "--no-such-flag", "true"], {}, 2, "--no-such-flag"),
        (["-np", "2", "--output-filename", "/dev/null/x", "true"], {}, 2, "cannot be made"),
        (["-np", "2", "no-such-program"], {}, 127, "cannot start 'no-such-program'"),
        (["-np", "2", "true"], {"ENGINE_CACHE_CAPACITY": "x"}, 2, "ENGINE_CACHE_CAPACITY is 'x'"),
    ],
)
def test_bad_command_lines(arguments, variables, status, words):
    result = finish([*ENGINE, "run", *arguments], variables)
    assert result.returncode == status
    assert words in result.stderr
    assert "Traceback" not in result.stderr


def test_bind_gives_each_rank_its_own_cores():
    program = """
        import engine
        engine.init()
        cpus = engine.allgather_object(os.sched_getaffinity(0))
        assert "ENGINE_BIND_RANKS" not in os.environ
        assert set.union(*cpus) == os.sched_getaffinity(os.getppid())
        assert not cpus[0] & cpus[1] or len(set.union(*cpus)) == 1, cpus
    """
    words = command(2, program)
    result = finish([*words[:4], "--bind", *words[4:]])
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (2, [[0, 4, 2, 6], [1, 5, 3, 7]]),
        (3, [[0, 4], [2, 6], [1, 5, 3, 7]]),
        (8, [[0], [4], [2], [6], [1], [5], [3], [7]]),
        (16, [[cpu] for cpu in (0, 4, 2, 6, 1, 5, 3, 7) for _ in range(2)]),
    ],
)
def test_binding_keeps_neighbours_on_one_numa_node(tmp_path, monkeypatch, ranks, expected):
    for cpu in range(8):  # two sockets with alternating numbers, each of two cores with two threads
        folder = tmp_path / f"cpu/cpu{cpu}"
        for name in (f"node{cpu % 2}", "topology", "cache/index3"):
            (folder / name).mkdir(parents=True)
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
        (folder / "cache/index3/shared_cpu_list").write_text("1,3,5,7\n" if cpu % 2 else "0,2,4,6\n")
    monkeypatch.setattr(_topology, "_SYSTEM", tmp_path)
    assert cpus_of_ranks(range(8), ranks) == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--mpi"], "give --binding-args"), (["--min-np", "1", "-H", "localhost:2"], "elastic")],
)
def test_bind_is_refused_where_it_cannot_work(flags, words):
    result = finish([*ENGINE, "run", "-np", "2", "--bind", *flags, "true"])
    assert result.returncode == 2 and words in result.stderr.splitlines()[-1]
