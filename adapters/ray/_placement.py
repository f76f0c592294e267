"""Reserving room on a Ray cluster, and starting actors in it."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from engine.ray._library import ray
from engine.ray._worker import BaseHorovodWorker


@dataclass(frozen=True)
class Demand:
    bundles: int
    workers_per_bundle: int
    strategy: str  # Ray's, for placing the bundles
    cpus: float  # for each worker
    gpus: float
    may_inherit: bool  # the placement group that the caller runs in


def start_workers(demand: Demand, timeout: float, undo: ExitStack) -> dict[str, list[Any]]:
    """Returns them once all run, by node."""
    inherited = ray.util.get_current_placement_group() if demand.may_inherit else None
    group = inherited or _reserve(demand, timeout, undo)
    actor = ray.remote(BaseHorovodWorker)
    workers = []
    for index in range(demand.bundles * demand.workers_per_bundle):
        bundle = -1 if inherited else index // demand.workers_per_bundle
        where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, bundle, False)
        workers.append(
            actor.options(num_cpus=demand.cpus, num_gpus=demand.gpus, scheduling_strategy=where).remote()
        )
        undo.callback(ray.kill, workers[-1])
    answers = [worker.node_id.remote() for worker in workers]
    if late := ray.wait(answers, num_returns=len(answers), timeout=timeout)[1]:
        raise TimeoutError(
            f"{len(late)} of {len(workers)} workers did not start within {timeout:g} s, each with "
            f"{demand.cpus} CPUs and {demand.gpus} GPUs, in a placement group of {group.bundle_specs}"
        )
    by_node: dict[str, list[Any]] = {}
    for node, worker in zip(ray.get(answers), workers, strict=True):
        by_node.setdefault(node, []).append(worker)
    return by_node


def _reserve(demand: Demand, timeout: float, undo: ExitStack) -> Any:
    each = {"CPU": demand.cpus, "GPU": demand.gpus}
    bundle = {name: amount * demand.workers_per_bundle for name, amount in each.items() if amount}
    group = ray.util.placement_group([bundle] * demand.bundles, demand.strategy)
    undo.callback(ray.util.remove_placement_group, group)
    if not group.wait(timeout):
        apart = ", each on a node of its own," if demand.strategy == "STRICT_SPREAD" else ""
        raise TimeoutError(
            f"Ray found no room for {demand.bundles} times {bundle}{apart} within {timeout:g} s "
            f"(placement_group_timeout_s); it has free: {ray.available_resources()}"
        )
    return group
