import itertools
import sys
import warnings
from contextlib import suppress

import horovod.torch as hvd
import torch
from choices import SCALES, differentiable_calls
from horovod.common.exceptions import HorovodVersionMismatchError, HostsUpdatedInterrupt
from recorder import case, data, main, noise, record

from support import interface

REDUCIBLE = ["int32", "int64", "float16", "float32", "float64"]
MOVABLE = ["uint8", "int8", "int16", *REDUCIBLE]
SHAPES = [(1,), (7,), (5, 3), (4, 2, 3)]
OPS = {name: getattr(hvd, name) for name in ("Average", "Sum", "Min", "Max", "Product")}

torch.set_num_threads(1)
before = {name: getattr(hvd, name) for name in ("rank", "size", "local_rank", "local_size", "cross_size")}
EARLY = {}
for each, function in before.items():
    try:
        function()
    except Exception as error:
        EARLY[each] = type(error).__name__
WAS_INITIALIZED = hvd.is_initialized()
FIRST = hvd.ProcessSet([0])
hvd.init(process_sets=[FIRST])
RANK, SIZE = hvd.rank(), hvd.size()
SETS = {"all": hvd.global_process_set, "first": FIRST}
ALONE = [FIRST]  # by rank: the set of only that rank
if SIZE > 2:  # Horovod is slow where ranks outnumber cores, so this takes less of what two ranks have covered
    SETS = {"all": hvd.global_process_set, "ends": hvd.add_process_set([SIZE - 1, 0])}
    REDUCIBLE, MOVABLE = ["int32", "float16", "float32"], ["uint8", "float64"]


def mine(shape, dtype="float32", *seed):
    return torch.from_numpy(data(shape, dtype, RANK, shape, *seed))


def my_sets():
    """A set's unnamed calls would leave the ranks with different counts, so every call has a name."""
    return [(name, each) for name, each in SETS.items() if each.included()]


def waited(function):
    return lambda *arguments, **options: hvd.synchronize(function(*arguments, **options))


def in_place(function):
    def call(given, **options):
        result = function(given, **options)
        pairs = zip(given, result) if isinstance(given, list) else [(given, result)]
        return result, given, [one.data_ptr() == other.data_ptr() for one, other in pairs]

    return call


def each_form(stem, label, given, forms=("", "_async"), **options):
    for form in forms:
        function = getattr(hvd, stem + form)
        function = waited(function) if "async" in form else function
        copy = [each.clone() for each in given] if isinstance(given, list) else given.clone()
        step = in_place(function) if form.endswith("_") else function
        record(f"{stem}{form} {label}", step, copy, name=f"{form} {label}", **options)


ALL_FORMS = ("", "_", "_async", "_async_")


@case
def interface_table():
    model = torch.nn.Linear(1, 1)
    made = {
        "DistributedOptimizer": lambda _: hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
    }
    record("faults", interface.faults, ["", "runner", "common", "torch"], made)


@case
def the_job():
    record("before init", lambda: (EARLY, WAS_INITIALIZED))
    record("init again", hvd.init)
    for name in [*before, "cross_rank", "is_initialized", "ddl_built", "ccl_built", "nccl_built"]:
        record(name, getattr(hvd, name))
    record("one controller", lambda: hvd.mpi_enabled() != hvd.gloo_enabled())
    record("barrier", hvd.barrier)
    record(
        "interrupt",
        lambda: (HostsUpdatedInterrupt(True).skip_sync, issubclass(HostsUpdatedInterrupt, RuntimeError)),
    )
    mismatch = HorovodVersionMismatchError("torch", "2", "1")
    record("mismatch", lambda: (mismatch.name, mismatch.version, mismatch.installed_version))


@case
def process_sets():
    def facts(each):
        return each.process_set_id, each.ranks, each.mpi_comm, each.size()

    for name, each in SETS.items():
        record(f"{name} facts", facts, each)
        record(f"{name} included", each.included)
        record(f"{name} rank", each.rank)
    last = hvd.ProcessSet([SIZE - 1])
    record("unregistered", lambda: (facts(last), last.rank()))
    record("unregistered included", last.included)
    record("unregistered use", hvd.allreduce, mine((2,)), name="unregistered", process_set=last)
    record("remove unregistered", hvd.remove_process_set, last)
    record("remove global", hvd.remove_process_set, hvd.global_process_set)
    record("add", lambda: (hvd.add_process_set(last) is last, facts(last)))
    record("add twice", hvd.add_process_set, [SIZE - 1])
    record("add everyone", hvd.add_process_set, list(range(SIZE)))
    record("remove", lambda: (hvd.remove_process_set(last), facts(last)))
    record("not ranks", hvd.ProcessSet, ["a"])
    ALONE.extend(hvd.add_process_set([each]) for each in range(1, SIZE))
    if RANK:
        record("not a member", hvd.allreduce, mine((2,)), name="outsider", process_set=FIRST)


