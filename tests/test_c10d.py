"""The torch.distributed back end. Each operation runs on it and on Gloo, in the same processes."""

import contextlib
import copy
import datetime
import os
import re
import sys
import time
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel

import engine
from support.programs import eventually, output_of
from support.ranks import Job

pytestmark = pytest.mark.slow

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Ranks 0 and 1 share a host, and rank 2 is on another."""

    class Distributed(Job):
        def start(self, function):
            if not self.processes:
                store = f"file://{tmp_path_factory.mktemp('store')}/file"
                super().start(lambda rank, size: start_groups(store, rank, size))
                self.results()
            super().start(function)

    hosts = {"each": lambda rank: {"ENGINE_HOST_ID": "aab"[rank]}}
    with Distributed(3, init=False, GLOO_SOCKET_IFNAME="lo", ENGINE_DEADLOCK_TIMEOUT=2, **hosts) as job:
        yield job


def start_groups(store, rank, size):
    dist.init_process_group("engine", store, rank=rank, world_size=size)
    dist.gloo_for_tests = dist.new_group(backend="gloo")


def values(seed, *shape, dtype=torch.float32):
    """Small whole numbers, so that the order of a sum does not show."""
    return torch.randint(1, 6, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def same_as_gloo(function):
    """`function(**keywords)` returns the call's result and the tensors to compare."""

    def outcome(group, async_op):
        work, tensors = function(group=group, async_op=async_op)
        assert work.wait() and work.is_completed() if async_op else work is None
        return tensors

    expected = outcome(dist.gloo_for_tests, False)
    for async_op in (False, True):
        torch.testing.assert_close(outcome(None, async_op), expected, rtol=0, atol=0)


def test_reductions_and_broadcast(job):
    @job.run
    def _(rank, size):
        assert dist.get_backend() == "engine" and not engine.is_initialized()
        bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
        for dtype in DTYPES:
            ops = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
            for op in ops + ([] if dtype.is_floating_point else bitwise):
                for shape in [(), (50, 7)]:

                    def own(shape=shape, dtype=dtype):
                        return values(rank, *shape, dtype=dtype)

                    same_as_gloo(lambda op=op, **on: (dist.all_reduce(x := own(), op, **on), x))
                    same_as_gloo(
                        lambda op=op, **on: (dist.reduce(x := own(), 1, op, **on), x if rank == 1 else 0)
                    )
            same_as_gloo(lambda **on: (dist.broadcast(x := own(), 2, **on), x))
        same_as_gloo(lambda **on: (dist.all_reduce(x := values(rank, 5) * (1 + 2j), **on), x))
        same_as_gloo(lambda **on: (dist.all_reduce(x := values(rank, 5) * 3, ReduceOp.AVG, **on), x))
        same_as_gloo(lambda **on: (dist.all_reduce(x := values(rank, 6).view(rank + 1, -1), **on), x))
        same_as_gloo(lambda **on: (dist.all_reduce(x := (values(rank, 4, 3) - 1).to_sparse(), **on), x))
        dist.all_reduce(x := torch.ones(2), dist._make_nccl_premul_sum(0.5))
        assert x.tolist() == [1.5, 1.5]
        dist.reduce(x := torch.ones(2), 0)
        assert x[0] == (3 if rank == 0 else 1)


def test_gathers_and_scatters(job):
    @job.run
    def _(rank, size):
        for dtype in DTYPES:

            def own(*shape, seed=0, dtype=dtype):
                return values(rank + 10 * seed, *shape, dtype=dtype)

            def several(*shape, root=rank):
                return [own(*shape, seed=seed) for seed in range(size)] if root == rank else None

            for call in [
                lambda **on: (dist.all_gather(x := several(4, 2), own(2, 4).t().contiguous(), **on), x),
                lambda **on: (dist.all_gather_into_tensor(x := own(12, 2), own(4, 2), **on), x),
                lambda **on: (dist.all_gather_into_tensor(x := own(12), x[4 * rank :][:4], **on), x),
                lambda **on: (dist.reduce_scatter(x := own(4, 2), several(4, 2), **on), x),
                lambda **on: (dist.reduce_scatter_tensor(x := own(4, 2), own(12, 2), ReduceOp.MAX, **on), x),
                lambda **on: (dist.gather(own(3), x := several(3, root=1), 1, **on), x),
                lambda **on: (dist.scatter(x := own(3), several(3, root=2), 2, **on), x),
                lambda **on: (dist.all_to_all_single(x := own(6, 2), own(6, 2, seed=1), **on), x),
                lambda **on: (
                    dist.all_to_all_single(x := own(3 * rank, 2), own(3, 2), [rank] * 3, [0, 1, 2], **on),
                    x,
                ),
                lambda **on: (dist.all_to_all(x := several(2, 2), several(2, 2)[::-1], **on), x),
            ]:
                same_as_gloo(call)


