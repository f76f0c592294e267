"""`engine.spark.run`, on a real cluster of two executors with two task slots each."""

import importlib
import io
import os
import re
import sys
import time

import numpy as np
import pyspark
import pytest

import engine
import engine.spark
from engine.net._interfaces import interfaces
from support import interface
from support.programs import eventually, is_alive, samples_of
from support.ranks import ROOT


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    assert list(interfaces()) == ["lo"], "run `make suite-spark`"
    folder = tmp_path_factory.mktemp("spark")
    (folder / "gpus").write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["0", "1", "2", "3"]}'\n""")
    (folder / "gpus").chmod(0o755)
    (folder / "jars").symlink_to(f"{pyspark.__path__[0]}/jars")  # the workers keep their files in SPARK_HOME
    (folder / "bin").symlink_to(f"{pyspark.__path__[0]}/bin")
    (folder / "python").symlink_to(f"{pyspark.__path__[0]}/python")
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, SPARK_HOME=str(folder))
    os.environ["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"  # they start sooner
    settings = {
        "ui.enabled": "false",
        "executor.memory": "512m",
        "worker.resource.gpu.amount": "2",
        "worker.resource.gpu.discoveryScript": str(folder / "gpus"),
        "executor.resource.gpu.amount": "2",
        "task.resource.gpu.amount": "1",
        "scheduler.minRegisteredResourcesRatio": "1",
        "cores.max": "4",
    }
    configuration = pyspark.SparkConf().setAll([(f"spark.{name}", each) for name, each in settings.items()])
    with pyspark.SparkContext("local-cluster[2,2,1024]", conf=configuration) as context:
        yield context


def total(factor, offset=0):
    engine.init()
    print("out", engine.rank(), os.environ["WORD"])
    print("err", file=sys.stderr, end="")
    result = float(engine.allreduce(np.float64(engine.rank() * factor), op=engine.Sum)) + offset
    return engine.rank(), engine.local_size(), result, os.environ["CUDA_VISIBLE_DEVICES"]


def test_results_output_variables_and_gpus():
    out, err = io.StringIO(), io.StringIO()
    options = {"env": {"WORD": "hi"}, "stdout": out, "stderr": err, "prefix_output_with_timestamp": True}
    results = engine.spark.run(total, (2,), {"offset": 1}, **options)
    assert [each[:3] for each in results] == [(rank, 4, 13.0) for rank in range(4)]
    assert {each[3] for each in results} <= {"0,1", "1,0"}
    assert sorted(re.findall(r":\d\d \[(\d)\] out \1 hi\n", out.getvalue())) == list("0123")
    assert err.getvalue().count("] err\n") == 4


def test_ranks_on_several_hosts_and_horovods_imports():
    importlib.import_module("engine.horovod")
    assert interface.faults(["spark"]) == []

    def hosts():
        from horovod.common.process_sets import global_process_set

        os.environ.update(
            ENGINE_HOST_ID=str(int(os.environ["HOROVOD_RANK"]) // 2), ENGINE_RENDEZVOUS="127.0.0.1"
        )
        engine.init()
        return engine.allgather_object(engine.cross_rank()), global_process_set.size()

    assert importlib.import_module("horovod.spark").run(hosts, num_proc=3) == [([0, 0, 1], 3)] * 3


def test_a_failure_is_raised_and_no_rank_is_left(tmp_path):
    def fail():
        engine.init()
        (tmp_path / str(os.getpid())).touch()
        engine.barrier()
        return {}["missing"] if engine.rank() == 1 else time.sleep(100)

    with pytest.raises(KeyError, match=r"rank 1 failed(.|\n)*in fail"):
        engine.spark.run(fail, num_proc=2)
    eventually(lambda: not any(is_alive(int(each.name)) for each in tmp_path.iterdir()))
    with pytest.raises(RuntimeError, match="rank 0 exited with status 7"):
        engine.spark.run(os._exit, (7,), num_proc=1)


def test_the_sample_in_the_docs():
    names = {}
    exec(samples_of(ROOT / "docs/clusters.md", "py").partition("import ray")[0], names)
    assert names["results"] == [6, 6, 6, 6]


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="num_proc must be"):
        engine.spark.run(print, num_proc=0)
    with pytest.raises(ValueError, match="HOROVOD_CACHE_CAPACITY is 'x'"):
        engine.spark.run(print, env={"HOROVOD_CACHE_CAPACITY": "x"})
    with pytest.raises(RuntimeError, match="/no/python"):
        engine.spark.run(print, num_proc=1, executable="/no/python")
    with pytest.raises(TimeoutError, match="has started 0 of 5 ranks within 1 s"):
        engine.spark.run(print, num_proc=5, start_timeout=1)
