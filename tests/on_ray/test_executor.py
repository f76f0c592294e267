"""`RayExecutor`, on a real cluster of two nodes on this machine."""

import importlib
import os
import sys

import numpy as np
import pytest
import ray

import engine
from engine.ray import RayExecutor
from support import interface
from support.programs import each_sample_of, eventually, output_of
from support.ranks import ROOT

SETTINGS = RayExecutor.create_settings(timeout_s=60)


@pytest.fixture(scope="module", autouse=True)
def by_value(cluster):
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def started():
    executors = []

    def start(settings=SETTINGS, *making, variables=None, **options):
        executors.append(RayExecutor(settings, **options))
        executors[-1].start(*making, extra_env_vars=variables)
        return executors[-1]

    yield start
    for each in executors:
        each.shutdown()
    eventually(lambda: ray.available_resources().get("CPU") == 4)


class Trainer:
    def __init__(self, start, step):
        engine.init()
        self.value, self.step = start + engine.rank(), step

    def train(self):
        self.value += self.step
        return float(engine.allreduce(np.float64(self.value)))


def own_ranks():
    engine.init()
    where = engine.rank(), engine.local_rank(), engine.cross_rank(), engine.cross_size()
    return *where, int(engine.allreduce(np.int64(1), op=engine.Sum))


def test_actors_keep_their_objects_and_survive_a_failure(started):
    executor = started(SETTINGS, Trainer, [10], {"step": 2}, num_workers=2, variables={"ANSWER": 42})
    assert executor.execute(Trainer.train) == [12.5, 12.5]
    assert executor.execute(lambda trainer: trainer.train()) == [14.5, 14.5]
    assert executor.execute_single(lambda trainer: trainer.value) == 14
    assert executor.run(os.getenv, ["ANSWER"]) == ["42", "42"]
    assert ray.get(executor.run_remote(lambda a, b: a * engine.rank() + b, [2], {"b": 1})) == [1, 3]
    assert executor.run(own_ranks) == [(0, 0, 0, 1, 2), (1, 1, 0, 1, 2)]

    def fail_alone():
        return {}["missing"] if engine.rank() == 1 else engine.barrier()

    with pytest.raises(KeyError, match="in fail_alone"):
        executor.run(fail_alone)
    assert executor.run(own_ranks) == [(0, 0, 0, 1, 2), (1, 1, 0, 1, 2)]
    with pytest.raises(ray.exceptions.RayError, match="died"):  # as Ray or as the other rank sees it
        executor.run(lambda: os._exit(1) if engine.rank() else engine.barrier())


def test_the_sample_in_the_docs():
    _, fixed, elastic = each_sample_of(ROOT / "docs/clusters.md", "py")
    program = f"{fixed}\nprint(results)\n{elastic}\nprint(results)"
    address = ray.get_runtime_context().gcs_address
    output = output_of(sys.executable, "-c", program, RAY_ADDRESS=address)
    assert "[10, 11, 12, 13]" in output and "[100, 100, 100, 100]" in output
    eventually(lambda: ray.available_resources().get("CPU") == 4)


def test_two_nodes_with_gpus_and_horovods_imports(started):
    importlib.import_module("engine.horovod")

    def imports():
        from horovod.common.process_sets import global_process_set

        return global_process_set.size()

    assert interface.faults(["ray"]) == []
    executor = started(num_hosts=2, num_workers_per_host=2, use_gpu=True)
    assert executor.run(own_ranks) == [(0, 0, 0, 2, 4), (1, 1, 0, 2, 4), (2, 0, 1, 2, 4), (3, 1, 1, 2, 4)]
    assert executor.run(imports) == [4] * 4
    own = executor.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"].split(",")[engine.local_rank()])
    assert sorted(own[:2]) == sorted(own[2:]) == ["0", "1"]


def test_the_callers_placement_group_is_used_and_left_alone():
    def trial():
        executor = RayExecutor(SETTINGS, num_workers=1)
        executor.start()
        try:
            return executor.run(lambda: ray.util.get_current_placement_group().id)
        finally:
            executor.shutdown()

    group = ray.util.placement_group([{"CPU": 2}])
    inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
    assert ray.get(ray.remote(trial).options(scheduling_strategy=inside).remote()) == [group.id]
    assert ray.util.placement_group_table(group)["state"] == "CREATED"
    ray.util.remove_placement_group(group)


def test_what_cannot_work_is_refused(started):
    for options, words in [
        ({}, "either num_workers or num_hosts"),
        ({"num_workers": 1, "num_hosts": 1}, "either num_workers or num_hosts"),
        ({"num_workers": 0}, "num_workers must be a whole number"),
        ({"num_workers": 1, "gpus_per_worker": 1}, "needs use_gpu"),
        ({"min_workers": 1, "num_workers": 1}, "no num_workers or num_hosts"),
        ({"min_workers": 3, "max_workers": 2}, "from 3 to 2 ranks"),
        ({"num_workers": 1, "variables": {"HOROVOD_CACHE_CAPACITY": "x"}}, "HOROVOD_CACHE_CAPACITY is 'x'"),
    ]:
        with pytest.raises(ValueError, match=words):
            started(**options)
    with pytest.raises(ValueError, match=r"call start\(\) first"):
        RayExecutor(SETTINGS, num_workers=1).run(print)
    with pytest.raises(TimeoutError, match=r"no room for 3 times .* each on a node of its own"):
        started(RayExecutor.create_settings(placement_group_timeout_s=0.2), num_hosts=3)
