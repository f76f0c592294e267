"""The example, the samples in the docs, the benchmark, and importing."""

import re
import sys

import pytest

from support.programs import RUN, check_samples, output_of, run
from support.ranks import ROOT


def test_the_example():
    accuracies = re.findall(
        r"accuracy ([\d.]+)%, with equal", output_of(*RUN, "examples/mxnet_two_trainers.py")
    )
    assert len(accuracies) == 2
    assert min(map(float, accuracies)) > 94


def test_samples_in_the_docs_run():
    check_samples(ROOT / "docs/mxnet.md")


@pytest.mark.extended
def test_the_benchmark_runs_and_its_results_check_out():
    output = output_of(sys.executable, "benchmarks/gluon.py", "--samples", "1", "perceptron")
    assert len(re.findall(r"\((?:goal|MISSES) ", output)) == 2


def test_a_numpy_that_is_too_new_is_named():
    program = "import sys, mxnet; print(mxnet.__path__[0] + '/..')"
    folder = run(sys.executable, "-c", program).stdout.strip()
    result = run(
        ROOT / ".venv/bin/python", "-c", f"import sys; sys.path.append({folder!r}); import engine.mxnet"
    )
    assert re.search(r'ImportError: .* NumPy 2\..*pip install "numpy==1.23.5"', result.stderr), result.stderr
