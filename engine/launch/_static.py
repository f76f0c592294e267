"""Running a static job, which has the same ranks from start to end, and ends with its first failure."""

import functools
import secrets
import shlex
from collections.abc import Sequence
from contextlib import closing

from engine._errors import list_ranks
from engine._settings import RENDEZVOUS_VARIABLE, SECRET_VARIABLE
from engine.launch import _store_port, _torch_rank
from engine.launch._hosts import Hosts, is_local, rank_variables
from engine.launch._job import Job, Ranks
from engine.launch._options import NodeOptions, OutputOptions, SshOptions
from engine.launch.local._ranks import LocalRanks
from engine.net import _torch_variables
from engine.net._interfaces import loopback
from engine.net._membership import ELASTIC_VARIABLE


def run_static_job(
    command: Sequence[str],
    environment: dict[str, str],
    hosts: Hosts,
    ssh: SshOptions,
    output: OutputOptions,
    for_torch: bool,
    node: NodeOptions | None = None,
) -> int:
    """Returns the status of the rank that failed first, as a shell would give it.

    With `for_torch`, the ranks get torchrun's variables too. With `node`, this starts only that node's ranks.
    """
    shared = node if node and node.nodes > 1 else None  # with other launchers
    secret = environment[SECRET_VARIABLE] if shared else secrets.token_hex(32)
    environment = environment | {SECRET_VARIABLE: secret}
    environment.pop(ELASTIC_VARIABLE, None)
    by_host = rank_variables(hosts)
    by_rank = {rank: variables for each in by_host.values() for rank, variables in each.items()}
    counts = list(hosts.values())
    if for_torch:
        for rank, variables in by_rank.items():
            variables.update(_torch_rank.variables(counts, rank))
    job = Job(len(by_rank), output)
    if node:
        by_host = dict([list(by_host.items())[node.node_rank]])
        (by_rank,) = by_host.values()
    for rank in by_rank:
        job.set_rank(rank, rank)
    for host, each in by_host.items():
        job.note(f"starting {list_ranks(list(each))} on {host}: {shlex.join(map(str, command))}")
    ranks: Ranks
    if node or all(map(is_local, hosts)):
        root = shared.master_address if shared else loopback()
        if not (shared and environment.get(RENDEZVOUS_VARIABLE)):  # the user's value may name a port
            environment[RENDEZVOUS_VARIABLE] = root if len(hosts) > 1 else ""
        if for_torch:
            port = _torch_variables.given_port(environment) or _store_port.reserve()
            environment |= _torch_variables.of_job(counts, root, port)
        ranks = local = LocalRanks(job.loop, job)
        start = functools.partial(local.start, command, environment, by_rank, job.windows(), 0)
    else:
        from engine.launch.ssh._ranks import RemoteRanks  # a job on one host does not wait for it to load

        ranks = remote = RemoteRanks(job, ssh, secret)
        start = functools.partial(remote.start, command, environment, by_host, for_torch)
    with closing(ranks):
        job.watch(ranks, start, job.fail_if_only_frozen_ranks_remain)
    return job.finish()
