"""`horovodrun`'s flags, config file and variables. Most are checked in this process, with no job."""

import os
import re
import shlex
import sys
import warnings
from contextlib import suppress

import pytest

from engine import _horovod_variables
from engine._settings import Settings
from engine.launch.cli import _run
from support.loopback import ONLY_LOOPBACK
from support.programs import ENGINE_RUN, output_of, run
from support.ranks import MPI_LIBRARIES, ROOT, TESTS, clean_environment

CONFIG = (TESTS / "support/horovodrun.yaml").read_text()
FLAGS = """--gloo --fusion-threshold-mb 32 --cycle-time-ms 2.5 --cache-capacity=2048 --hierarchical-allreduce
    --no-hierarchical-allgather --torus-allreduce --autotune --autotune-log-file 'tuning log.csv'
    --autotune-warmup-samples 5 --autotune-steps-per-sample 20 --autotune-bayes-opt-max-samples 50
    --autotune-gaussian-process-noise 0.9 --timeline-filename timeline.json --timeline-mark-cycles
    --no-stall-check --stall-check-warning-time-seconds 120 --stall-check-shutdown-time-seconds 240
    --mpi-threads-disable --num-nccl-streams 2 --thread-affinity 1 --gloo-timeout-seconds 60 --log-level INFO
    --log-without-timestamp"""
VARIABLES = dict(  # that horovodrun sets for either
    each.split("=")
    for each in re.split(
        r",\s+",
        """CONTROLLER=gloo, FUSION_THRESHOLD=33554432, CYCLE_TIME=2.5, CACHE_CAPACITY=2048,
        HIERARCHICAL_ALLREDUCE=1, HIERARCHICAL_ALLGATHER=0, TORUS_ALLREDUCE=1, AUTOTUNE=1,
        AUTOTUNE_LOG=tuning log.csv, AUTOTUNE_WARMUP_SAMPLES=5, AUTOTUNE_STEPS_PER_SAMPLE=20,
        AUTOTUNE_BAYES_OPT_MAX_SAMPLES=50, AUTOTUNE_GAUSSIAN_PROCESS_NOISE=0.9, TIMELINE=timeline.json,
        TIMELINE_MARK_CYCLES=1, STALL_CHECK_DISABLE=1, STALL_CHECK_TIME_SECONDS=120,
        STALL_SHUTDOWN_TIME_SECONDS=240, MPI_THREADS_DISABLE=1, NUM_NCCL_STREAMS=2, THREAD_AFFINITY=1,
        GLOO_TIMEOUT_SECONDS=60, LOG_LEVEL=INFO, LOG_HIDE_TIME=1""",
    )
)
OTHER_VARIABLES = """RANK LOCAL_RANK CROSS_RANK SIZE LOCAL_SIZE CROSS_SIZE HOSTNAME GLOO_RENDEZVOUS_ADDR
    GLOO_RENDEZVOUS_PORT GLOO_IFACE CPU_OPERATIONS ELASTIC ELASTIC_TIMEOUT START_TIMEOUT DISABLE_GROUP_FUSION
    DYNAMIC_PROCESS_SETS ADASUM_MPI_CHUNK_SIZE BATCH_D2D_MEMCOPIES ENABLE_ASYNC_COMPLETION DISABLE_NVTX_RANGES
    ENABLE_XLA_OPS CCL_CACHE"""


