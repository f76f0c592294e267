"""Elastic jobs on a real Ray cluster, which loses and gains a node."""

import itertools
import os
import time

import numpy as np
import pytest
import ray

import engine
from engine.ray import ElasticRayExecutor, RayExecutor, RayHostDiscovery, ray_logger
from on_ray.conftest import NODE
from support.programs import eventually


@pytest.fixture(autouse=True)
def everything_is_given_back():
    yield
    eventually(lambda: ray.available_resources().get("CPU") == 4)


def train():
    """Each step adds 1 to the total, through an average, until the job has shrunk and grown again."""
    engine.init()

    @engine.elastic.run
    def loop(state):
        while state.sizes[-3:] != [4, 4, 4] or 2 not in state.sizes:
            state.total += float(engine.allreduce(np.float64(1)))
            state.sizes.append(engine.size())
            if engine.rank() == 0:
                ray_logger.log({"size": engine.size()})
            time.sleep(0.05)
            state.commit()

    loop(state := engine.elastic.ObjectState(total=0.0, sizes=[]))
    return engine.rank(), engine.cross_size(), state.total, state.sizes


def test_a_job_goes_on_without_a_node_and_takes_in_a_new_one(cluster):
    changes = {
        4: lambda: cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False),
        2: lambda: cluster.add_node(**NODE),
    }
    executor = ElasticRayExecutor(ElasticRayExecutor.create_settings(min_num_proc=2, timeout_s=60))
    executor.start()
    results = executor.run(train, callbacks=[lambda logged: changes.pop(logged["size"], int)()])
    sizes = results[0][3]
    assert results == [(rank, 2, len(sizes), sizes) for rank in range(4)]
    assert [size for size, _ in itertools.groupby(sizes) if size != 3] == [4, 2, 4]


class Trainer:
    def __init__(self, factor):
        engine.init()
        self.value = factor * engine.size()


def test_ray_executors_elastic_arguments(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the caller's own, which must not reach the ranks
    executor = RayExecutor(RayExecutor.create_settings(60), min_workers=2, max_workers=3, use_gpu=True)
    executor.start(Trainer, [10], extra_env_vars={"ANSWER": 42})
    results = executor.execute(
        lambda own: (own.value, os.getenv("ANSWER"), os.getenv("CUDA_VISIBLE_DEVICES"))
    )
    assert results == [(30, "42", "0,1")] * 3
    with pytest.raises(KeyError, match="missing"):
        executor.run(lambda key: {}[key], ["missing"])
    with pytest.raises(ValueError, match="no lasting workers"):
        executor.execute_single(print)
    executor.shutdown()


def test_a_programs_own_discovery_and_too_few_slots():
    class OneSlot(RayHostDiscovery):
        def find_available_hosts_and_slots(self):
            return {min(super().find_available_hosts_and_slots()): 1}

    def executor(least):
        settings = ElasticRayExecutor.create_settings(
            least, elastic_timeout=2 if least > 1 else 60, discovery=OneSlot()
        )
        return ElasticRayExecutor(settings, override_discovery=False)

    assert executor(1).run(lambda: engine.init() or engine.size()) == [1]
    with pytest.raises(RuntimeError, match="slot"):
        executor(2).run(print)
