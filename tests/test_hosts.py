"""Jobs on hosts made of network namespaces, under each launcher."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import engine
from support import elastic, torch_variables
from support.certificates import tls_variables
from support.namespaces import SSH_PORT, Hosts
from support.programs import eventually, is_alive, output_of, run
from support.ranks import MPI_LIBRARIES, ROOT, VENV, Job, clean_environment

pytestmark = pytest.mark.slow

TRAIN = ROOT / "tests/support/training.py"
TWO_BY_TWO = [(0, 4, 0, 2, 0, 2), (1, 4, 1, 2, 0, 2), (2, 4, 0, 2, 1, 2), (3, 4, 1, 2, 1, 2)]
SHORT = "import engine; engine.init(); print(engine.allgather_object(engine.local_size()))"


@pytest.fixture(scope="module")
def hosts():
    with Hosts(4) as hosts:
        hosts.variables = hosts.start_sshd()
        yield hosts


def launcher(hosts, on=3):
    access = ["-p", str(SSH_PORT), "-i", hosts.folder / "identity"]
    return [*hosts.on(on), sys.executable, "-m", "engine", "run", *access]


def slots(hosts, *counts):
    return ["-H", ",".join(f"{hosts.address(host)}:{count}" for host, count in enumerate(counts))]


def ranks_in(output):
    return sorted(tuple(map(int, each.split(","))) for each in re.findall(r"trained as \((.*?)\)", output))


def test_two_hosts_of_two_ranks_train_as_one_process(hosts):
    command = [*launcher(hosts, on=0), "-np", "4", *slots(hosts, 2, 2, 2), sys.executable, TRAIN]
    assert ranks_in(output_of(*command, **hosts.variables)) == TWO_BY_TWO


@pytest.mark.extended
def test_three_uneven_hosts_train_as_one_process_over_tls(hosts, tmp_path):
    (tmp_path / "hosts").write_text(f"{hosts.address(0)}\n{hosts.address(1)} slots=2\n{hosts.address(2)}:1\n")
    command = [*launcher(hosts), "--hostfile", tmp_path / "hosts", sys.executable, TRAIN]
    expected = [(0, 4, 0, 1, 0, 3), (1, 4, 0, 2, 1, 3), (2, 4, 1, 2, 0, 1), (3, 4, 0, 1, 2, 3)]
    assert ranks_in(output_of(*command, **hosts.variables, **tls_variables())) == expected


def test_arguments_and_variables_arrive_unchanged_and_the_secret_is_on_no_command_line(hosts):
    awkward = ["two words", "it's", 'a "quote"', "$HOME `id` $(id)", "", "*", "a\nb", "naïve\\", "; exit 3"]
    program = """if 1:
        import json, os, pathlib, sys
        secret = os.environ["ENGINE_JOB_SECRET"].encode()
        for path in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
            assert secret not in path.read_bytes() if path.exists() else True
        print(json.dumps([sys.argv[1:], os.environ["AWKWARD"], os.getcwd()]))"""
    command = [*launcher(hosts), *slots(hosts, 1, 1), sys.executable, "-c", program, *awkward]
    result = run(*command, AWKWARD=" ".join(awkward), **hosts.variables)
    seen = [json.loads(line[4:]) for line in result.stdout.splitlines()]
    assert seen == [[awkward, " ".join(awkward), str(ROOT)]] * 2, result.stderr


def test_between_hosts_a_reducescatter_and_a_sharded_step_send_no_more_than_they_must(hosts):
    """Of 4 MB, a host sends half in a reducescatter, and all in an allreduce or a sharded step."""
    program = """
import pathlib, numpy, engine
from engine.core.tensors._arrays import NUMPY_ARRAYS
from engine.training.adapter import calls

def megabytes(call):
    counter = pathlib.Path("/sys/class/net/eth0/statistics/tx_bytes")
    engine.barrier()
    before = int(counter.read_text())
    engine.barrier()
    call()
    engine.barrier()
    return round((int(counter.read_text()) - before) / 1e6)

def sharded_step():
    flags = calls.GROUPED | calls.IN_PLACE
    request = NUMPY_ARRAYS, flags, list(data.reshape(8, -1)), "x", engine.global_process_set
    calls.reduce_to_owners(*request, [0, 1, 2, 3] * 2, engine.Sum, 1, 1)
    calls.broadcast_from_owners(*request, [0, 1, 2, 3] * 2)

