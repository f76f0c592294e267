"""What is particular to MPI, on both libraries."""

import os

import numpy as np
import pytest

import engine
from support.certificates import tls_variables
from support.loopback import ONLY_LOOPBACK
from support.programs import output_of, run
from support.ranks import MPI_LIBRARIES, Job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=MPI_LIBRARIES)
def job(request):
    with Job(4, init=False, mpi=request.param) as job:
        job.vendor = {"openmpi": "Open MPI", "mpich": "MPICH"}[request.param]
        yield job


def restart(*arguments, backend="mpi", **keywords):
    from mpi4py import MPI

    engine.shutdown()
    os.environ["ENGINE_BACKEND"] = backend
    engine.init(*arguments, **keywords)
    return MPI


def total(value, **keywords):
    return engine.allreduce(np.array([value]), op=engine.Sum, **keywords).item()


@pytest.mark.parametrize("backend", ["auto", "mpi", pytest.param("gloo", marks=pytest.mark.needs("gloo"))])
def test_init_under_mpirun(job, backend):
    def check(rank, size):
        vendor = restart(backend=backend).get_vendor()[0]
        assert (engine.rank(), engine.size(), engine.local_size(), total(rank)) == (rank, 4, 4, 6)
        assert (engine.mpi_enabled(), engine.gloo_enabled()) == (backend != "gloo", backend == "gloo")
        assert backend == "gloo" or engine.mpi_threads_supported()
        return vendor

    assert set(job.run(check)) == {job.vendor}


def test_the_programs_own_calls_work_beside_ours(job):
    @job.run
    def _(rank, size):
        world = restart().COMM_WORLD
        anything = world.irecv()  # it must not catch a message of ours
        for step in range(10):
            handles = [engine.allreduce_async(np.full(length, 4.0 * step)) for length in (1, 500_000)]
            assert world.allreduce(rank) == 6
            assert [engine.synchronize(handle).min() for handle in handles] == [4 * step] * 2
        world.send(rank, (rank + 1) % size)
        assert anything.wait() == (rank - 1) % size


@pytest.mark.parametrize("backend", ["auto", "mpi"])
def test_separate_jobs_from_a_communicator_or_a_list(job, backend):
    @job.run
    def _(rank, size):
        from mpi4py import MPI

        restart(MPI.COMM_WORLD.Split(rank % 2, -rank), backend=backend)
        assert (engine.rank(), engine.size(), total(rank)) == (1 - rank // 2, 2, 2 + 2 * (rank % 2))
        engine.shutdown()
        if rank != 1:
            restart([3, 0, 2], backend=backend)
            assert (engine.rank(), total(rank)) == ([3, 0, 2].index(rank), 5)


def test_process_sets_from_communicators(job):
    @job.run
    def _(rank, size):
        from mpi4py import MPI

        halves = engine.ProcessSet(MPI.COMM_WORLD.Split(rank % 2))
        restart(MPI.COMM_WORLD, [halves, engine.ProcessSet([0, 1])])
        assert (halves.ranks, halves.rank()) == ([rank % 2, rank % 2 + 2], rank // 2)
        assert total(rank, process_set=halves) == 2 + 2 * (rank % 2)
        three = engine.add_process_set(engine.ProcessSet(MPI.COMM_WORLD.Split(0 if rank else MPI.UNDEFINED)))
        assert (three.ranks, three.included()) == ([1, 2, 3], rank > 0)
        assert rank == 0 or total(rank, process_set=three) == 6
        assert engine.remove_process_set(halves)
        assert engine.add_process_set([1, 3]).process_set_id == 1


def test_tls_is_never_dropped_for_mpi(job):
    variables = tls_variables()

    @job.run
    def _(rank, size):
        os.environ.update(variables, ENGINE_HOST_ID=str(rank // 2))
        with pytest.raises(ValueError, match="asks for TLS"):
            restart()
        restart(backend="auto")
        assert (engine.gloo_enabled(), total(rank)) == (True, 6)
        if rank == 3:
            del os.environ["GLOO_DEVICE_TRANSPORT"]
        with pytest.raises(ValueError, match=r"the network must be the same .* rank 3 has mpi"):
            restart(backend="auto")
        for name in (*variables, "ENGINE_HOST_ID"):
            os.environ.pop(name, None)


@pytest.mark.parametrize("library", MPI_LIBRARIES)
@pytest.mark.parametrize("ending", ["", "MPI.Finalize(); assert not engine.is_initialized()"])
def test_a_clean_and_quiet_end(library, ending):
    python, mpirun = MPI_LIBRARIES[library]
    program = (
        "import sys, engine; assert 'mpi4py' not in sys.modules; engine.init(); from mpi4py import MPI\n"
    )
    program += f"assert engine.allgather_object(1) == [1, 1, 1]; {ending}"
    assert output_of(*mpirun, "-n", "3", python, "-c", program, ENGINE_BACKEND="mpi") == ""


def test_the_launcher_of_another_mpi_is_noticed():
    result = run(
        *MPI_LIBRARIES["mpich"][1],
        "-n",
        "2",
        MPI_LIBRARIES["openmpi"][0],
        "-c",
        "import engine; engine.init()",
    )
    assert "start the job with the mpirun of the MPI that mpi4py uses (Open MPI)" in result.stderr


@pytest.mark.parametrize(
    ("library", "prefix"),
    [
        ("openmpi", "env PRTE_MCA_prte_tmpdir_base=$1/$value unshare --pid --mount-proc --fork"),
        *((library, ONLY_LOOPBACK[0]) for library in MPI_LIBRARIES),
    ],
    ids=["openmpi-containers", *(f"{library}-tests" for library in MPI_LIBRARIES)],
)
def test_two_jobs_whose_launchers_have_the_same_process_id_keep_apart(library, prefix, tmp_path):
    """That happens to two containers that share /dev/shm, and to two tests that run side by side."""
    (tmp_path / "program.py").write_text("""if 1:
        import pathlib, sys, time, numpy, engine
        folder, value = pathlib.Path(sys.argv[1]), int(sys.argv[2])
        engine.init()
        (folder / f"{value}.started").touch()
        while len(list(folder.glob("*.started"))) < 2:
            time.sleep(0.01)
        sums = {engine.allreduce(numpy.array([value]), op=engine.Sum).item() for _ in range(100)}
        sys.stdout.write(f"{value} gives {sums}\\n")""")
    job = f"timeout -k 1 30 {prefix} $0 -m engine run --mpi -np 2 $0 $1/program.py $1 $value"
    script = f"for value in 1 5; do mkdir $1/$value; {job} & done; wait"
    output = output_of(
        *ONLY_LOOPBACK, "sh", "-c", script, MPI_LIBRARIES[library][0], tmp_path, ENGINE_BACKEND="mpi"
    )
    assert (output.count("1 gives {2}"), output.count("5 gives {10}")) == (2, 2), output


def test_the_users_choice_of_open_mpis_shared_memory_holds():
    python = MPI_LIBRARIES["openmpi"][0]
    program = "import engine; engine.init(); print(open('/proc/self/maps').read())"
    command = [*ONLY_LOOPBACK, python, "-m", "engine", "run", "--mpi", "-np", "2", python, "-c", program]
    assert "/sm_segment." not in output_of(*command)
    assert "/sm_segment." in output_of(*command, OMPI_MCA_shmem="mmap")
