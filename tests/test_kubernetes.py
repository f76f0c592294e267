"""One `engine run` on each node, with the variables that Kubernetes and Kubeflow's trainer set.

A pod is a network namespace with an /etc/hosts of its own, which stands for the cluster's DNS.
"""

import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml

from support.namespaces import Hosts
from support.programs import ENGINE_RUN, each_sample_of, eventually, output_of, run
from support.ranks import ROOT, clean_environment

PROGRAM = """if 1:
    import os, sys, engine
    print("started")
    engine.init()
    if os.environ.get("FAILING") == str(engine.rank()):
        sys.exit(3)
    own = engine.rank(), engine.local_rank(), engine.cross_rank(), int(os.environ["RANK"])
    print("ranks", engine.allgather_object("".join(map(str, own))), os.environ["MASTER_PORT"])"""
TWO_BY_TWO = "ranks ['0000', '1101', '2012', '3113']"


@pytest.fixture(scope="module")
def hosts():
    with Hosts(2) as hosts:
        yield hosts


def run_pods(hosts, folder, name, command, variables):
    """Node 0's name resolves only after both have started. Returns each one's status and output."""
    (folder / "hosts").write_text("127.0.0.1 localhost\n")
    with_dns = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind "$0" /etc/hosts && exec "$@"',
        folder / "hosts",
    ]
    pods, logs = {}, {node: folder / f"log{node}" for node in (1, 0)}
    with ExitStack() as undo:
        for node, log in logs.items():
            output = undo.enter_context(log.open("w"))
            words = [*hosts.on(node), *with_dns, *command]
            pods[node] = subprocess.Popen(
                words, env=clean_environment(**variables(node)), stdout=output, stderr=output
            )
            undo.callback(pods[node].kill)
            eventually(lambda: "started" in log.read_text())  # noqa: B023
        with (folder / "hosts").open("a") as file:
            file.write(f"{hosts.address(0)} {name}\n" if name else "")
        return [(pods[node].wait(60), logs[node].read_text()) for node in (0, 1)]


def kubeflows(node):
    return {
        "PET_NNODES": 2,
        "PET_NPROC_PER_NODE": 2,
        "PET_NODE_RANK": node,
        "PET_MASTER_ADDR": "job-node-0-0.job",
        "PET_MASTER_PORT": 29400,
        "ENGINE_JOB_SECRET": "from a Secret",
    }


@pytest.mark.slow
def test_the_manifest_in_the_manual(hosts, tmp_path):
    service, job = yaml.safe_load_all(each_sample_of(ROOT / "docs/clusters.md", "yaml")[0])
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (
        job["spec"]["completionMode"] == "Indexed"
        and job["spec"]["completions"] == job["spec"]["parallelism"] == 2
    )
    assert service["spec"]["clusterIP"] == "None" and pod["subdomain"] == service["metadata"]["name"]
    assert service["spec"]["selector"] == {"batch.kubernetes.io/job-name": job["metadata"]["name"]}
    assert container["command"][:2] == ["engine", "run"] and container["command"][-2:] == [
        "python",
        "train.py",
    ]
    command = [*ENGINE_RUN, *container["command"][2:-2], sys.executable, "-c", PROGRAM]
    given = {each["name"]: each.get("value", "from a Secret") for each in container["env"]}
    name = f"{job['metadata']['name']}-0.{pod['subdomain']}"
    for status, log in run_pods(
        hosts, tmp_path, name, command, lambda node: given | {"JOB_COMPLETION_INDEX": node}
    ):
        assert status == 0 and log.count(f"{TWO_BY_TWO} 29500") == 2, log


@pytest.mark.slow
def test_kubeflows_variables_need_no_flag_and_a_failure_reaches_the_other_node(hosts, tmp_path):
    command = [*ENGINE_RUN, sys.executable, "-c", PROGRAM]
    for status, log in run_pods(hosts, tmp_path, "job-node-0-0.job", command, kubeflows):
        assert status == 0 and log.count(f"{TWO_BY_TWO} 29400") == 2, log
    first, second = run_pods(
        hosts, tmp_path, "job-node-0-0.job", command, lambda node: kubeflows(node) | {"FAILING": 3}
    )
    assert (first[0], second[0]) == (1, 3) and "rank 3" in first[1].splitlines()[-1], first[1]


@pytest.mark.slow
def test_a_name_that_never_resolves_is_named(hosts, tmp_path):
    command = [*ENGINE_RUN, "--start-timeout=1", sys.executable, "-c", PROGRAM]
    _, (status, log) = run_pods(hosts, tmp_path, None, command, kubeflows)
    assert status == 1 and re.search(r"tried job-node-0-0\.job:\d+: the name does not resolve", log), log


def test_one_node_needs_no_secret_and_counts_its_cores():
    output = output_of(
        *ENGINE_RUN, "sh", "-c", "echo size $HOROVOD_SIZE", PET_NNODES=1, PET_NPROC_PER_NODE="auto"
    )
    sizes = re.findall(r"size (\d+)", output)
    assert sizes and sizes == [str(len(sizes))] * len(sizes)


@pytest.mark.parametrize(
    ("flags", "changes", "words"),
    [
        ([], {"ENGINE_JOB_SECRET": ""}, "the same random ENGINE_JOB_SECRET"),
        ([], {"PET_NNODES": "1:4"}, "PET_NNODES is '1:4', but must be a whole number"),
        ([], {"PET_NODE_RANK": ""}, "needs --node-rank or PET_NODE_RANK or JOB_COMPLETION_INDEX"),
        (["--node-rank=2"], {}, "--node-rank is '2', but must be a whole number from 0 to 1"),
        (["--nnodes=2", "-np", "2"], {}, "--nnodes does not go with -np"),
    ],
)
def test_what_is_missing_or_wrong_is_named(flags, changes, words):
    result = run(*ENGINE_RUN, *flags, "true", **kubeflows(0) | changes)
    assert result.returncode == 2 and words in result.stderr
