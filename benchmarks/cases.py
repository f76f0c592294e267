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
    shapes: Sequence[tuple[int, ...]],
    calls: int,
    goals: dict[str, float],
    group: Group = None,
    layout: torch.memory_format = torch.contiguous_format,
) -> Case:
    """An in-place float32 sum: blocking for one tensor, else a call for each and then a wait for each."""
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    calls = min(calls, int(100 / math.log2(max(size, 2))))  # each call multiplies the values by `size`
    patterns = [(torch.arange(math.prod(shape)) % 251).float().view(shape) for shape in shapes]
    tensors = [torch.empty_like(pattern, memory_format=layout) for pattern in patterns]
    arrays = [tensor.as_strided([tensor.numel()], [1]).numpy() for tensor in tensors]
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


def group_method(group: dist.ProcessGroup) -> Case:
    """The call that `dist.all_reduce` makes, which leaves out that function's own time."""
    tensors, options = [torch.empty(1)], dist.AllreduceOptions()
    options.reduceOp, options.asyncOp = dist.ReduceOp.MAX, False

    def check(contender: str) -> None:
        if tensors[0] != dist.get_world_size() - 1:
            raise AssertionError(f"{contender} gave a wrong maximum")

    def caller(on: dist.ProcessGroup) -> Callable[[], object]:
        return lambda: on.allreduce(tensors, options).wait()

    contenders = {OURS: caller(group), GLOO: caller(dist.group.WORLD)}
    return Case(contenders, 100, lambda: tensors[0].fill_(dist.get_rank()), check)


Wrapping = Callable[[torch.nn.Module], tuple[torch.nn.Module, torch.optim.Optimizer]]
Workload = tuple[torch.nn.Module, torch.Tensor, torch.Tensor]


def transformer_and_batch() -> Workload:
    """The model that all ranks train, and this rank's input and target."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(256, 4, 1024, 0.0) for _ in range(6)))
    torch.manual_seed(MPI.COMM_WORLD.rank)
    batch, target = torch.randn(2, 16, 4, 256)
    return layers, batch, target


def small_layers_and_batch() -> Workload:
    """200 parameters with next to no arithmetic, as a host sees a model that a GPU computes."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(100)))
    torch.manual_seed(MPI.COMM_WORLD.rank)
    batch, target = torch.randn(2, 4, 8)
    return layers, batch, target


def _sgd(model: torch.nn.Module) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def training_step(
    goals: dict[str, float], group: Group = None, make: Callable[[], Workload] = transformer_and_batch
) -> Case:
    def with_optimizer(model: torch.nn.Module) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        return model, hvd.DistributedOptimizer(_sgd(model)[1], model.named_parameters())

    def with_ddp(on: Group) -> Wrapping:
        return lambda model: _sgd(torch.nn.parallel.DistributedDataParallel(model, process_group=on))

    return _steps(with_optimizer if group is None else with_ddp(group), with_ddp(None), goals, make())


def sharded_step(goals: dict[str, float], group: dist.ProcessGroup) -> Case:
    from torch.distributed.fsdp import fully_shard

    def with_fsdp(on: dist.ProcessGroup) -> Wrapping:
        def wrap(model: torch.nn.Module) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
            for module in (*model.children(), model):
                fully_shard(module, mesh=dist.DeviceMesh.from_group(on, "cpu"))
            return _sgd(model)

        return wrap

    return _steps(with_fsdp(group), with_fsdp(dist.group.WORLD), goals, transformer_and_batch())


def _steps(ours: Wrapping, gloo: Wrapping, goals: dict[str, float], workload: Workload) -> Case:
    layers, batch, target = workload
    wrapped = {
        name: wrap(copy.deepcopy(layers)) for name, wrap in ((OURS, ours), (GLOO, gloo), (ALONE, _sgd))
    }

    def stepper(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
        def step() -> None:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), target).backward()
            optimizer.step()

        return step

    def weights(model: torch.nn.Module) -> torch.Tensor:
        whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
        return torch.nn.utils.parameters_to_vector(whole)

    def conclude() -> None:
        # Rounding may flip a ReLU, so compare by the distance that averaging makes.
        first, second, alone = (weights(model) for model, _ in wrapped.values())
        if not (first - second).norm() < 0.01 * (alone - second).norm():
            raise AssertionError("engine and Gloo trained to different weights")

    return Case({name: stepper(*each) for name, each in wrapped.items()}, 3, conclude=conclude, goals=goals)


def _at_two_ranks(goals: dict[str, float]) -> dict[str, float]:
    return goals if MPI.COMM_WORLD.size == 2 else {}


CASES: dict[str, Callable[[], Case]] = {
    "4 B": lambda: allreduce([(1,)], 100, _at_two_ranks({OPEN_MPI: 1.2})),
    "64 KiB": lambda: allreduce([(1 << 14,)], 100, _at_two_ranks({OPEN_MPI: 3})),
    "1 MiB": lambda: allreduce([(1 << 18,)], 50, _at_two_ranks({OPEN_MPI: 2})),
    "64 MiB": lambda: allreduce([(1 << 24,)], 2, _at_two_ranks({OPEN_MPI: 4, ALONE: 0.8})),
    "ResNet-50": lambda: allreduce(resnet50_shapes(), 2, _at_two_ranks({OPEN_MPI: 2.5})),
    "1000 x 1 KiB": lambda: allreduce([(256,)] * 1000, 3, _at_two_ranks({OPEN_MPI: 1.5})),
    "training step": lambda: training_step(_at_two_ranks({ALONE: 0.95})),
    "small parameters": lambda: training_step({}, make=small_layers_and_batch),
}
