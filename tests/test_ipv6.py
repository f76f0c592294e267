"""Jobs on hosts that have no IPv4 address at all."""

import re
import subprocess
import sys

import pytest

from engine.launch import _hosts
from engine.net._bootstrap import ports_of
from support import elastic
from support.certificates import tls_variables
from support.namespaces import SSH_PORT, Hosts
from support.programs import output_of
from support.ranks import Job, clean_environment

SUM = "import engine, numpy; engine.init(); print('sum', engine.allreduce(numpy.ones(9999), op=1)[-1])"
C10D = """if 1:
    import torch, torch.distributed as dist
    dist.init_process_group("engine")
    dist.all_reduce(total := torch.ones(1))
    print("sum", total.item())"""


@pytest.fixture(scope="module")
def hosts():
    with Hosts(3, ipv6=True) as hosts:
        assert not hosts.run(0, "ip", "-4", "address")
        hosts.variables = hosts.start_sshd()
        yield hosts


def launcher(hosts, on=2):
    return [
        *hosts.on(on),
        sys.executable,
        "-m",
        "engine",
        "run",
        "-p",
        str(SSH_PORT),
        "-i",
        hosts.folder / "identity",
    ]


def sums_in(output):
    return re.findall(r"sum (\S+)", output)


def test_addresses_in_host_lists_and_in_the_rendezvous(tmp_path):
    assert _hosts.parse_list("[fd00::1]:2,me@[::1],a:3") == {"fd00::1": 2, "me@::1": 1, "a": 3}
    (tmp_path / "hosts").write_text("fd00::1:2 slots=3\n[fd00::2] slots=1\n")
    assert _hosts.read_file(tmp_path / "hosts") == {"fd00::1:2": 3, "fd00::2": 1}
    with pytest.raises(ValueError, match="put an IPv6 address in brackets"):
        _hosts.parse_list("fd00::1:2")
    assert ports_of("[fd00::1]:80", b"") == ("fd00::1", [80])
    assert ports_of("fd00::1:80", b"")[0] == "fd00::1:80" and ports_of("[::1]", b"") == ports_of("::1", b"")
    with pytest.raises(ValueError, match="must have HOST or HOST:PORT"):
        ports_of("[::1]:", b"")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "secure"), [(SUM, True), (C10D, False)], ids=["tls", "torch.distributed"]
)
def test_engine_run_over_ssh(hosts, program, secure):
    slots = f"[{hosts.address(0)}]:{1 + secure},[{hosts.address(1)}]:1"
    variables = hosts.variables | (tls_variables() if secure else {})
    output = output_of(*launcher(hosts, on=0), "-H", slots, sys.executable, "-c", program, **variables)
    assert sums_in(output) == [f"{2 + secure}.0"] * (2 + secure)


@pytest.mark.slow
def test_ranks_that_are_started_by_hand_and_gloo_on_one_host(hosts):
    def total(rank, size):
        import engine

        return engine.allgather_object(rank)

    with Job(3, prefix=hosts.on, ENGINE_RENDEZVOUS=f"[{hosts.address(0)}]:4321") as job:
        assert job.run(total) == [[0, 1, 2]] * 3
    output = output_of(*launcher(hosts), "-np", "2", sys.executable, "-c", SUM, ENGINE_BACKEND="gloo")
    assert sums_in(output) == ["2.0"] * 2


@pytest.mark.slow
def test_a_function_and_an_elastic_job(hosts, tmp_path):
    slots = f"[{hosts.address(0)}]:1,[{hosts.address(1)}]:1"
    ssh = f"ssh_port={SSH_PORT}, ssh_identity_file='{hosts.folder}/identity'"
    function = "lambda: engine.init() or engine.cross_size()"
    program = f"import engine; print(engine.run({function}, num_proc=2, hosts='{slots}', {ssh}))"
    assert "[2, 2]" in output_of(*hosts.on(2), sys.executable, "-c", program, **hosts.variables)
    flags = "-np", 2, "--min-np", 1, elastic.discovery(tmp_path, slots.replace(",", "\n"))
    options = {"launcher": launcher(hosts), "variables": hosts.variables}
    elastic.Job(tmp_path, *flags, **options, faults=[["step", 3, 0, "SIGKILL"]]).check(1)


@pytest.mark.slow
def test_a_host_that_has_both_kinds_of_address_uses_the_one_that_works(hosts):
    change = "10.77.0.1/24", "dev", "eth0"
    hosts.run(0, "ip", "address", "add", *change)
    try:
        flags = "--network-interface", "eth0", "-H", f"[{hosts.address(0)}],[{hosts.address(1)}]"
        output = output_of(*launcher(hosts), *flags, sys.executable, "-c", SUM, **hosts.variables)
    finally:
        hosts.run(0, "ip", "address", "delete", *change)
    assert sums_in(output) == ["2.0"] * 2


@pytest.mark.extended
def test_torchrun(hosts):
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    flags = ["--nnodes=2", f"--master-addr={hosts.address(0)}", "--no-python", sys.executable, "-c", SUM]
    agents = [
        subprocess.Popen(
            [*hosts.on(node), *torchrun, f"--node-rank={node}", *flags],
            env=clean_environment(),
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    try:
        assert [sums_in(each.communicate(timeout=100)[0]) for each in agents] == [["2.0"]] * 2
    finally:
        for each in agents:
            each.terminate()
