"""What the benchmark times. Each case is run by several contenders, and every result is checked."""

import copy
import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from harness import ALONE, GLOO, OPEN_MPI, OURS, Case
from models import resnet50_shapes
from mpi4py import MPI

import engine.torch as hvd

ANY_MPI = MPI.get_vendor()[0]
Group = dist.ProcessGroup | None  # with one, the engine is used through torch.distributed


def allreduce(
    shapes: Sequence[tuple[int, ...]], calls: int, goals: dict[str, float], group: Group = None
) -> Case:
    """An in-place float32 sum: blocking for one tensor, else a call for each and then a wait for each."""
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    calls = min(calls, int(100 / math.log2(max(size, 2))))  # each call multiplies the values by `size`
    patterns = [(torch.arange(math.prod(shape)) % 251).float().view(shape) for shape in shapes]
    tensors = [torch.empty_like(pattern) for pattern in patterns]
    arrays = [tensor.numpy() for tensor in tensors]
    named = [(tensor, f"tensor.{index}") for index, tensor in enumerate(tensors)]
    tensor, array, world = tensors[0], arrays[0], MPI.COMM_WORLD

    def prepare() -> None:
        for each, pattern in zip(tensors, patterns, strict=True):
            torch.mul(pattern, rank + 1, out=each)

    def check(contender: str) -> None:
        factor = size * (size + 1) / 2 * float(size) ** (calls - 1)
        for each, pattern in zip(tensors, patterns, strict=True):
            if contender != ALONE and not each.sub_(pattern, alpha=factor).abs_().max() <= 0.01 * factor:
                raise AssertionError(f"{contender} gave a wrong sum")

    def ours() -> None:
        for handle in [hvd.allreduce_async_(each, name=name, op=hvd.Sum) for each, name in named]:
            hvd.synchronize(handle)

    def mpi() -> None:
        for each in arrays:
            world.Allreduce(MPI.IN_PLACE, each, MPI.SUM)

    def gloo() -> None:
        for work in [dist.all_reduce(each, async_op=True) for each in tensors]:
            work.wait()

    def alone() -> None:
        for each, pattern in zip(tensors, patterns, strict=True):
            each.add_(pattern)

    contenders: dict[str, Callable[[], object]] = {OURS: ours, ANY_MPI: mpi, GLOO: gloo, ALONE: alone}
    if len(tensors) == 1:
        contenders = {
            OURS: lambda: hvd.allreduce_(tensor, name="tensor", op=hvd.Sum),
            ANY_MPI: lambda: world.Allreduce(MPI.IN_PLACE, array, MPI.SUM),
            GLOO: lambda: dist.all_reduce(tensor),
            ALONE: lambda: tensor.add_(patterns[0]),
        }
    if group is not None:
        contenders[OURS] = lambda: dist.all_reduce(tensor, group=group)
        del contenders[ANY_MPI]
    return Case(contenders, calls, prepare, check, goals=goals)


def training_step(goals: dict[str, float], group: Group = None) -> Case:
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(256, 4, 1024, 0.0) for _ in range(6)))
    models = {name: copy.deepcopy(layers) for name in (OURS, GLOO, ALONE)}
    torch.manual_seed(dist.get_rank())
    batch, target = torch.randn(2, 16, 4, 256)

    def stepper(name: str) -> Callable[[], None]:
        model: torch.nn.Module = models[name]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        if name == OURS and group is None:
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        elif name != ALONE:
            model = torch.nn.parallel.DistributedDataParallel(
                model, process_group=group if name == OURS else None
            )

        def step() -> None:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), target).backward()
            optimizer.step()

        return step

    def conclude() -> None:
        # Rounding may flip a ReLU, so compare by the distance that averaging makes.
        ours, ddp, alone = (
            torch.nn.utils.parameters_to_vector(each.parameters()) for each in models.values()
        )
        if not (ours - ddp).norm() < 0.01 * (alone - ddp).norm():
            raise AssertionError("engine and DDP trained to different weights")

    return Case({name: stepper(name) for name in models}, 3, conclude=conclude, goals=goals)


def _at_two_ranks(goals: dict[str, float]) -> dict[str, float]:
    return goals if MPI.COMM_WORLD.size == 2 else {}


CASES: dict[str, Callable[[], Case]] = {
    "4 B": lambda: allreduce([(1,)], 100, _at_two_ranks({OPEN_MPI: 1})),
    "64 KiB": lambda: allreduce([(1 << 14,)], 100, _at_two_ranks({OPEN_MPI: 2})),
    "1 MiB": lambda: allreduce([(1 << 18,)], 50, _at_two_ranks({OPEN_MPI: 1.5})),
    "64 MiB": lambda: allreduce([(1 << 24,)], 2, _at_two_ranks({OPEN_MPI: 3, ALONE: 0.8})),
    "ResNet-50": lambda: allreduce(resnet50_shapes(), 2, _at_two_ranks({OPEN_MPI: 2})),
    "1000 x 1 KiB": lambda: allreduce([(256,)] * 1000, 3, _at_two_ranks({OPEN_MPI: 1})),
    "training step": lambda: training_step(_at_two_ranks({ALONE: 0.9})),
}
