"""Time the cases in which the engine is near a limit, in turn with work that it cannot do without.

    python benchmarks/limits.py [--samples 15] [CASE ...]

For gradients, that is one pass which reads and writes them in place, with no other rank. In a training step
the ranks must also wait for each other. For small tensors, the peer is MPI when it is given what the engine is
given: PyTorch's tensors, and no NumPy views that were made beforehand.
"""

import copy
from collections.abc import Callable, Sequence

from harness import ALONE, OURS, Case, report, start

ONE_PASS, ON_TENSORS = "one pass", "MPI on tensors"


def beside(shapes: Sequence[tuple[int, ...]], calls: int, name: str) -> Case:
    case = allreduce(shapes, calls, {}).among(OURS, options.mpi)
    tensors = [torch.zeros(shape) for shape in shapes]

    def on_tensors() -> None:
        for each in tensors:
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, each, MPI.SUM)

    case.contenders[name] = on_tensors if name == ON_TENSORS else lambda: torch._foreach_neg_(tensors)
    check = case.check
    case.check = lambda contender: None if contender == name else check(contender)
    return case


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
    import torch
    from cases import allreduce, transformer_and_batch
    from models import resnet50_shapes
    from mpi4py import MPI

    import engine.torch as hvd

    hvd.init()
    cases = {
        "4 B": lambda: beside([(1,)], 100, ON_TENSORS),
        "1000 x 1 KiB": lambda: beside([(256,)] * 1000, 3, ON_TENSORS),
        "ResNet-50": lambda: beside(resnet50_shapes(), 2, ONE_PASS),
        "training step": training_step,
    }
    report(cases, (options.mpi, ON_TENSORS, ONE_PASS, ALONE), options)