engine.init()
data = numpy.ones(1_000_000, numpy.float32)
steps = lambda: engine.reducescatter(data), lambda: engine.allreduce(data), sharded_step
print("sent", *map(megabytes, steps))
"""
    output = output_of(
        *launcher(hosts), *slots(hosts, 2, 2), sys.executable, "-c", program, **hosts.variables
    )
    assert re.findall("sent (.*)", output) == ["2 4 4"] * 4


@pytest.mark.parametrize("chosen", [[], ["--network-interface", "eth1"]])
def test_the_data_goes_over_the_chosen_interface_or_one_that_works(hosts, chosen):
    program = "import engine, numpy; engine.init(); engine.allreduce(numpy.ones(1_000_000))"
    before = {name: hosts.bytes_sent(1, name) for name in ("eth0", "eth1")}
    output_of(
        *launcher(hosts), *chosen, *slots(hosts, 1, 1), sys.executable, "-c", program, **hosts.variables
    )
    busy = [name for name, count in before.items() if hosts.bytes_sent(1, name) - count > 1_000_000]
    assert busy == ["eth1" if chosen else "eth0"]


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (
            ["--network-interface", "docker0"],
            255,
            r"cannot reach 10.77.0.1: no answer on docker0 \(172.17.0.1\)",
        ),
        (["--network-interface", "ib0"], 255, "cannot reach 10.77.0.1: it has no such interface"),
        (["-p", "2223"], 255, "Connection refused(.|\n)*cannot start the engine on 10.77.0.[12]"),
        (["-H", "10.77.0.1,10.77.0.99", "--start-timeout", "2"], 255, "10.77.0.99 did not answer within 2 s"),
        (["no-such-program"], 127, "10.77.0.[12]: cannot start 'no-such-program'"),
    ],
)
def test_a_job_that_cannot_start_says_why(hosts, change, status, words):
    result = run(*launcher(hosts), *slots(hosts, 1, 1), *change, "true", **hosts.variables)
    assert result.returncode == status
    assert re.search(words, result.stderr), result.stderr


def test_torchruns_variables_over_ssh_name_a_port_that_is_free_on_rank_0s_host(hosts):
    ports = "/proc/sys/net/ipv4/ip_local_port_range"
    before = hosts.run(0, "cat", ports)
    hosts.run(0, "sh", "-c", f"echo 10000 10099 > {ports}")
    try:
        command = [
            *launcher(hosts),
            "--network-interface",
            "eth1",
            *slots(hosts, 1, 2),
            *torch_variables.SHOW,
        ]
        output = output_of(*command, **hosts.variables, **torch_variables.STALE)
    finally:
        hosts.run(0, "sh", "-c", f"echo {' '.join(before.split())} > {ports}")
    assert torch_variables.ranks_in(output) == [(0, 3, 0, 1, 0, 2), (1, 3, 0, 2, 1, 2), (2, 3, 1, 2, 1, 2)]
    ranks = torch_variables.variables_in(output)
    ((address, port),) = {(each["MASTER_ADDR"], int(each["MASTER_PORT"])) for each in ranks}
    assert (address, 10000 <= port < 10100) == (hosts.address(0, "eth1"), True)
    assert not any(each.items() & torch_variables.STALE.items() for each in ranks)


def test_an_unedited_torch_program_over_ssh(hosts):
    command = [*launcher(hosts, on=0), "--torch", *slots(hosts, 1, 1), sys.executable]
    output = output_of(*command, "tests/support/unedited.py", **hosts.variables)
    assert (output.count("all checked"), output.count("groups use the engine")) == (2, 1)


def test_a_torch_group_whose_first_rank_is_not_on_the_first_host(hosts):
    program = """if 1:
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        group = dist.new_group([1, 2], backend="engine")
        if dist.get_rank():
            dist.all_reduce(total := torch.tensor(dist.get_rank()), group=group)
            print("the total is", total.item())
        dist.barrier()
        dist.destroy_process_group()"""
    command = [*launcher(hosts, on=0), *slots(hosts, 1, 1, 1), sys.executable, "-c", program]
    assert output_of(*command, **hosts.variables).count("the total is 3") == 2


def test_the_first_failure_on_any_host_is_the_jobs(hosts):
    program = "import engine, os; engine.init(); engine.barrier()\n"
    program += "engine.rank() == 3 and os._exit(7); engine.barrier()"
    result = run(*launcher(hosts), *slots(hosts, 2, 2), sys.executable, "-c", program, **hosts.variables)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (
        7,
        "engine run: rank 3 exited with status 7",
    )
    assert result.stderr.count("PeerError: rank 3 has died") == 3


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_ending_the_launcher_ends_the_remote_ranks(hosts, number):
    program = """if 1:
        import os, signal, subprocess, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("saved"))
        print(os.getpid(), subprocess.Popen(["sleep", "100"], start_new_session=True).pid)
        time.sleep(100)"""
    command = [*launcher(hosts), *slots(hosts, 2, 1), sys.executable, "-c", program]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=clean_environment(**hosts.variables), **pipes) as process:
        ids = [int(word) for _ in range(3) for word in process.stdout.readline().split()[1:]]
        assert len(ids) == 6
        process.send_signal(number)
        assert process.stderr.read().count("saved") == (3 if number == signal.SIGTERM else 0)
    eventually(lambda: not any(map(is_alive, ids)))


def test_an_elastic_job_outlives_rank_0s_host_and_takes_in_another(hosts, tmp_path):
    def offer(*numbers):
        return elastic.discovery(tmp_path, "\n".join(map(hosts.address, numbers)))

    (tmp_path / "hold").touch()
    options = {"launcher": launcher(hosts), "variables": hosts.variables}
    with elastic.Job(tmp_path, "-np", 2, "--min-np", 1, offer(0, 1), **options) as job:
        first = psutil.Process(int(job.wait_for(r"pid (\d+) is rank 0 of 2 on 10.77.0.1")[0]))
        offer(0, 1, 2, 98)
        job.wait_for(r"is rank \d of 3", 3)
        os.kill(first.ppid(), signal.SIGKILL)  # the host's agent
        job.wait_for(r"is rank 1 of 2 on 10.77.0.3")
        results = job.check(2)
    assert "lost the connection to 10.77.0.1, with rank 0; 10.77.0.1 stays out" in job.log
    assert [(each["first"][0], each["ranks"][4]) for each in results] == [(1, 2), (2, 2)]


def test_an_elastic_job_drops_a_host_that_is_cut_off(hosts, tmp_path):
    (tmp_path / "hold").touch()
    flags = "--min-np", 1, *slots(hosts, 1, 2)
    options = {"launcher": launcher(hosts, on=0), "variables": hosts.variables | {"ENGINE_PEER_TIMEOUT": 2}}
    with elastic.Job(tmp_path, *flags, **options) as job:
        pids = job.wait_for(r"pid (\d+) is rank [12] of 3", 2)
        hosts.run("switch", "ip", "link", "set", "eth0-1", "nomaster")
        try:
            job.wait_for("is rank 0 of 1")
        finally:
            hosts.run("switch", "ip", "link", "set", "eth0-1", "master", "eth0")
            for pid in pids:  # or they would wait until their host notices
                os.kill(int(pid), signal.SIGKILL)
        job.check(1)
    assert re.search(r"engine run: rank [12] .*, and was killed", job.log)


SNIFFER = """
import select, socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.bind(("eth0", 0))
print(flush=True)
with open(sys.argv[1], "wb") as file:
    while tap in select.select([tap, sys.stdin], [], [])[0]:
        file.write(tap.recv(1 << 17))