@case
def allreduce():
    for (where, members), dtype, shape, op in itertools.product(my_sets(), REDUCIBLE, [(), *SHAPES], OPS):
        label = f"{where} {dtype} {shape} {op}"
        forms = ALL_FORMS if shape == (5, 3) else [""]
        each_form("allreduce", label, mine(shape, dtype), forms, op=OPS[op], process_set=members)
    record("empty", hvd.allreduce, mine((0, 3)), name="empty")
    record("large", lambda: hvd.allreduce(mine((300_000,)), name="large")[::1000])
    record("inexact", hvd.allreduce, torch.from_numpy(noise((50,), RANK)), name="inexact")


@case
def scale_factors():
    for (where, members), dtype, op, (pre, post) in itertools.product(
        my_sets(), REDUCIBLE, ["Average", "Sum"], SCALES
    ):
        label = f"{where} {dtype} {op} {pre} {post}"
        options = {"op": OPS[op], "prescale_factor": pre, "postscale_factor": post, "process_set": members}
        each_form("allreduce", label, mine((12,), dtype), ["", "_"], **options)
        each_form("grouped_allreduce", label, [mine((12,), dtype), mine((2, 2), dtype)], [""], **options)
        each_form("reducescatter", label, mine((12,), dtype), [""], **options)


@case
def grouped_allreduce():
    for (where, members), dtype, op in itertools.product(my_sets(), REDUCIBLE, OPS):
        group = [mine(shape, dtype) for shape in SHAPES]
        each_form(
            "grouped_allreduce", f"{where} {dtype} {op}", group, ALL_FORMS, op=OPS[op], process_set=members
        )


@case
def adasum():
    if SIZE == 2:
        for dtype in ("float16", "float32", "float64"):
            each_form("allreduce", f"adasum {dtype}", mine((64,), dtype), ["", "_"], op=hvd.Adasum)


@case
def allgather():
    for (where, members), dtype in itertools.product(my_sets(), MOVABLE):
        group = [mine(shape, dtype) for shape in [*SHAPES, (RANK + 1, 2), (RANK, 3)]]
        for index, tensor in enumerate(group):
            each_form("allgather", f"{where} {dtype} {index}", tensor, process_set=members)
        each_form("grouped_allgather", f"{where} {dtype}", group, process_set=members)


@case
def broadcast():
    for (where, members), dtype, shape in itertools.product(my_sets(), MOVABLE, [(), (5, 3)]):
        for root in members.ranks:
            label = f"{where} {dtype} {shape} from {root}"
            each_form("broadcast", label, mine(shape, dtype), ALL_FORMS, root_rank=root, process_set=members)


@case
def alltoall():
    for (where, members), dtype in itertools.product(my_sets(), MOVABLE):
        splits = [(RANK + 2 * each) % 3 for each in range(members.size())]
        kinds = {"list": splits, "tensor": torch.tensor(splits, dtype=torch.int32)}
        each_form(
            "alltoall", f"{where} {dtype} even", mine((2 * members.size(), 3), dtype), process_set=members
        )
        for kind, given in kinds.items():
            tensor = mine((sum(splits), 2), dtype)
            each_form("alltoall", f"{where} {dtype} {kind}", tensor, splits=given, process_set=members)


@case
def reducescatter():
    for (where, members), dtype, op in itertools.product(my_sets(), REDUCIBLE, ["Average", "Sum"]):
        group, options = [mine(shape, dtype) for shape in SHAPES[1:]], {"op": OPS[op], "process_set": members}
        for index, tensor in enumerate(group):
            each_form("reducescatter", f"{where} {dtype} {op} {index}", tensor, **options)
        each_form("grouped_reducescatter", f"{where} {dtype} {op}", group, **options)