@pytest.fixture
def plan(monkeypatch, tmp_path):
    """What `engine run` would do with these words, and this config file."""

    def make(words, config=None, **variables):
        monkeypatch.setattr(os, "environ", clean_environment(**variables))
        monkeypatch.chdir(tmp_path)
        if config is not None:
            (tmp_path / "c.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
            words = f"--config-file c.yaml {words}"
        options = _run.make_parser().parse([*shlex.split(words), "true"])
        assert options.command == ["true"]
        return options, _run.environment_for(options)

    return make


def horovods(environment):
    return {name[8:]: value for name, value in environment.items() if name.startswith("HOROVOD_")}


def test_flags_set_horovods_variables_and_our_settings(plan):
    _, environment = plan(f"{FLAGS} --tcp")
    assert horovods(environment) == VARIABLES
    assert environment["NCCL_IB_DISABLE"] == "1"
    expected = {
        "fusion_threshold": 32 << 20,
        "cache_capacity": 2048,
        "timeline": "timeline.json",
        "timeline_mark_cycles": True,
        "stall_check_disable": True,
        "stall_check_time_seconds": 120,
        "stall_shutdown_time_seconds": 240,
        "peer_timeout": 60,
    }
    assert Settings.read(environment) == Settings(**expected)


@pytest.mark.parametrize(
    ("words", "variable", "value"),
    [
        ("--autotune --no-autotune", "AUTOTUNE", "0"),
        ("--stall-check", "STALL_CHECK_DISABLE", "0"),
        ("--no-timeline-mark-cycles", "TIMELINE_MARK_CYCLES", "0"),
        (
            "--no-mpi-threads-disable --no-torus-allreduce --hierarchical-allgather",
            "MPI_THREADS_DISABLE",
            "0",
        ),
        ("--log-with-timestamp", "LOG_HIDE_TIME", "0"),
        ("--log-hide-timestamp", "LOG_HIDE_TIME", "1"),
        ("--no-log-hide-timestamp", "LOG_HIDE_TIME", "0"),
        ("--fusion-threshold-mb 0.5", "FUSION_THRESHOLD", "524288"),
        ("--mpi --mpi-args -x --binding-args='--bind-to core'", "CONTROLLER", "mpi"),
        ("-p22 -i key -Hlocalhost:2 --network-interfaces lo --horovod", "CONTROLLER", "gloo"),
    ],
)
def test_the_other_spellings(plan, words, variable, value):
    assert horovods(plan(words)[1])[variable] == value


def test_flags_win_over_the_file_and_the_file_over_variables(plan):
    given = {"ENGINE_CACHE_CAPACITY": 1, "ENGINE_FUSION_THRESHOLD": 2, "HOROVOD_START_TIMEOUT": 3}
    options, environment = plan("--cache-capacity 4 --no-autotune --mpi", CONFIG, **given)
    settings = Settings.read(environment)
    assert (settings.cache_capacity, settings.fusion_threshold, settings.start_timeout) == (4, 32 << 20, 3)
    assert (environment["HOROVOD_AUTOTUNE"], options.controller) == ("0", "mpi")


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG,
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("  ", "\t").replace(": ", ":\t"),
        f"# caf\xe9\n---\n{CONFIG}...\n".encode("latin-1"),
        re.sub(r": (.*)", r': "\1"  # quoted', CONFIG),
        CONFIG.replace("true", "Yes")
        .replace("false", "off")
        .replace("INFO", "info")
        .replace("gloo\n", "Gloo\n"),
        CONFIG.replace("_", "-"),
        CONFIG.replace("with_timestamp: false", "hide_timestamp: true\n  with_timestamp:"),
        CONFIG.replace("capacity: 2048", "capacity: 2_048").replace("samples: 5\n", "samples: 5.0\n"),
    ],
    ids=["plain", "windows", "utf-16", "tabs", "latin-1", "quoted", "words", "dashes", "older", "numbers"],
)
def test_config_files_as_people_save_them(plan, saved):
    assert horovods(plan("", saved)[1]) == VARIABLES


