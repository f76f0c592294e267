"""`engine run --jsrun`, against a stand-in."""

import os
import re
import sys

import pytest

from support.programs import ENGINE_RUN, output_of
from support.ranks import PYTHONPATH

pytestmark = pytest.mark.slow

PROGRAM = """if 1:
    import os, engine
    engine.init()
    local_ranks = engine.allgather_object(engine.local_rank())
    print("rank", engine.rank(), local_ranks, os.environ["SMPI_ARGUMENTS"], flush=True)"""


@pytest.fixture
def jsrun(tmp_path):
    (tmp_path / "jsrun").write_text(f'#!/bin/sh\nexec {sys.executable} -m support.jsrun "$@"\n')
    (tmp_path / "jsrun").chmod(0o755)
    (tmp_path / "allocation").write_text("launch\n" + "a\n" * 4 + "b\n" * 4)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": PYTHONPATH}
    variables["LSB_DJOB_HOSTFILE"] = tmp_path / "allocation"
    return lambda *flags: output_of(
        *ENGINE_RUN, "--jsrun", *flags, sys.executable, "-c", PROGRAM, **variables
    )


def test_ranks_are_spread_over_the_hosts_and_each_has_its_files(jsrun, tmp_path):
    jsrun("-np", "4", "--mpi-args=-gpu", "--output-filename", tmp_path / "logs")
    for rank in range(4):
        assert (tmp_path / f"logs/rank.{rank}.stdout").read_text() == f'rank {rank} [0, 0, 1, 1] ["-gpu"]\n'


def test_binding_arguments_take_the_place_of_ours(jsrun):
    output = jsrun("-np", "3", "--binding-args=--nrs 3 --rs_per_host 2 --gpu_per_rs 1")
    assert sorted(re.findall(r"rank (\d) \[0, 1, 0\]", output)) == ["0", "1", "2"]
