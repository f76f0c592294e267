"""Time the cases in which the engine is near a limit, in turn with work that it cannot do without.

    python benchmarks/limits.py [--samples 15] [CASE ...]

"One pass" reads and writes the tensors in place, with no other rank; in a training step the ranks first wait
for each other. "Bare C" sums as many bytes, in one tensor, with `bare.c`. "MPI on tensors" is given what the
engine is given: PyTorch's tensors, and no NumPy views that were made beforehand.
"""

import copy
import math
from collections.abc import Callable, Sequence

from harness import ALONE, OURS, Case, report, start

ONE_PASS, BARE, ON_TENSORS = "one pass", "bare C", "MPI on tensors"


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
    options = start(__doc__)
    if options.ranks != 2:
        raise SystemExit("the limits are those of 2 ranks")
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
    report(cases, (options.mpi, ON_TENSORS, BARE, ONE_PASS, ALONE), options)
