"""Time the other collectives, the half types and out-of-place calls in turn with MPI.

    python benchmarks/collectives.py [--ranks 2] [--samples 15] [--reuse] [--equal-work] [--over-mpi]
        [--over-tcp [--reno]] [--fresh] [CASE ...]

A size is that of the larger of a rank's input and output. Horovod's calls return a new tensor, so MPI gets a
new array for each result too. With --reuse it writes into the same one every time. With --equal-work it does
so too, but also does two things that the engine cannot leave out: PyTorch makes a tensor for each result, and
a broadcast's root hears from all ranks, in a barrier. With --fresh each call of either contender first writes
its input again, as a program would have. Without that, a rank that reads a peer's input finds it in its own
cache, from the call before. An allreduce in place writes its input anyway.

With --over-tcp both contenders use TCP on loopback, as they would use a network between hosts. With --reno
their network namespace uses that congestion control, in place of the machine's. With --over-mpi the engine
uses its MPI back end, in place of its own shared memory or TCP.
"""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

from harness import OURS, Case, after_writing, report, start

# Each size's bytes, and the calls in a sample. The smallest has one element for each rank.
SIZES = {"4 B": (0, 100), "64 KiB": (1 << 16, 100), "1 MiB": (1 << 20, 40), "64 MiB": (1 << 26, 2)}
COPYING_GOALS = (None, 1.1, 1.1, 1.5)
GOALS_AT_2_RANKS = {  # for each size
    "allreduce": (1.2, 3, 2, 4),
    **dict.fromkeys(("allgather", "broadcast", "alltoall"), COPYING_GOALS),
    "reducescatter": (None, 1.3, 2, 4),
}
Call = Callable[[], Any]


def values(rank: int, count: int) -> Any:
    return (torch.arange(count) % 251 + rank).float()


def total(count: int) -> Any:
    return sum(values(each, count) for each in range(size))


def into(count: int, call: Callable[[Any], None]) -> Call:
    kept = numpy.empty(count, numpy.float32) if options.reuse or options.equal_work else None

    def run() -> Any:
        output = numpy.empty(count, numpy.float32) if kept is None else kept
        call(output)
        return output

    def run_with_tensor() -> Any:
        torch.empty(count)
        call(kept)
        return kept

    return run_with_tensor if options.equal_work else run


def compared(
    ours: Call, theirs: Call, sent: Any, expected: Any, calls: int, prepare: Call = lambda: None
) -> Case:
    """`sent` is the input of both, or None if the calls write it themselves."""
    contenders = {OURS: ours, options.mpi: theirs}
    if options.fresh and sent is not None:
        contenders = {name: after_writing(sent, call) for name, call in contenders.items()}

    def check(name: str) -> None:
        prepare()
        if not torch.equal(torch.as_tensor(contenders[name]()).float(), expected):
            raise AssertionError(f"{name} gave a wrong result")

    return Case(contenders, calls, prepare, check)


def out_of_place(count: int, calls: int) -> Case:
    tensor = values(rank, count)
    array = tensor.numpy()
    theirs = into(count, lambda output: world.Allreduce(array, output, MPI.SUM))
    return compared(lambda: hvd.allreduce(tensor, name="x", op=hvd.Sum), theirs, array, total(count), calls)


