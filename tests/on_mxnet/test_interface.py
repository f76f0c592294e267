"""Horovod's names and signatures, under Horovod's own imports."""

import sys

from support.programs import output_of
from support.ranks import PYTHONPATH

PROGRAM = """
import horovod.mxnet as hvd, mxnet as mx
from support import interface
hvd.init()
print("seen", hvd.allreduce(mx.nd.ones(1), op=hvd.Sum).asscalar(), interface.faults(["mxnet"]))
"""


def test_a_program_runs_unchanged_and_finds_every_signature():
    command = [sys.executable, "-m", "engine", "run", "--horovod", "-np", "2", sys.executable, "-c", PROGRAM]
    output = output_of(*command, PYTHONPATH=PYTHONPATH)
    assert output.count("seen 2.0 []") == 2, output
