"""Time AdamW's step with sharded state in turn with its peers, or measure each one's peak memory.

    python benchmarks/sharding.py [--ranks 2] [--samples 9] [CASE ...]
    python benchmarks/sharding.py --memory [--ranks 2]

The model is a language model of 29 million parameters. ZeRO is DistributedDataParallel with
ZeroRedundancyOptimizer, on Gloo. For its memory, each contender gets a job of its own.
"""

import copy
import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from harness import ALONE, OURS, Case, report, start

ZERO, UNSHARDED = "ZeRO", "unsharded"
CONTENDERS = OURS, ALONE, ZERO, UNSHARDED
VOCABULARY, WIDTH, LENGTH = 4096, 512, 64


def new_model() -> Any:
    torch.manual_seed(0)
    ends = torch.nn.Embedding(VOCABULARY, WIDTH), torch.nn.Linear(WIDTH, VOCABULARY)
    return torch.nn.Sequential(ends[0], transformer(8, WIDTH, 8), ends[1])


def new_step(contender: str, model: Any, tokens: int, fused: bool) -> tuple[Callable[[], None], Any]:
    """A step on that many tokens of this rank's own, and its optimizer."""
    settings: dict[str, Any] = {"lr": 1e-4, "fused": fused or None}
    if contender == ZERO:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer: Any = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **settings
        )
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **settings)
    if contender in (OURS, UNSHARDED):
        optimizer = hvd.DistributedOptimizer(optimizer, shard_state=contender == OURS)
    generator = torch.Generator().manual_seed(hvd.rank())
    inputs, labels = torch.randint(VOCABULARY, (2, tokens // LENGTH, LENGTH), generator=generator)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), labels.flatten()).backward()
        optimizer.step()

    return step, optimizer


def steps(tokens: int, fused: bool) -> Case:
    first = new_model()
    models = {name: copy.deepcopy(first) for name in CONTENDERS}

    def conclude() -> None:
        vectors = {
            name: torch.nn.utils.parameters_to_vector(each.parameters()) for name, each in models.items()
        }
        distance = (vectors[ALONE] - vectors[ZERO]).norm()
        if (
            not torch.equal(vectors[OURS], vectors[UNSHARDED])
            or (vectors[OURS] - vectors[ZERO]).norm() > distance / 100
        ):
            raise AssertionError("the contenders trained to different weights")

    contenders = {name: new_step(name, model, tokens, fused)[0] for name, model in models.items()}
    return Case(contenders, 2, conclude=conclude, goals={ALONE: 1, ZERO: 1.4} if hvd.size() == 2 else {})


def print_memory(contender: str) -> None:
    before = memory_mib("VmRSS")
    model = new_model()
    step, optimizer = new_step(contender, model, 2 * LENGTH, fused=False)
    for _ in range(3):
        step()
    held = getattr(optimizer, "optim", optimizer).state.values()
    own = sum(each[key].nbytes for each in held for key in ("exp_avg", "exp_avg_sq"))
    share = own / sum(2 * each.nbytes for each in model.parameters())
    figures = [memory_mib("VmHWM") - before, share * hvd.size()]
    line = "{:>5.0f} MiB at the peak, and {:.3f}/n of the state"
    if contender in (OURS, UNSHARDED):
        state = hvd.elastic.TorchState(model, optimizer)
        times = []
        for _ in range(5):
            step()
            hvd.barrier()
            began = time.perf_counter()
            state.commit()
            times.append(time.perf_counter() - began)
        figures.append(sorted(times)[2] * 1000)
        line += "; a commit takes {:.0f} ms"
    highest = hvd.allreduce(torch.tensor(figures), op=hvd.Max).tolist()
    if hvd.rank() == 0:
        print(f"{hvd.size()} ranks, {contender:<18}{line.format(*highest)}")


if __name__ == "__main__":
    if "--memory" in sys.argv and "BENCHMARK_CONTENDER" not in os.environ:
        for name in CONTENDERS:
            # With a fixed threshold, glibc returns freed tensors to the system, and the peak is of live ones.
            variables = {"BENCHMARK_CONTENDER": name, "MALLOC_MMAP_THRESHOLD_": "65536"}
            subprocess.run([sys.executable, *sys.argv], env=os.environ | variables, check=True)
        sys.exit()
    options = start(__doc__, "--memory")
    import torch
    import torch.distributed as dist
    from footprint import memory_mib
    from models import transformer
    from torch.distributed.optim import ZeroRedundancyOptimizer

    import engine.torch as hvd

    hvd.init()
    dist.init_process_group("gloo", os.environ["BENCHMARK_STORE"], rank=hvd.rank(), world_size=hvd.size())
    if options.memory:
        print_memory(os.environ["BENCHMARK_CONTENDER"])
    else:
        cases = {
            f"{tokens} tokens{', fused' * fused}": functools.partial(steps, tokens, fused)
            for fused in (False, True)
            for tokens in (128, 1024)
        }
        report(cases, CONTENDERS[1:], options)
    dist.destroy_process_group()