@case
def compression():
    fp16 = {"compression": hvd.Compression.fp16}
    for dtype in REDUCIBLE:
        record(f"compress {dtype}", lambda dtype=dtype: hvd.Compression.fp16.compress(mine((3,), dtype))[0])
        for stem in ("allreduce", "reducescatter"):
            each_form(stem, f"fp16 {dtype}", mine((6, 2), dtype), [""], op=hvd.Sum, **fp16)
            each_form(f"grouped_{stem}", f"fp16 {dtype}", [mine((6,), dtype)] * 2, [""], op=hvd.Sum, **fp16)


@case
def sparse():
    for (where, members), op in itertools.product(my_sets(), ["Average", "Sum"]):
        tensor = (mine((6, 2)) * (mine((6, 1)) > 0)).to_sparse(1)
        record(f"{where} {op}", hvd.sparse_allreduce_async(tensor, f"{where} {op}", OPS[op], members))


@case
def handles():
    handle = hvd.allreduce_async(mine((3,)), name="polled")
    record("type", lambda: type(handle).__name__)
    while not hvd.poll(handle):
        pass
    record("result", hvd.synchronize, handle)
    record("again", hvd.synchronize, handle)
    record(
        "of a group", lambda: type(waited(hvd.grouped_allreduce_async)([mine((2,))], name="group")).__name__
    )
    names = ["a", "b", "c"][:: -1 if RANK else 1]
    started = {name: hvd.allreduce_async(mine((2,), "float32", name), name=name) for name in names}
    record("any order", lambda: {name: hvd.synchronize(started[name]) for name in sorted(names)})


@case
def deprecated_spellings():
    for average in (True, False):
        each_form("allreduce", f"average={average}", mine((3,)), ALL_FORMS, average=average)
        each_form("grouped_allreduce", f"average={average}", [mine((3,))], ALL_FORMS, average=average)
    each_form("allreduce", "average and op", mine((3,)), ALL_FORMS, average=True, op=hvd.Sum)
    record("by position", hvd.allreduce, mine((3,)), False, "by position")


@case
def objects():
    own = {"rank": RANK, "nested": [("x" * RANK, None)]}
    record("allgather", hvd.allgather_object, own, "objects")
    for where, members in my_sets():
        record(f"broadcast {where}", hvd.broadcast_object, own, members.ranks[-1], where, members)


def gradient_of(function, shapes, **options):
    warnings.simplefilter("ignore")  # Horovod's backward passes use its own deprecated spelling
    inputs = [mine(shape, "float32", index).requires_grad_() for index, shape in enumerate(shapes)]
    results = function(inputs if "grouped" in function.__name__ else inputs[0], **options)
    results = [
        each for each in (results if isinstance(results, (list, tuple)) else [results]) if each.requires_grad
    ]
    sum((each * mine(tuple(each.shape), "float32", "weight")).sum() for each in results).backward()
    return [each.grad for each in inputs]


@case
def gradients():
    for where, members in SETS.items():
        calls = differentiable_calls(hvd, members)
        for label, (stem, shapes, options) in calls.items() if members.included() else ():
            level(members)
            record(
                f"{where} {label}", gradient_of, getattr(hvd, stem), shapes, process_set=members, **options
            )
    level(hvd.global_process_set)


def level(members):
    """Horovod names an unnamed call after its handle, so the members' next handles must be equal."""
    if "engine" in sys.modules:  # whose handles are not consecutive, and name nothing
        return
    name = f"level {members.process_set_id}"
    handle = hvd.allreduce_async(torch.zeros(1), name=name, process_set=members)
    hvd.synchronize(handle)
    highest = hvd.allreduce(torch.tensor([handle]), name=f"{name} max", op=hvd.Max, process_set=members)
    for _ in range(int(highest) - handle):
        hvd.allreduce(torch.zeros(1), name="alone", process_set=ALONE[RANK])


