"""Programs that import `horovod`."""

import importlib.util
import subprocess
import sys

import pytest

from support.loopback import ONLY_LOOPBACK
from support.namespaces import SSH_PORT, Hosts
from support.programs import output_of, run
from support.ranks import MPI_LIBRARIES, PYTHONPATH, VENV, clean_environment

pytestmark = pytest.mark.slow

STAND_IN = [sys.executable, "-m", "engine.horovod"]
# Its helper is started afresh, and must find `horovod` too.
LIGHT = """
import multiprocessing, subprocess, sys
from horovod.common.process_sets import global_process_set
import engine

def helper():
    import horovod.common.process_sets

if __name__ == "__main__":
    engine.init()
    child = multiprocessing.get_context("spawn").Process(target=helper)
    child.start()
    child.join()
    status = subprocess.run([sys.executable, "-c", "import horovod"], close_fds=True).returncode
    sys.stdout.write(f"seen {global_process_set.size()} {child.exitcode} {status} {sys.argv[1:]}\\n")
"""
TORCH = """
import pickle
import horovod, horovod.torch as hvd, torch
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.compression import Compression
from horovod.torch import *
import engine.torch
from support import interface

hvd.init()
model = torch.nn.Linear(2, 1)
optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())
state = hvd.elastic.TorchState(model, optimizer, epoch=hvd.rank())

@hvd.elastic.run
def train(state):
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()

train(state)
weights = hvd.allgather(model.weight.detach())
assert state.epoch == 0 and torch.equal(weights[0], weights[1])
assert HorovodInternalError is engine.EngineError and Compression is engine.torch.Compression
assert hvd.mpi_ops.Sum == 1 and hvd.gloo_enabled() and horovod.__version__ == "0.28.1"
assert pickle.loads(b"chorovod.torch.sync_batch_norm\\nSyncBatchNorm\\n.") is engine.torch.SyncBatchNorm
assert not hasattr(engine.torch, "mpi_ops") and not hasattr(horovod, "tensorflow")
print(interface.faults(["", "runner", "common", "torch"], {"DistributedOptimizer": lambda _: optimizer}))
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "light.py").write_text(LIGHT)
    return tmp_path / "light.py"


def test_a_pytorch_program_runs_unchanged_and_finds_every_signature():
    command = [sys.executable, "-m", "engine", "run", "--horovod", "-np", "2", sys.executable, "-c", TORCH]
    assert sorted(output_of(*command, PYTHONPATH=PYTHONPATH).splitlines()) == ["[0] []", "[1] []"]


def test_remote_ranks_and_their_children_get_it_and_functions_run_there(script):
    program = f"""if 1:
        import sys, horovod, engine
        def work(data):
            import runpy
            runpy.run_path({str(script)!r})
            engine.init()
            return engine.cross_rank(), data
        data = bytes(range(256)) * 4000
        results = horovod.run(work, [data], num_proc=2, hosts=sys.argv[1], ssh_port={SSH_PORT},
                              ssh_identity_file=sys.argv[2])
        print("returned", results == [(0, data), (1, data)])"""
    with Hosts(2) as hosts:
        variables, key = hosts.start_sshd(), hosts.folder / "identity"
        names = f"{hosts.address(0)}:1,{hosts.address(1)}:1"
        flags = ["--horovod", "-H", names, "-p", str(SSH_PORT), "-i", key]
        command = [*hosts.on(0), sys.executable, "-m", "engine", "run", *flags, sys.executable, script]
        assert output_of(*command, **variables).count("seen 2 0 0 []") == 2
        assert "returned True" in output_of(*hosts.on(0), *STAND_IN, "-c", program, names, key, **variables)


@pytest.mark.parametrize("launcher", ["mpich", "torchrun"])
def test_other_launchers(script, launcher):
    python, mpirun = MPI_LIBRARIES["mpich"]
    torchrun = [*ONLY_LOOPBACK, VENV / "bin/torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    start = torchrun if launcher == "torchrun" else [*mpirun, "-n", "2", python]
    assert output_of(*start, "-m", "engine.horovod", script, "-m", "").count("seen 2 0 0 ['-m', '']") == 2


def test_under_sruns_variables(script):
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1, "ENGINE_JOB_SECRET": script}
    ranks = [
        subprocess.Popen(
            [*STAND_IN, script], env=clean_environment(SLURM_PROCID=rank, **step), stdout=subprocess.PIPE
        )
        for rank in range(2)
    ]
    assert [each.communicate(timeout=100)[0] for each in ranks] == [b"seen 2 0 0 []\n"] * 2


def test_what_we_lack_says_so_and_the_interpreter_keeps_its_options(tmp_path):
    (tmp_path / "horovod.py").write_text("raise SystemExit('another Horovod has won')")
    program = """if 1:
        import sys
        print(sys.flags.optimize, sys.flags.no_user_site)
        for line in ("import horovod.common.util", "from horovod import data", "import horovod.mxnet"):
            try:
                exec(line)
            except ImportError as error:
                print(error)"""
    output = output_of(sys.executable, "-O", "-sm", "engine.horovod", "-c", program, PYTHONPATH=tmp_path)
    assert output.splitlines()[:3] == [
        "1 1",
        "the engine stands in for Horovod here, and has no horovod.common.util",
        "the engine stands in for Horovod here, and has no horovod.data",
    ]
    assert "pip install mxnet" in output


def test_no_horovod_is_installed_and_a_real_one_is_not_replaced_midway(tmp_path):
    assert importlib.util.find_spec("horovod") is None
    (tmp_path / "horovod.py").touch()
    result = run(sys.executable, "-c", "import horovod, engine.horovod", PYTHONPATH=tmp_path)
    assert "Horovod itself has been imported already" in result.stderr
