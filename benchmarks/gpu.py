"""Packing, host time and a training step on a GPU, each beside its peer in one run.

The ranks take a GPU each. Where there are too few they share, and NCCL takes them for different hosts.
With --rehearse all tensors are on the CPU, which checks this program and measures nothing of use.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from harness import duration
from models import resnet50_shapes

import engine.torch as hvd

DEVICE = "cpu" if "--rehearse" in sys.argv else "cuda"
SAMPLES = 1 if DEVICE == "cpu" else 15
HEAD_START_CYCLES = 100_000_000  # keeps the GPU busy until the host has enqueued all that is timed


def finish() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def wall_seconds(call: Callable[[], object]) -> float:
    finish()
    hvd.barrier()
    start = time.perf_counter()
    call()
    finish()
    return time.perf_counter() - start


def gpu_seconds(call: Callable[[], object]) -> float:
    if DEVICE == "cpu":
        return wall_seconds(call)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def host_seconds(call: Callable[[], object]) -> float:
    finish()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_turn(
    clock: Callable[[Callable[[], object]], float], contenders: Mapping[str, Callable[[], object]]
) -> dict[str, float]:
    rounds = [{name: clock(call) for name, call in contenders.items()} for _ in range(2 + SAMPLES)]
    return {name: statistics.median(each[name] for each in rounds[2:]) for name in contenders}


def say(case: str, figure: str, meets: bool, goal: str) -> None:
    if hvd.rank() == 0:
        print(f"{case:<42}{figure} ({'goal' if meets else 'MISSES'} {goal})", flush=True)


def packing() -> None:
    """At one rank NCCL has nothing to do, which leaves the packing and the unpacking. Both scale."""
    tensors = [torch.randn(shape, device=DEVICE) for shape in resnet50_shapes()]
    flat = torch.cat([each.flatten() for each in tensors])
    spare = torch.empty_like(flat)
    times = in_turn(
        gpu_seconds,
        {
            "ours": lambda: hvd.grouped_allreduce_(
                tensors, name="all", prescale_factor=2, postscale_factor=-0.5
            ),
            "copy": lambda: (spare.copy_(flat), flat.copy_(spare)),
        },
    )
    assert torch.equal(torch.cat([each.flatten() for each in tensors]), flat * (-1) ** SAMPLES)
    share = times["copy"] / times["ours"]
    figure = f"{duration(times['ours'])}, {share:.0%} of a device copy's bandwidth"
    say("packing and unpacking ResNet-50", figure, share >= 0.8, "80%")


def host_time() -> None:
    named = [(torch.ones(256, device=DEVICE), f"tensor.{index}") for index in range(1000)]

    def call() -> None:
        for handle in [hvd.allreduce_async_(each, name=name, postscale_factor=2) for each, name in named]:
            hvd.synchronize(handle)

    seconds = in_turn(host_seconds, {"ours": call})["ours"] / len(named)
    assert (torch.stack([each for each, _ in named]) == 2 ** (2 + SAMPLES)).all()
    say("host time for each cached tensor", duration(seconds), seconds < 10e-6, "under 10 µs")


def training_step() -> None:
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, os.environ["BENCHMARK_STORE"], rank=hvd.rank(), world_size=hvd.size())
    width = 1024 if DEVICE == "cuda" else 16
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, "gelu") for _ in range(6)]
    start = torch.nn.Sequential(*layers).to(DEVICE)
    ours, theirs = copy.deepcopy(start), torch.nn.parallel.DistributedDataParallel(copy.deepcopy(start))
    torch.manual_seed(hvd.rank())
    batch, target = torch.randn(2, 128, 16, width, device=DEVICE)

    def stepper(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
        def step() -> None:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), target).backward()
            optimizer.step()

        return step

    plain = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (ours, theirs)]
    times = in_turn(
        wall_seconds,
        {"ours": stepper(ours, hvd.DistributedOptimizer(plain[0])), "DDP": stepper(theirs, plain[1])},
    )
    first, second, initial = (
        torch.nn.utils.parameters_to_vector(each.parameters()) for each in (ours, theirs, start)
    )
    assert (first - second).norm() < 0.01 * (initial - second).norm()
    ratio = times["DDP"] / times["ours"]
    figure = f"{duration(times['ours'])}; DDP takes {ratio:.2f}x as long"
    say(f"a training step at {hvd.size()} ranks", figure, ratio >= 1, "1x")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="of the training step")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if "BENCHMARK_STORE" not in os.environ:
        if DEVICE == "cuda" and not torch.cuda.is_available():
            sys.exit("PyTorch sees no GPU")
        for ranks in dict.fromkeys([1, options.ranks]):
            with tempfile.TemporaryDirectory() as folder:
                loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
                subprocess.run(
                    [sys.executable, "-m", "engine", "run", "-np", str(ranks), sys.executable, *sys.argv],
                    env=os.environ | loopback | {"BENCHMARK_STORE": f"file://{folder}/store"},
                    check=True,
                )
        return
    hvd.init()
    if DEVICE == "cuda":
        torch.cuda.set_device(hvd.rank() % torch.cuda.device_count())
        if hvd.size() > torch.cuda.device_count():
            os.environ["NCCL_HOSTID"] = f"host {hvd.rank()}"
        if hvd.rank() == 0:
            gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
            print(f"{hvd.size()} ranks on {gpus}, NCCL {hvd.nccl_built()}")
    if hvd.size() == 1:
        packing()
        host_time()
    training_step()


if __name__ == "__main__":
    main()
