"""The examples, the samples in the docs, the benchmark, and importing."""

import inspect
import re
import sys

import pytest

import engine.keras
import engine.tensorflow
import engine.tensorflow.keras as hvd
from support.programs import RUN, output_of, run, samples_of
from support.ranks import ROOT


def test_the_examples_and_the_samples_in_the_docs():
    """In one job, to import TensorFlow once."""
    samples = samples_of(ROOT / "docs/tensorflow.md")
    examples = [f"runpy.run_path('examples/{name}.py')" for name in ("keras_digits", "tensorflow_loop")]
    output = output_of(
        *RUN, "-c", "\n".join(["import runpy", *examples, samples, "print('reached the end')"])
    )
    accuracies = re.findall(r"accuracy ([\d.]+)%, with equal", output)
    assert len(accuracies) == output.count("reached the end") == 2
    assert min(map(float, accuracies)) > 94


@pytest.mark.slow
@pytest.mark.needs("namespaces")
@pytest.mark.timeout(240)
@pytest.mark.extended
def test_the_benchmark_runs_and_its_results_check_out():
    output = output_of(sys.executable, "benchmarks/tf_step.py", "--samples", "1", "--shallow", "perceptron")
    assert len(re.findall(r"\((?:goal|MISSES) ", output)) == 3


def test_the_optimizers_arguments_are_in_horovods_three_orders():
    def ninth(module):
        return list(inspect.signature(module.DistributedOptimizer).parameters)[8]

    assert list(map(ninth, (engine.tensorflow, hvd, engine.keras))) == [
        "op",
        "backward_passes_per_step",
        "num_groups",
    ]
    assert engine.tensorflow.SyncBatchNormalization is hvd.SyncBatchNormalization
    assert hvd.callbacks.MetricAverageCallback is engine.keras.callbacks.MetricAverageCallback


def test_keras_without_tensorflow_says_what_to_do():
    program = "import sys; sys.modules['tensorflow'] = None; import engine.keras"
    assert "set KERAS_BACKEND to jax or torch" in run(sys.executable, "-c", program).stderr