@case
def errors():
    odd = RANK == SIZE - 1
    record("shape", hvd.allreduce, mine((2 + odd,)), name="shape")
    record("dimensions", hvd.allreduce, mine((2, 2) if odd else (4,)), name="dimensions")
    record("dtype", hvd.allreduce, mine((2,), "int32" if odd else "float32"), name="dtype")
    record("prescale", hvd.allreduce, mine((2,)), name="prescale", prescale_factor=1.0 + odd)
    record("allgather shape", hvd.allgather, mine((2, 2 + odd)), name="shape")
    record("allgather dtype", hvd.allgather, mine((2,), "int32" if odd else "float32"), name="dtype")
    record("allgather scalar", hvd.allgather, mine(()), name="scalar")
    record("broadcast shape", hvd.broadcast, mine((2 + odd,)), 0, name="shape")
    record("broadcast roots", hvd.broadcast, mine((2,)), RANK, name="roots")
    record("broadcast root", hvd.broadcast, mine((2,)), SIZE, name="root")
    record("alltoall shape", hvd.alltoall, mine((SIZE, 2 + odd)), name="shape")
    record("alltoall uneven", hvd.alltoall, mine((SIZE + 1,)), name="uneven")
    record("alltoall sum", hvd.alltoall, mine((2,)), [3] * SIZE, name="sum")
    record("alltoall count", hvd.alltoall, mine((SIZE + 1,)), [1] * (SIZE + 1), name="count")
    record("alltoall float", hvd.alltoall, mine((SIZE,)), torch.ones(SIZE), name="float")
    record("reducescatter shape", hvd.reducescatter, mine((4 + odd,)), name="shape")
    record("reducescatter scalar", hvd.reducescatter, mine(()), name="scalar")
    record("reducescatter min", hvd.reducescatter, mine((4,)), name="min", op=hvd.Min)
    record("strided", hvd.allreduce_, mine((3, 4)).t(), name="strided")
    record("bool", hvd.allgather, mine((3,)) > 0, name="bool")
    record("int8", hvd.allreduce, mine((3,), "int8"), name="int8", op=hvd.Sum)
    if RANK == 0:
        first = hvd.allreduce_async(mine((2,)), name="twice")
        record("name in flight", hvd.allreduce_async, mine((2,)), name="twice")
    hvd.barrier()
    record("still usable", hvd.synchronize, hvd.allreduce_async(mine((2,)), name="twice") if RANK else first)
    level(hvd.global_process_set)


def new_model(seed=0):
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    with torch.no_grad():
        for index, each in enumerate(model.parameters()):
            each.copy_(torch.from_numpy(noise(tuple(each.shape), seed, index)) / 2)
    return model


def loss_of(model, *seed):
    return model(torch.from_numpy(noise((6, 4), RANK, *seed))).square().mean()


def train(make, passes=1, between=None, grouped=False, **options):
    model = new_model()
    if grouped:
        options["groups"] = [list(model[0].parameters()), list(model[2].parameters())]
    named = model.named_parameters()
    optimizer = hvd.DistributedOptimizer(
        make(model.parameters()), named, backward_passes_per_step=passes, **options
    )
    for step in range(4):
        optimizer.zero_grad()
        for each in range(passes):
            loss_of(model, step, each).backward()
        between(model, optimizer) if between else optimizer.step()
    return type(optimizer).__name__, list(model.parameters())


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01)


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01)


def clipped(model, optimizer):
    optimizer.synchronize()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with optimizer.skip_synchronize():
        optimizer.step()


@case
def optimizers():
    for make in (sgd, adam):
        name = make.__name__
        record(name, train, make)
        record(f"{name} sum", train, make, op=hvd.Sum)
        record(f"{name} passes", train, make, passes=3)
        record(f"{name} predivide", train, make, gradient_predivide_factor=4.0)
        record(f"{name} groups", train, make, groups=2)
        record(f"{name} num_groups", train, make, num_groups=2)
        record(f"{name} listed groups", train, make, grouped=True)
        record(f"{name} clipped", train, make, between=clipped)
        record(f"{name} twice", train, make, between=lambda _, each: (each.synchronize(), each.step()))
        if SIZE == 2:
            record(f"{name} adasum", train, make, op=hvd.Adasum)
    record("fp16", lambda: [each.half() for each in train(sgd, compression=hvd.Compression.fp16)[1]])
    for where, members in SETS.items():
        record(f"set {where}", train, sgd, process_set=members)
    level(hvd.global_process_set)


@case
def unusual_gradients():
    def embedded(make=torch.optim.SGD, **options):
        table = torch.nn.Embedding.from_pretrained(torch.from_numpy(noise((8, 3))), freeze=False, sparse=True)
        optimizer = hvd.DistributedOptimizer(
            make(table.parameters(), 0.1), table.named_parameters(), **options
        )
        table(torch.tensor([RANK, 5, 5])).square().sum().backward()
        optimizer.step()
        return table.weight, table.weight.grad.to_dense()

    def partly(users):
        model = new_model()
        optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
        loss_of(model if RANK in users else model[0]).backward()
        optimizer.step()
        return list(model.parameters())

    record("sparse", embedded)
    record("sparse as dense", embedded, sparse_as_dense=True)
    record("SparseAdam", embedded, torch.optim.SparseAdam)
    record("SparseAdam as dense", embedded, torch.optim.SparseAdam, sparse_as_dense=True)
    record("used by one rank", partly, [0])
    record("used by no rank", partly, [])


