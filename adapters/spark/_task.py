"""The barrier task that is one rank."""

import json
from collections.abc import Iterable, Mapping

from engine.launch._external import rank_variables, run_rank, shm_domain, split_port, visible_gpus
from engine.spark._library import pyspark


def run_task(shared: Mapping[str, str], python: str | None, _: Iterable[object]) -> list[object]:
    """Tasks that can share memory are one host, whose ranks are consecutive."""
    context = pyspark.BarrierTaskContext.get()
    gpus = context.resources().get("gpu")
    own = json.dumps([shm_domain(), gpus.addresses if gpus else []])
    hosts, all_gpus = zip(*map(json.loads, context.allGather(own)), strict=True)
    by_host: dict[str, list[int]] = {}
    for task, host in enumerate(hosts):
        by_host.setdefault(host, []).append(task)
    addresses = [split_port(each.address)[0] for each in context.getTaskInfos()]
    names = {host: f"{addresses[tasks[0]]}-{tasks[0]}" for host, tasks in by_host.items()}
    counts = {names[host]: len(tasks) for host, tasks in by_host.items()}
    host = hosts[context.partitionId()]
    ranks = rank_variables(counts, addresses[0] if len(counts) > 1 else "", shared)[names[host]]
    rank = list(ranks)[by_host[host].index(context.partitionId())]
    run_rank(rank, visible_gpus([all_gpus[task] for task in by_host[host]]) | ranks[rank], python)
    return []