@pytest.mark.parametrize("saved", ["", "# nothing\n", "params:\ntimeline:\n  filename: ~\n", "{}"])
def test_a_config_file_may_say_nothing(plan, saved):
    assert horovods(plan("", saved)[1]) == {}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("param:\n  cache_capacity: 1", "c.yaml, line 1: param is not a key; did you mean params?"),
        (
            "params:\n\n  cache_capacty: 1",
            "line 3: params.cache_capacty is not a key; did you mean cache_capacity?",
        ),
        ("cache_capacity: 1", "did you mean cache_capacity, indented under params?"),
        ("params:\n  timeline:\n", "did you mean timeline, not indented?"),
        ("autotune:\n  enable: true", "did you mean enabled?"),
        ("timeline:\n  zzz: 1", "the keys there are filename, mark_cycles"),
        (
            "params:\n  cache_capacity: 1\n  cache_capacity: 2",
            "line 3: params.cache_capacity is given a second",
        ),
        (
            "params:\n  cache_capacity: many",
            "line 2: params.cache_capacity is 'many', but must be a whole number",
        ),
        ("params:\n  fusion_threshold_mb: 1,5", "is '1,5', but must be a number from 0"),
        ("params:\n  cache_capacity: [1]", "must be a single value"),
        ("autotune:\n  enabled: maybe", "must be true or false"),
        ("autotune: true", "line 1: autotune must hold `key: value` lines"),
        ("controller: ucx", "must be gloo or mpi"),
        ("- a list", "the file must hold"),
        ("params:\n  a: 1\n b: 2", "c.yaml, line 3: not YAML"),
        (b"\x00\x01\x02\x03\x04", "c.yaml is not YAML"),
    ],
)
def test_bad_config_files(plan, config, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        plan("", config)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "--fusion-treshold-mb 64",
            "there is no flag --fusion-treshold-mb; did you mean --fusion-threshold-mb?",
        ),
        ("-np 2 --cache_capacity=3", "did you mean --cache-capacity?"),
        ("--np 2", "did you mean -np?"),
        ("-hostfle hosts", "did you mean --hostfile?"),
        ("--timeline-file t.json", "did you mean --timeline-filename?"),
        ("--autotune --zzz", "there is no flag --zzz; see engine run --help"),
        ("--gloo --mpi", "not allowed with"),
        ("--mpi-args '\"'", "cannot be split into words"),
    ],
)
def test_bad_flags(plan, capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        plan(words)
    assert message in capsys.readouterr().err


def test_every_flag_in_the_help_is_known_to_the_spelling_check(capsys):
    parser = _run.make_parser()
    flags = re.findall(r"(?:^  |, )(--?[a-zA-Z][\w-]*)", parser.format_help(), re.MULTILINE)
    assert len(flags) > 70
    for flag in flags:
        with suppress(SystemExit):
            parser.parse([flag])
        assert "there is no flag" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--cache-capacity=-1", "--cache-capacity is '-1', but must be a whole number"),
        ("--cycle-time-ms soon", "--cycle-time-ms is 'soon', but must be a number"),
        ("--log-level LOUD", "must be one of TRACE"),
        ("--config-file nowhere.yaml", "the config file nowhere.yaml cannot be read"),
    ],
)
def test_bad_values(plan, words, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        plan(words)


def test_every_variable_of_horovods_is_known_and_documented(plan):
    names = [f"HOROVOD_{name}" for name in [*VARIABLES, *OTHER_VARIABLES.split()]]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        others = ["HOROVOD_WITH_MPI", "HOROVOD_GPU_OPERATIONS", "HOROVOD_NCCL_HOME", "HOROVOD_VERSION"]
        settings = Settings.read(plan("", **dict.fromkeys([*names, *others], "1"))[1])
    unread = {name for name in names if name[8:].lower() not in settings._fields}
    assert unread - set(_horovod_variables.KNOWN) == {"HOROVOD_GLOO_TIMEOUT_SECONDS"}  # it has another name
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in _horovod_variables.WITHOUT_EFFECT if f"`{name}`" not in page] == []
    assert Settings.read({"HOROVOD_TIMELINE": "DYNAMIC"}).timeline == ""
    with pytest.warns(UserWarning, match="HOROVOD_FUSION_TRESHOLD .* mean HOROVOD_FUSION_THRESHOLD"):
        Settings.read({"HOROVOD_FUSION_TRESHOLD": "5"})


