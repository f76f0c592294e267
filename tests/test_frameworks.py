"""The samples of docs/frameworks.md, the Trainer's example, and its benchmark."""

import re
import sys

import pytest
import torch

from support.loopback import ONLY_LOOPBACK
from support.programs import ENGINE_RUN, TORCHRUN, each_sample_of, output_of
from support.ranks import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

LIBRARIES = ["trainer", "accelerate", "lightning"]
RECIPES = dict(zip(LIBRARIES, each_sample_of(ROOT / "docs/frameworks.md"), strict=True))
# Each way has a launcher, and the forms of the samples that it runs.
WAYS = {
    "engine run": ([*ENGINE_RUN, "-np", "2", sys.executable], ["unchanged", "changed"]),
    "torchrun": ([*TORCHRUN, "--nproc-per-node=2"], ["changed"]),
    "--torch": ([*ENGINE_RUN, "--torch", "-np", "2", sys.executable], ["unchanged"]),
}


def unchanged(recipe):
    program, added = re.subn(r".*  # added\n", "", recipe)
    program, changed = re.subn(r" = .*  # was: (.*)", r" = \1", program)
    assert added + changed == 1
    assert "engine" not in program
    return program


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """It gives both ranks' outcomes. The first call for a way runs all of that way's programs."""
    folders = {}

    def of(way, form, library):
        if way not in folders:
            folders[way] = folder = tmp_path_factory.mktemp("recipes")
            launcher, forms = WAYS[way]
            for name, recipe in RECIPES.items():
                (folder / f"changed_{name}.py").write_text(recipe)
                (folder / f"unchanged_{name}.py").write_text(unchanged(recipe))
            programs = [f"{each}_{name}.py" for each in forms for name in RECIPES]
            output_of(*ONLY_LOOPBACK, *launcher, "tests/support/recipes.py", folder, *programs)
        return [torch.load(folders[way] / f"{form}_{library}.{rank}.pt") for rank in range(2)]

    return of


def facts(outcome):
    return outcome["size"], outcome["name"], outcome["is_engine"], outcome["children"]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_plain_program_is_one_world_on_gloo(outcomes, library):
    first, second = outcomes("engine run", "unchanged", library)
    assert facts(first) == facts(second) == (2, "gloo", False, [])
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("way", "form", "name"),
    [
        ("engine run", "changed", "engine"),
        pytest.param("torchrun", "changed", "engine", marks=pytest.mark.extended),
        ("--torch", "unchanged", "gloo"),
    ],
)
def test_the_engine_trains_the_weights_that_gloo_does(outcomes, way, form, name, library):
    expected = outcomes("engine run", "unchanged", library)[0]["weights"]
    for outcome in outcomes(way, form, library):
        assert facts(outcome) == (2, name, True, [])
        torch.testing.assert_close(outcome["weights"], expected)


@pytest.mark.extended
def test_the_example_has_the_same_losses_on_both_back_ends_in_its_benchmark():
    options = ["--rounds", "1", "--steps", "2", "--length", "8"]
    output = output_of(sys.executable, "benchmarks/trainer.py", *options)
    assert len(re.findall(r"step \d: loss [1-9]", output)) == 4
    assert "2 ranks on engine" in output
    assert "2 ranks on gloo" in output
    assert re.search(r"Gloo's time over ours: [\d.]+", output)
