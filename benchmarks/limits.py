"""Time the cases in which the engine is near a limit, in turn with work that it cannot do without.

    python benchmarks/limits.py [--samples 15] [--fresh] [CASE ...]

"One pass" reads and writes the tensors in place, with no other rank; in a training step the ranks first wait
for each other. "Bare C" sums as many bytes, in one tensor, with `bare.c`. "MPI on tensors" is given what the
engine is given: PyTorch's tensors, and no NumPy views that were made beforehand.

The collectives that only copy have two limits in bare C: two copies through shared memory, and one by the
kernel. Those write to an array that they are given. --fresh is as in `collectives.py`.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from harness import ALONE, OURS, Case, after_writing, report, start

ONE_PASS, BARE, ON_TENSORS = "one pass", "bare C", "MPI on tensors"
COPIES = {"two copies": "copy_twice", "one copy": "copy_once"}


def beside(shapes: Sequence[tuple[int, ...]], calls: int, *names: str) -> Case:
    case = allreduce(shapes, calls, {}).among(OURS, options.mpi)
    tensors, flat = (
        [torch.empty(each) for each in shapes],
        torch.empty(sum(map(math.prod, shapes)) // CHUNK * CHUNK),
    )

    def on_tensors() -> None:
        for each in tensors:
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, each, MPI.SUM)

    def prepare() -> None:
        case.prepare()
        for each in (*tensors, flat):
            each.fill_(hvd.rank() + 1)

    def check(name: str) -> None:
        if name in case.contenders:
            case.check(name)
        elif name != ONE_PASS and any(each.ne(3 * 2.0 ** (calls - 1)).any() for each in results[name]):
            raise AssertionError(f"{name} gave a wrong sum")

    results = {BARE: [flat], ON_TENSORS: tensors}
    limits = {
        ONE_PASS: lambda: torch._foreach_neg_(tensors),
        BARE: lambda: bare.allreduce(flat),
        ON_TENSORS: on_tensors,
    }
    return Case(case.contenders | {name: limits[name] for name in names}, calls, prepare, check)


def copying(collective: str, count: int, calls: int) -> Case:
    """`count` is the length of the result."""
    rank, world, half = hvd.rank(), MPI.COMM_WORLD, count // 2
    inputs = [numpy.arange(count, dtype=numpy.float32) + each for each in range(2)]
    given, result = inputs[rank].copy(), numpy.empty(count, numpy.float32)
    tensor, received, kept = torch.from_numpy(given), *numpy.split(result, 2)[:: 1 if rank else -1]

    def into_new(call: Callable[..., None], array: Any) -> Any:
        call(array, output := numpy.empty(count, numpy.float32))
        return output

    if collective == "broadcast":
        ours = functools.partial(hvd.broadcast_, tensor, 0, name="x")
        theirs = functools.partial(world.Bcast, given, 0)
        arguments = (count, *((None, given) if rank else (given, None)), None, None)
        result, expected = given, inputs[0]
    elif collective == "allgather":
        given = given[:half]
        ours = functools.partial(hvd.allgather, tensor[:half], name="x")
        theirs = functools.partial(into_new, world.Allgather, given)
        arguments = (half, given, received, given, kept)
        expected = numpy.concatenate([each[:half] for each in inputs])
    else:
        ours = functools.partial(hvd.alltoall, tensor, name="x")
        theirs = functools.partial(into_new, world.Alltoall, given)
        arguments = (half, numpy.split(given, 2)[1 - rank], received, numpy.split(given, 2)[rank], kept)
        expected = numpy.concatenate([numpy.split(each, 2)[rank] for each in inputs])
    contenders = {OURS: ours, options.mpi: theirs}
    contenders |= {name: bare.copier(function, *arguments) for name, function in COPIES.items()}

    def check(name: str) -> None:
        result.fill(0)
        given[:] = inputs[rank][: len(given)]
        returned = contenders[name]()
        if not numpy.array_equal(result if name in COPIES or returned is None else returned, expected):
            raise AssertionError(f"{name} gave a wrong result")

    timed = {name: after_writing(given, call) if options.fresh else call for name, call in contenders.items()}
    return Case(timed, calls, check=check)


def training_step() -> Case:
    layers, batch, target = transformer_and_batch()

    def stepper(name: str) -> Callable[[], None]:
        model = copy.deepcopy(layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        if name == OURS:
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

        def step() -> None:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), target).backward()
            if name == ONE_PASS:
                MPI.COMM_WORLD.Barrier()
                torch._foreach_mul_([each.grad for each in model.parameters()], 0.5)
            optimizer.step()

        return step

    return Case({name: stepper(name) for name in (OURS, ONE_PASS, ALONE)}, 3)


if __name__ == "__main__":
    options = start(__doc__, "--fresh")
    if options.ranks != 2:
        raise SystemExit("the limits are those of 2 ranks")
    import numpy
    import torch
    from bare import CHUNK, Bare
    from cases import allreduce, transformer_and_batch
    from models import resnet50_shapes
    from mpi4py import MPI

    import engine.torch as hvd

    hvd.init()
    bare = Bare()
    cases = {
        "4 B": lambda: beside([(1,)], 100, ON_TENSORS),
        "1000 x 1 KiB": lambda: beside([(256,)] * 1000, 3, ON_TENSORS),
        "64 KiB": lambda: beside([(1 << 14,)], 100, BARE),
        "1 MiB": lambda: beside([(1 << 18,)], 50, BARE),
        "64 MiB": lambda: beside([(1 << 24,)], 2, BARE, ONE_PASS),
        "ResNet-50": lambda: beside(resnet50_shapes(), 2, BARE, ONE_PASS),
        "training step": training_step,
    }
    for collective in ("allgather", "alltoall", "broadcast"):
        cases[f"{collective}, 64 KiB"] = functools.partial(copying, collective, 1 << 14, 100)
        cases[f"{collective}, 1 MiB"] = functools.partial(copying, collective, 1 << 18, 40)
    report(cases, (options.mpi, ON_TENSORS, BARE, ONE_PASS, ALONE, *COPIES), options)