def half(dtype: str, count: int, calls: int) -> Case:
    """MPI has no bfloat16, and may have no float16, so it adds as many bytes of float32."""
    signs = [1, -1] * (size // 2) + [0] * (size % 2)  # so that sums stay exact, however often they are taken
    tensor, single = torch.empty(2 * count, dtype=getattr(torch, dtype)), torch.empty(count)
    pattern, array = torch.arange(2 * count) % 7, single.numpy()
    given = pattern * signs[rank] + (pattern if rank == 0 else 0)

    def prepare() -> None:
        tensor.copy_(given)
        single.copy_(given[:count])

    def theirs() -> Any:
        world.Allreduce(MPI.IN_PLACE, array, MPI.SUM)
        return array

    ours = functools.partial(hvd.allreduce_, tensor, name="x", op=hvd.Sum)
    case = compared(ours, theirs, None, None, calls, prepare)

    def check(name: str) -> None:
        prepare()
        result = torch.as_tensor(case.contenders[name]())
        if not torch.equal(result.float(), pattern[: len(result)].float()):
            raise AssertionError(f"{name} gave a wrong sum")

    case.check = check
    return case


def broadcast(count: int, calls: int) -> Case:
    given = values(rank, count)
    tensor = given.clone()
    array = tensor.numpy()

    def theirs() -> Any:
        world.Bcast(array, 0)
        return array

    def with_barrier() -> Any:
        world.Barrier()
        world.Bcast(array, 0)
        return array

    ours = functools.partial(hvd.broadcast_, tensor, 0, name="x")
    return compared(
        ours,
        with_barrier if options.equal_work else theirs,
        array,
        values(0, count),
        calls,
        lambda: tensor.copy_(given),
    )


def allgather(count: int, calls: int) -> Case:
    tensor = values(rank, count // size)
    array = tensor.numpy()
    expected = torch.cat([values(each, len(tensor)) for each in range(size)])
    theirs = into(len(expected), lambda output: world.Allgather(array, output))
    return compared(lambda: hvd.allgather(tensor, name="x"), theirs, array, expected, calls)


def alltoall(count: int, calls: int) -> Case:
    count -= count % size
    tensor = values(rank, count)
    array = tensor.numpy()
    expected = torch.cat([values(each, count).chunk(size)[rank] for each in range(size)])
    theirs = into(count, lambda output: world.Alltoall(array, output))
    return compared(lambda: hvd.alltoall(tensor, name="x"), theirs, array, expected, calls)


def reducescatter(count: int, calls: int) -> Case:
    count -= count % size
    tensor = values(rank, count)
    array = tensor.numpy()
    theirs = into(count // size, lambda output: world.Reduce_scatter_block(array, output, MPI.SUM))
    expected = total(count).chunk(size)[rank]
    return compared(lambda: hvd.reducescatter(tensor, name="x", op=hvd.Sum), theirs, array, expected, calls)


def in_place(count: int, calls: int, tensors: int = 1) -> Case:
    from cases import allreduce

    return allreduce([(count,)] * tensors, calls, {}).among(OURS, options.mpi)


def channels_last(count: int, calls: int) -> Case:
    """MPI adds the same memory, and knows nothing of its layout."""
    from cases import allreduce

    shape = (max(count // 1024, 1), 64, 4, 4) if count > size else (1, 2, 2, 2)
    return allreduce([shape], calls, {}, layout=torch.channels_last).among(OURS, options.mpi)


def with_goal(what: str, label: str) -> Case:
    nbytes, calls = SIZES[label]
    case = makers[what](max(nbytes // 4, size), calls)
    goal: float | None = 1 if nbytes else None
    if size == 2 and what in GOALS_AT_2_RANKS:
        goal = GOALS_AT_2_RANKS[what][list(SIZES).index(label)]
    elif 8 <= size <= len(os.sched_getaffinity(0)) and what == "allreduce" and nbytes:
        goal = 1.6
    case.goals = {options.mpi: goal} if goal and not (options.over_mpi or options.over_tcp) else {}
    return case


if __name__ == "__main__":
    options = start(__doc__, "--reuse", "--equal-work", "--over-mpi", "--over-tcp", "--reno", "--fresh")
    import numpy
    import torch
    from mpi4py import MPI

    import engine.torch as hvd

    if options.over_mpi:
        os.environ["ENGINE_BACKEND"] = "mpi"
        del os.environ["HOROVOD_RANK"], os.environ["HOROVOD_SIZE"]  # so that MPI gives the ranks
    elif options.over_tcp:
        os.environ["ENGINE_BACKEND"] = "gloo"
    hvd.init()
    world, rank, size = MPI.COMM_WORLD, hvd.rank(), hvd.size()
    makers = {
        "allreduce": in_place,
        "out of place": out_of_place,
        "channels-last": channels_last,
        **{dtype: functools.partial(half, dtype) for dtype in ("float16", "bfloat16")},
        **{each.__name__: each for each in (allgather, broadcast, alltoall, reducescatter)},
    }
    cases = {
        f"{what}, {label}": functools.partial(with_goal, what, label)
        for what, label in itertools.product(makers, SIZES)
    }
    if size == 2:
        cases["640 MiB"] = functools.partial(in_place, 10 << 24, 1)
        cases["10,000 x 1 KiB"] = functools.partial(in_place, 256, 3, 10_000)
    report(cases, [options.mpi], options)