TWICE = "import engine; engine.init(); engine.shutdown(); engine.init(); print(engine.gloo_enabled())"


def test_a_job_gives_one_notice_of_all_that_has_no_effect(tmp_path):
    (tmp_path / "c.yaml").write_text("params:\n  torus_allreduce: true\n")
    flags = [
        "--cycle-time-ms",
        "5",
        "--disable-cache",
        "--mpi-args=-x A",
        "--config-file",
        tmp_path / "c.yaml",
    ]
    result = run(*ENGINE_RUN, "-np", "2", "--gloo", *flags, sys.executable, "-c", TWICE, HOROVOD_CCL_CACHE=1)
    assert (result.returncode, result.stdout.count("True")) == (0, 2)
    (notice,) = result.stderr.splitlines()
    for name in (
        "--cycle-time-ms (",
        "--disable-cache (",
        "--mpi-args (",
        "torus_allreduce (",
        "CCL_CACHE (",
    ):
        assert name in notice


@pytest.mark.slow
def test_under_another_launcher_the_first_rank_gives_the_notice():
    python, mpirun = MPI_LIBRARIES["mpich"]
    output = output_of(*mpirun, "-n", "2", python, "-c", TWICE, HOROVOD_CYCLE_TIME=1)
    assert output.count("no effect here: HOROVOD_CYCLE_TIME") == 1


def test_the_log_level_can_silence_the_notice(plan, capsys):
    plan("--cycle-time-ms 5 --log-level ERROR")
    assert capsys.readouterr().err == ""


@pytest.mark.needs("gloo")
def test_check_build_needs_no_other_argument():
    output = output_of(*ENGINE_RUN, "--check-build")
    assert all(mark in output for mark in ("[X] PyTorch", "[ ] MXNet", "[X] MPI", "[X] Gloo", "[ ] DDL"))


def test_an_lsf_allocation_gives_the_hosts(tmp_path):
    (tmp_path / "allocation").write_text("localhost\nlocalhost\n127.0.0.1\n")
    script = "echo $HOROVOD_HOSTNAME $HOROVOD_SIZE"
    output = output_of(*ENGINE_RUN, "sh", "-c", script, LSB_DJOB_HOSTFILE=tmp_path / "allocation")
    assert sorted(output.splitlines()) == ["[0] localhost 3", "[1] localhost 3", "[2] 127.0.0.1 3"]


@pytest.mark.parametrize(
    ("library", "extra"), [("openmpi", "-x EXTRA=a --bind-to none"), ("mpich", "-genv EXTRA a")]
)
def test_the_mpi_flag_launches_through_mpirun(library, extra):
    python = MPI_LIBRARIES[library][0]
    program = """if 1:
        import os, sys, horovod.common.process_sets, engine
        engine.init()
        facts = engine.size(), engine.mpi_enabled(), engine.gloo_enabled(), "HOROVOD_RANK" in os.environ
        seen = [os.environ[name] for name in ("EXTRA", "HOROVOD_CACHE_CAPACITY")]
        sys.stdout.write(f"{facts} {seen} {sys.argv[1:]}\\n")
        engine.barrier()"""
    flags = ["--mpi", "--horovod", "-np", "3", "--cache-capacity", "7", f"--mpi-args={extra}"]
    output = output_of(*ONLY_LOOPBACK, python, "-m", "engine", "run", *flags, python, "-c", program, "a 'b")
    assert output.count("""(3, True, False, False) ['a', '7'] ["a 'b"]""") == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--jsrun"], "there is no jsrun on the PATH"),
        (["--mpi", "--min-np", "1"], "cannot be started through MPI"),
    ],
)
def test_what_mpi_cannot_do_is_refused(flags, words):
    result = run(*ENGINE_RUN, "-np", "2", *flags, "true")
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