def test_what_gloo_refuses(job):
    @job.run
    def _(rank, size):
        dist.all_gather(parts := [torch.zeros(each) for each in range(size)], torch.full((rank,), 1.0 + rank))
        assert [part.tolist() for part in parts] == [[], [2], [3, 3]]
        dist.reduce_scatter(share := torch.zeros(rank), parts)
        assert share.tolist() == [3 * (rank + 1)] * rank
        dist.all_gather_into_tensor((whole := torch.zeros(2, 3)).t(), torch.tensor([rank, 10.0 + rank]))
        assert whole.tolist() == [[0, 1, 2], [10, 11, 12]]


@pytest.mark.parametrize("unit", [1, 100_000])
def test_an_uneven_all_to_all_may_write_over_its_input(job, unit):
    @job.run
    def _(rank, size):
        def rows(sender):
            return [unit * (1 + (sender + 2 * receiver) % size) for receiver in range(size)]

        inputs = [torch.arange(sum(rows(each))) + each * 10**7 for each in range(size)]
        parts = [each.split(rows(sender))[rank] for sender, each in enumerate(inputs)]
        for _ in range(2):
            tensor = inputs[rank].clone()
            dist.all_to_all_single(tensor, tensor, [len(each) for each in parts], rows(rank))
            assert torch.equal(tensor, torch.cat(parts))


def test_messages(job):
    @job.run
    def _(rank, size):
        ahead, behind = (rank + 1) % size, (rank - 1) % size

        def exchange(group):
            x, y, z = torch.zeros(3, 4, 5)
            operations = [
                dist.P2POp(dist.isend, values(rank, 4, 5), ahead, group),
                dist.P2POp(dist.irecv, x, behind, group),
            ]
            for work in dist.batch_isend_irecv(operations):
                work.wait()
            from_anyone = dist.irecv(y, group=group, tag=3)
            dist.send(values(rank + 5, 20), behind, group, tag=3)
            from_anyone.wait()
            senders = [dist.recv(z, group=group) for _ in (1, 2)] if rank == 0 else [dist.send(x, 0, group)]
            objects = [{"from": rank}]
            if rank < 2:
                (dist.recv_object_list if rank else dist.send_object_list)(objects, 1 - rank, group)
            return x.tolist(), y.tolist(), from_anyone._source_rank(), sorted(senders), objects

        assert exchange(None) == exchange(dist.gloo_for_tests)


def test_objects_and_barrier(job):
    @job.run
    def _(rank, size):
        def exchange(group):
            everyone, at_root, share, told = [None] * size, [None] * size, [None], ["x" * rank, rank]
            dist.all_gather_object(everyone, {rank: "y" * 100 * rank}, group)
            dist.gather_object([rank] * rank, at_root if rank == 1 else None, 1, group)
            dist.scatter_object_list(share, ["a", 2, (3,)] if rank == 2 else None, 2, group)
            dist.broadcast_object_list(told, 2, group)
            dist.all_gather(forgotten := list(torch.zeros(size, 1)), torch.ones(1), group, async_op=True)
            dist.barrier(group)
            return everyone, at_root, share, told, torch.cat(forgotten).tolist()

        assert exchange(None) == exchange(dist.gloo_for_tests)


