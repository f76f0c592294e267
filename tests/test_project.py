"""The examples, the samples in the docs, and the benchmarks."""

import re
import sys

import pytest

from engine._settings import Settings
from support.programs import RUN, check_samples, output_of, run
from support.ranks import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_ELSEWHERE = (
    "frameworks",
    "jax",
    "mxnet",
    "tensorflow",
)  # the pages whose samples have tests of their own


@pytest.mark.slow
def test_the_demo():
    output = output_of(*RUN, "examples/digits.py")
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) > 96
    assert "weights are equal on the 2 ranks" in output
    assert "30/30" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text() and page.stem not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_samples_in_the_docs_run(page):
    check_samples(page)


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings._fields if f"`ENGINE_{name.upper()}`" not in page] == []


@pytest.mark.extended
@pytest.mark.timeout(240)
def test_the_benchmark_runs_and_its_results_check_out():
    output = output_of(
        sys.executable, "benchmarks/peers.py", "--samples", "1", "4 B", "1000 x 1 KiB", "training step"
    )
    assert len(re.findall(r"\((?:goal|MISSES) ", output)) == 3


@pytest.mark.extended
def test_the_tcp_benchmark_runs_and_its_results_check_out():
    output = output_of(sys.executable, "benchmarks/tcp.py", "--samples", "1", "1000 x 1 KiB")
    assert len(re.findall(r"\((?:goal|MISSES) ", output)) == 1


@pytest.mark.extended
def test_the_benchmark_of_other_collectives_runs_and_its_results_check_out():
    output = output_of(sys.executable, "benchmarks/collectives.py", "--samples", "1", ", 64 KiB")
    assert len(re.findall(r"\((?:goal|MISSES) ", output)) == 9


@pytest.mark.extended
def test_the_benchmark_of_limits_runs_and_parts_its_samples_by_distance():
    output = output_of(sys.executable, "benchmarks/limits.py", "--passes", "2", "--by-distance", "4 B")
    assert re.search(r"4 B, (near|far) \(\d+\) .*x .*x", output)


@pytest.mark.extended
def test_the_benchmark_of_the_replica_check_runs():
    output = output_of(sys.executable, "benchmarks/replicas.py", "--samples", "1", "perceptron")
    assert re.search(r"perceptron .* ms .* ms +[\d.]+%", output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_engine_imports_no_framework():
    program = "import sys, engine, engine.__main__; engine.init(); print(*sys.modules)"
    assert not {"torch", "jax", "mxnet", "tensorflow", "keras", "mpi4py"} & set(
        output_of(sys.executable, "-c", program).split()
    )


@pytest.mark.parametrize(
    ("launcher", "program", "unwanted"),
    [
        (
            [sys.executable],
            "from engine.__main__ import main; main(['run', '-np', '1', 'true'])",
            "numpy dataclasses difflib",
        ),
        (RUN, "import engine; engine.init()", "cloudpickle difflib tempfile"),
    ],
)
def test_a_jobs_start_waits_for_no_module_that_it_does_not_use(launcher, program, unwanted):
    loaded = output_of(*launcher, "-c", f"import sys; {program}; print(*sys.modules)").split()
    assert "engine" in loaded and not {*unwanted.split(), "engine.launch.ssh._ranks"} & set(loaded)


@pytest.mark.parametrize("framework", ["jax", "mxnet", "tensorflow", "keras"])
def test_an_adapter_says_what_to_install(framework):
    assert f"pip install {framework}" in run(sys.executable, "-c", f"import engine.{framework}").stderr