@case
def optimizer_errors():
    def wrap(names=None, **options):
        model = new_model()
        named = list(model.named_parameters())
        return model, hvd.DistributedOptimizer(
            sgd(model.parameters()), names(named) if names else named, **options
        )

    def after_backward(action):
        model, optimizer = wrap()
        loss_of(model).backward()
        try:
            action(model, optimizer)
        finally:
            with suppress(RuntimeError):
                optimizer.synchronize()

    record("same names", wrap, lambda named: [("w", each) for _, each in named])
    record("missing names", wrap, lambda named: named[1:])
    record("no pairs", wrap, lambda named: [each for _, each in named])
    record("predivide with sum", wrap, op=hvd.Sum, gradient_predivide_factor=2.0)
    record("bad groups", wrap, groups=-1)
    record("backward twice", after_backward, lambda model, _: loss_of(model).backward())
    record("zero_grad while pending", after_backward, lambda _, optimizer: optimizer.zero_grad())
    record("set_to_none", lambda: wrap()[1].zero_grad(set_to_none=True))


@case
def state():
    def parameters(chosen):
        model = new_model(RANK)
        return hvd.broadcast_parameters(chosen(model), SIZE - 1), list(model.parameters())

    def optimizer_state(make, steps):
        model = new_model()
        optimizer = make(model.parameters())
        optimizer.param_groups[0]["lr"] *= RANK + 1
        for step in range(steps):
            loss_of(model, step).backward()
            optimizer.step()
        hvd.broadcast_optimizer_state(optimizer, SIZE - 1)
        return optimizer.param_groups[0]["lr"], [
            dict(sorted(optimizer.state[each].items())) for each in model.parameters()
        ]

    record("state_dict", parameters, lambda model: model.state_dict())
    record("pairs", parameters, lambda model: list(model.state_dict().items()))
    record("tensors", parameters, lambda model: list(model.state_dict().values()))
    record("generator", parameters, lambda model: model.named_parameters())
    record("not parameters", parameters, lambda model: 5)
    for make, steps in itertools.product((sgd, adam), (2, 0)):
        record(f"{make.__name__} after {steps} steps", optimizer_state, make, steps)
    record("batch norm", lambda: hvd.SyncBatchNorm(3)(mine((4, 3))).shape[0])
    level(hvd.global_process_set)


@case
def elastic_state():
    def sampled(**options):
        sampler = hvd.elastic.ElasticSampler(range(11), **options)
        sampler.set_epoch(2)
        whole = len(sampler), list(sampler)
        sampler.record_batch(0, 2)
        sampler.load_state_dict(sampler.state_dict())
        return whole, sampler.state_dict(), len(sampler), list(sampler)

    model = new_model(RANK)
    kept = hvd.elastic.TorchState(model, adam(model.parameters()), epoch=RANK + 3)
    record("sync", lambda: (kept.sync(), kept.epoch, list(model.parameters())))
    kept.commit()
    kept.epoch, model[0].bias.data = 9, model[0].bias.data + 1
    record("restore", lambda: (kept.restore(), kept.epoch, list(model.parameters())))
    record("run", hvd.elastic.run(lambda state, more: state.epoch + more), kept, 2)
    record("sampler", sampled, seed=5)
    record("sampler in order", sampled, shuffle=False)


@case
def join():
    for op in OPS:
        if RANK:
            record(op, hvd.allreduce, mine((6,)), name=f"joined {op}", op=OPS[op])
        record(f"after {op}", lambda: hvd.join() > 0)
    for step in range(RANK):
        record(f"step {step}", hvd.allreduce, mine((3,), "int64", step), name=f"step {step}", op=hvd.Sum)
    record("last", hvd.join)
    for stem, arguments in {"allgather": (), "broadcast": (1,), "alltoall": (), "reducescatter": ()}.items():
        if RANK:
            record(stem, getattr(hvd, stem), mine((SIZE,)), *arguments, name="joined")
        hvd.join()


main(RANK)