"""


@pytest.mark.parametrize("tls", [False, True])
def test_tls_hides_data_names_and_introductions_on_the_wire(hosts, tls, tmp_path):
    command = [*hosts.on(1), sys.executable, "-c", SNIFFER, tmp_path / "capture"]
    variables = {"ENGINE_RENDEZVOUS": hosts.address(0), **(tls_variables() if tls else {})}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sniffer:
        sniffer.stdout.readline()
        with Job(2, prefix=hosts.on, **variables) as job:
            job.run(lambda rank, size: engine.allgather(b"confidential" * 2000, name="telltale").size)
    capture = (tmp_path / "capture").read_bytes()
    assert len(capture) > 48_000
    assert [word in capture for word in (b"confidential", b"telltale", b"affinity")] == [not tls] * 3
    assert job.secret.encode() not in capture


def test_gloo_socket_ifname_and_a_list_of_ranks_without_a_launcher(hosts):
    def check(rank, size):
        if rank:
            engine.init([2, 1])
            assert engine.allreduce(np.ones(1_000_000), op=engine.Sum).min() == 2

    before = hosts.bytes_sent(1, "eth1")
    variables = {
        "ENGINE_RENDEZVOUS": ",".join(map(hosts.address, range(3))),
        "GLOO_SOCKET_IFNAME": "ib0,eth1",
    }
    with Job(3, init=False, prefix=hosts.on, **variables) as job:
        job.run(check)
    assert hosts.bytes_sent(1, "eth1") - before > 8_000_000


def together(commands):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen(command, env=clean_environment(**variables), **pipes)
        for command, variables in commands
    ]
    try:
        output = "".join(process.communicate(timeout=100)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()
    assert [process.wait() for process in processes] == [0] * len(processes), output
    return output


def test_torchrun_on_two_hosts(hosts):
    flags = ["--nnodes=2", "--nproc-per-node=2", f"--master-addr={hosts.address(0)}"]
    commands = [
        [*hosts.on(host), VENV / "bin/torchrun", *flags, f"--node-rank={host}", TRAIN] for host in (0, 1)
    ]
    assert ranks_in(together([(command, {"OMP_NUM_THREADS": 1}) for command in commands])) == TWO_BY_TWO


@pytest.mark.extended
def test_torchrun_on_one_host_and_twice(hosts):
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29501", "--no-python"]
    program = f"{SHORT}; engine.shutdown(); {SHORT}"
    assert (
        output_of(*hosts.on(0), VENV / "bin/torchrun", *flags, sys.executable, "-c", program).count("[2, 2]")
        == 4
    )


def test_torchruns_variables_alone_and_a_process_group_afterwards(hosts):
    program = f"{SHORT}; import torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier()"
    variables = {
        "WORLD_SIZE": 2,
        "MASTER_ADDR": hosts.address(0),
        "MASTER_PORT": 29502,
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    commands = [
        ([*hosts.on(rank), sys.executable, "-c", program], variables | {"RANK": rank}) for rank in (0, 1)
    ]
    assert together(commands).count("[1, 1]") == 2


@pytest.mark.parametrize(("host_of", "sizes"), [([0, 0, 1], [2, 2, 1]), ([0, 0], [2, 2])])
def test_the_variables_of_srun(hosts, tmp_path, host_of, sizes):
    variables = {
        "SLURM_JOB_ID": 7,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": len(host_of),
        "HOME": tmp_path,
    }
    variables |= {
        "SLURM_STEP_NUM_NODES": len(set(host_of)),
        "SLURM_STEP_NODELIST": f"10.77.0.[1-{max(host_of) + 1}]",
    }
    commands = [
        ([*hosts.on(host), sys.executable, "-c", SHORT], variables | {"SLURM_PROCID": rank})
        for rank, host in enumerate(host_of)
    ]
    assert together(commands).count(str(sizes)) == len(host_of)
    assert (tmp_path / ".config/engine/secret.json").stat().st_mode & 0o777 == 0o600


def test_mpirun_on_two_hosts(hosts, tmp_path):
    python, (mpiexec, *_) = MPI_LIBRARIES["mpich"]
    ssh = tmp_path / "ssh"
    access = ["-p", SSH_PORT, "-i", hosts.folder / "identity", "-oStrictHostKeyChecking=accept-new"]
    ssh.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, [hosts.folder / "ssh", *access]))} "$@"\n')
    ssh.chmod(0o755)
    flags = [
        "-launcher",
        "ssh",
        "-launcher-exec",
        ssh,
        "-iface",
        "eth0",
        "-hosts",
        slots(hosts, 2, 2)[1],
        "-n",
        "4",
    ]
    variables = {"OMP_NUM_THREADS": 1, "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "eth0", "UCX_TLS": "tcp,self"}
    before = hosts.bytes_sent(1, "eth0")
    output = output_of(*hosts.on(3), mpiexec, *flags, python, TRAIN, UCX_NET_DEVICES="eth0", **variables)
    assert hosts.bytes_sent(1, "eth0") - before > 1_000_000
    assert ranks_in(output) == TWO_BY_TWO


def test_the_distributed_back_end_finds_its_other_host(hosts):
    address = f"tcp://{hosts.address(0)}:29517"

    def check(rank, size):
        import torch.distributed as dist

        dist.init_process_group("engine", address, rank=rank, world_size=size)
        dist.all_gather_object(everyone := [None] * size, rank)
        dist.destroy_process_group()
        return everyone

    with Job(2, init=False, prefix=hosts.on) as job:
        assert job.run(check) == [[0, 1]] * 2
