"""A rank's program for tests/test_frameworks.py: recipes.py FOLDER PROGRAM...

It runs each of the programs, and saves in the folder what came of it. The libraries take long to import and
keep state for the life of a process, so they are imported once, and each program gets a forked child.
"""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import lightning  # noqa: F401
import psutil
import torch
import torch.distributed as dist
from transformers import GPT2LMHeadModel, Trainer  # noqa: F401

import engine

# A DDP model that is freed after destroy_process_group() joins Gloo's threads while it holds the GIL, which
# one of them may still need. So a model is kept until its process ends, in os._exit().
MODELS = []


def train(program):
    model = runpy.run_path(str(program), run_name="__main__")["model"]
    MODELS.append(model)
    outcome = {
        "weights": [each.detach() for each in model.parameters()],
        "size": dist.get_world_size(),
        "name": str(dist.get_backend()),
        "is_engine": type(dist.group.WORLD).__module__.startswith("engine."),
        "children": [each.cmdline() for each in psutil.Process().children()],
    }
    torch.save(outcome, f"{program.stem}.{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    engine.init()
    for name in sys.argv[2:]:
        child = multiprocessing.get_context("fork").Process(target=train, args=[Path(name)])
        child.start()
        child.join()
        assert child.exitcode == 0, name
        engine.barrier()  # the next store has the same port, so this one must be gone