def test_groups(job):
    @job.run
    def _(rank, size):
        for _ in range(3):
            near, far, twin = (dist.new_group(ranks) for ranks in ([0, 1], [0, 2], [0, 2]))
            if rank != 1:  # two groups of the same ranks keep their own orders
                x, y = torch.full((2,), 1.0 + rank), torch.full((2,), 10.0 * rank)
                calls = [lambda x=x, far=far: dist.all_reduce(x, group=far, async_op=True)]
                calls += [lambda y=y, twin=twin: dist.broadcast(y, 2, twin, async_op=True)]
                for work in [call() for call in calls[:: 1 if rank else -1]]:
                    work.wait()
                assert (x[0], y[0], dist.get_rank(far)) == (4, 20, rank // 2)
                assert dist.recv(x, group=far) == 2 if rank == 0 else dist.send(x, 0, far) is None
            if rank != 2:
                dist.all_reduce(x := torch.ones(1), group=near)
                assert x == 2
            for group in (near, far, twin):
                dist.destroy_process_group(group)
        if rank != 1:
            with pytest.raises(ValueError, match="has been destroyed"):
                far.allreduce([x])


def test_errors_name_the_cause_and_leave_the_group_usable(job):
    @job.run
    def _(rank, size):
        words = r"rank 0 and rank 1 have \(2,\), rank 2 has \(3,\)"
        with pytest.raises(engine.MismatchError, match=words):
            dist.all_reduce(torch.ones(2 + rank // 2))
        with pytest.raises(RuntimeError, match=words):
            dist.all_reduce(torch.ones(2 + rank // 2), async_op=True).get_future().wait()
        with pytest.raises(engine.MismatchError, match=r"rank 0 has \(1,\), rank 1 has \(2,\)"):
            dist.all_gather_into_tensor(whole := torch.zeros(3 + 3 * rank), torch.ones(1 + rank))
        with pytest.raises(engine.MismatchError, match=r"rank \d sent \d elements, but this rank expected"):
            dist.all_to_all_single(mixed := torch.zeros(3 + 3 * rank), torch.ones(3 + 3 * rank))
        assert not whole.any() and (rank == 1 or not mixed.any())
        with pytest.raises(ValueError, match="the output has 5 elements, and needs 2 for each of 3 ranks"):
            dist.all_gather_into_tensor(torch.zeros(5), torch.ones(2))
        with pytest.raises(ValueError, match="the output is int64, but the input float32"):
            dist.reduce_scatter_tensor(torch.zeros(1, dtype=torch.int64), torch.ones(3))
        if rank == 0:
            work = dist.irecv(torch.ones(1), 1)
            with pytest.raises(engine.EngineError, match="still in flight"):
                work.wait(datetime.timedelta(seconds=0.01))
        dist.barrier()
        assert rank == 2 or (dist.send(torch.ones(1), 0) is None if rank else work.wait())


def test_a_mismatch_has_each_ranks_call_and_line(job):
    @job.run
    def _(rank, size):
        calls = [
            lambda: dist.all_reduce(torch.ones(2)),
            lambda: dist.all_reduce(torch.ones(2, dtype=torch.int32), async_op=True).wait(),
            lambda: dist.broadcast(torch.ones(5), 0),
        ]
        calls[0]()  # So that one rank has it in the cache.
        with pytest.raises(engine.MismatchError) as caught:
            calls[rank]()
        lines = [f"{each.__code__.co_filename}:{each.__code__.co_firstlineno}" for each in calls]
        assert str(caught.value).splitlines()[1:] == [
            f"  rank 0 called all_reduce() at {lines[0]} with float32 (2,)",
            f"  rank 1 called all_reduce() at {lines[1]} with int32 (2,)",
            f"  rank 2 called broadcast() at {lines[2]} with float32 (5,)",
        ]


def test_the_status_shows_the_call_and_its_line(job):
    def late(rank, size):
        if rank == 1:
            report = ""
            while "missing: rank 1" not in report:
                report = output_of(sys.executable, "-m", "engine", "status", str(os.getpid()))
            assert re.search(r"float32 \(7,\), from all_reduce\(\) at \S+:\d+; missing: rank 1", report)
        dist.all_reduce(torch.ones(7))

    job.run(late)


def test_lists_are_filled_with_no_wait_and_may_be_their_own_inputs(job):
    @job.run
    def _(rank, size):
        work = dist.all_gather(parts := list(torch.zeros(size, 2)), torch.ones(2) + rank, async_op=True)
        eventually(lambda: [part.tolist() for part in parts] == [[1, 1], [2, 2], [3, 3]])
        work.wait()
        parts = [torch.full((50_000,), 10.0 * rank + each) for each in range(size)]
        dist.all_to_all(parts[::-1], parts)
        assert [set(part.tolist()) for part in parts] == [{10 * each + rank} for each in (2, 1, 0)]


def test_calls_on_one_tensor_take_effect_in_order_with_no_wait_between(job):
    @job.run
    def _(rank, size):
        tensor, gathered = torch.ones(300_000), torch.empty(size * 300_000)
        works = [dist.all_reduce(each, async_op=True) for each in (tensor, tensor[100:], tensor)]
        works.append(dist.all_gather_into_tensor(gathered, tensor, async_op=True))
        assert all(work.wait() for work in works)
        assert torch.equal(gathered, torch.tensor([size**2.0] * 100 + [size**3.0] * 299_900).repeat(size))


def test_calls_that_copy_their_input_or_write_late_keep_that_order_too(job):
    """Rank 0 is late, so the others make the second call while the first is in flight."""

    def bitwise_or(x):
        return dist.all_reduce(x, ReduceOp.BOR, async_op=True)

    calls = [
        lambda x: dist.all_reduce(x, async_op=True),
        lambda x: dist.all_to_all_single(x, x, async_op=True),
        lambda x: dist.all_gather(list(x.chunk(3)), x[:2], async_op=True),
        lambda x: dist.all_gather_into_tensor(x, x[1:3], async_op=True),
        lambda x: dist.reduce_scatter_tensor(x[1:3], x, async_op=True),
        bitwise_or,
    ]

    @job.run
    def _(rank, size):
        for first, second in [*((calls[0], each) for each in calls), *((bitwise_or, each) for each in calls)]:
            tensor, expected = (values(rank, 6, dtype=torch.int64) << rank for _ in range(2))
            first(expected).wait()
            second(expected).wait()
            time.sleep(0.02 * (rank == 0))
            assert all(work.wait() for work in [first(tensor), second(tensor)])
            assert torch.equal(tensor, expected)
        sparse = torch.ones(2).to_sparse()
        time.sleep(0.02 * (rank == 0))
        assert all(work.wait() for work in [dist.all_reduce(sparse, async_op=True) for _ in range(2)])
        assert sparse.to_dense().tolist() == [size * size] * 2


@pytest.mark.parametrize("start", [0, 1, 200_000])
def test_a_part_may_lie_anywhere_in_the_whole(job, start):
    @job.run
    def _(rank, size):
        wholes = [torch.arange(size * 200_000) * size + each for each in range(size)]
        parts = [each[start:][:200_000] for each in wholes]
        whole = wholes[rank].clone()
        dist.all_gather_into_tensor(whole, whole[start:][:200_000])
        assert torch.equal(whole, torch.cat(parts))
        whole = wholes[rank].clone()
        dist.reduce_scatter_tensor(part := whole[start:][:200_000], whole)
        assert torch.equal(part, sum(wholes).chunk(size)[rank])


def test_splitting_and_a_monitored_barrier(job):
    @job.run
    def _(rank, size):
        split = dist.group.WORLD.split_group([2, 0], group_name="ends")
        assert (split is None) == (rank == 1)
        if split is not None:
            split.broadcast(own := torch.tensor(rank), 0).wait()
            assert (own, split.rank(), split.size(), split.group_name) == (2, 1 - rank // 2, 2, "ends")
            split.shutdown()
        group = dist.new_group()
        if rank != 1:
            with pytest.raises(
                engine.EngineError, match=r"^rank 1 did not reach monitored_barrier\(\) within"
            ):
                group.monitored_barrier(datetime.timedelta(seconds=0.5))
        dist.barrier()
        if rank == 1:
            group.monitored_barrier()
        dist.destroy_process_group(group)


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(6, 8, sparse=True)
        self.trunk = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Tanh())
        self.heads = torch.nn.ModuleList(torch.nn.Linear(16, 2) for _ in range(4))

    def forward(self, tokens, head):
        return self.heads[head](self.trunk(self.embedding(tokens)))


def train(model, batches, rank):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        model(*batches(10 * step + rank)).square().mean().backward()
        optimizer.step()


def test_ddp_with_unused_parameters_and_sparse_gradients(job):
    @job.run
    def _(rank, size):
        torch.manual_seed(rank)
        start, models = Branches().double(), []
        for group in (None, dist.gloo_for_tests):
            options = {"process_group": group, "find_unused_parameters": True, "bucket_cap_mb": 0.0001}
            model = DistributedDataParallel(copy.deepcopy(start), **options)
            train(model, lambda seed: [values(seed, 5).long(), seed % 3], rank)
            models.append(model.module.state_dict())
        torch.testing.assert_close(*models)
        assert not any(
            torch.equal(models[0][name], each) for name, each in list(start.named_parameters())[:2]
        )


def test_fsdp2(job):
    @job.run
    def _(rank, size):
        from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        start = torch.nn.Sequential(torch.nn.Linear(8, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2)).double()
        results = []
        for mesh in (init_device_mesh("cpu", (size,)), DeviceMesh.from_group(dist.gloo_for_tests, "cpu")):
            model = copy.deepcopy(start)
            for module in (model[0], model[2], model):
                fully_shard(module, mesh=mesh)
            train(model, lambda seed: [values(seed, 5, 8).double()], rank)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
            results.append([norm, *(each.full_tensor() for each in model.parameters())])
        torch.testing.assert_close(*results)
        train(
            start, lambda seed: [torch.cat([values(seed + each, 5, 8) for each in range(size)]).double()], 0
        )
        torch.testing.assert_close(results[0][1:], list(start.parameters()))


def test_ddp_says_who_is_in_the_wrong_place(tmp_path):
    """It has no Gloo group, since a message to that group's thread could still wake the program."""

    def check(rank, size):
        dist.init_process_group("engine", f"file://{tmp_path}/store", rank=rank, world_size=size)
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        with pytest.raises(
            RuntimeError,
            match=r"(?s)stalled.*message from rank 0 to rank 2.*from recv\(\) at .*missing: rank 0",
        ) as caught:
            dist.recv(torch.ones(1), 0) if rank == 2 else model(torch.ones(2)).sum().backward()
        assert re.search(r"allreduce .* from backward\(\) at \S+:\d+; missing: rank 2", str(caught.value))
        dist.destroy_process_group()

    hosts = {"each": lambda rank: {"ENGINE_HOST_ID": "aab"[rank]}}
    with Job(3, init=False, ENGINE_DEADLOCK_TIMEOUT=2, **hosts) as job:
        job.run(check, timeout=40)


def test_the_longest_timeout_counts(tmp_path):
    def check(rank, size):
        second = datetime.timedelta(seconds=1)
        for name in ("first", "second"):
            dist.init_process_group("engine", f"file://{tmp_path}/{name}", 2 * second, size, rank)
            group = dist.new_group(timeout=60 * second) if name == "second" else None
            time.sleep(3.5 * rank)
            with (
                contextlib.nullcontext()
                if group
                else pytest.raises(engine.StallError, match="missing: rank 1")
            ):
                dist.all_reduce(torch.ones(1), group=group)
            dist.destroy_process_group()
            (tmp_path / f"{name} {rank}").touch()
            eventually(lambda name=name: (tmp_path / f"{name} {1 - rank}").exists())

    with Job(2, init=False) as job:
        job.run(lambda rank, size: torch.ones(1))
        job.run(check)


PROGRAM = """
import os, sys, torch, torch.distributed as dist
assert "engine" not in sys.modules
for backend in ("engine", "engine", "gloo"):
    dist.init_process_group(backend, group_name=backend)
    group = dist.new_group(backend="engine")
    dist.all_reduce(x := torch.ones(1), group=group)
    dist.barrier()
    print(f"the sum is {x.item()}")
    if backend == "engine":
        dist.destroy_process_group()
"""


def test_under_torchrun_it_needs_no_import(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    assert output_of(*torchrun, tmp_path / "program.py", GLOO_SOCKET_IFNAME="lo").count("the sum is 2.0") == 6


def test_a_programs_own_engine_py_is_named(monkeypatch):
    import _collective_engine_torch

    for name in [name for name in sys.modules if name.startswith("engine.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "engine", types.ModuleType("engine"))
    with pytest.raises(ImportError, match="rename that module"):
        _collective_engine_torch._new_group(None, None)
