import inspect
import pickle
import threading
import time

import cloudpickle
import pytest
import torch

import engine
import engine.torch as hvd
from engine.torch import _tensors

_NAMES = "bool int8 uint8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_NAMES += " uint16 uint32 uint64" if torch.__version__ >= "2.3" else ""
DTYPES = [getattr(torch, name) for name in _NAMES.split()]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def sample(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_signatures_are_horovods():
    reducing = "op prescale_factor postscale_factor process_set"
    scattering = "op process_set prescale_factor postscale_factor"
    expected = {
        "allreduce": f"average name compression {reducing}",
        "allreduce_": f"average name {reducing}",
        "allreduce_async": f"average name {reducing}",
        "allreduce_async_": f"average name {reducing}",
        "allgather": "name process_set",
        "allgather_async": "name process_set",
        **dict.fromkeys(
            ["broadcast", "broadcast_", "broadcast_async", "broadcast_async_"], "root_rank name process_set"
        ),
        "alltoall": "splits name process_set",
        "alltoall_async": "splits name process_set",
        "reducescatter": f"name compression {scattering}",
        "reducescatter_async": f"name {scattering}",
    }
    for module in (hvd, engine):
        for name, rest in expected.items():
            assert " ".join(inspect.signature(getattr(module, name)).parameters) == f"tensor {rest}"
            assert (
                " ".join(inspect.signature(getattr(module, f"grouped_{name}")).parameters)
                == f"tensors {rest}"
            )


def test_every_dtype(trio):
    @trio.run
    def _(rank, size):
        for dtype in DTYPES:
            for rows in (0, 6):
                values = [torch.arange(rows * 2).view(rows, 2) * each for each in range(size)]
                own, total = values[rank].to(dtype), sum(values).to(dtype)
                same(hvd.allreduce(own, op=hvd.Sum), total)
                same(hvd.allreduce_(own.clone(), op=hvd.Sum), total)
                same(hvd.reducescatter(own, op=hvd.Sum), total.tensor_split(size)[rank])
                same(hvd.broadcast(own, 2), values[2].to(dtype))
                same(
                    hvd.allgather(own[:rank]),
                    torch.cat([each[:i] for i, each in enumerate(values)]).to(dtype),
                )
                result, received = hvd.alltoall(own, torch.tensor([rows // 3] * 3, dtype=torch.int32))
                same(result, torch.cat([each.tensor_split(size)[rank] for each in values]).to(dtype))
                same(received, torch.tensor([rows // 3] * 3, dtype=torch.int32))
        same(hvd.allreduce(torch.tensor(60000.0).half()), torch.tensor(60000.0).half())
        same(
            torch.tensor(engine.allreduce(torch.ones(2).bfloat16()).astype("f4")), torch.ones(2)
        )  # by DLPack


def test_layouts_and_lazy_views(trio):
    class Subclass(torch.Tensor):
        pass

    @trio.run
    def _(rank, size):
        values = [sample(seed, 4, 16, 33, 35) for seed in range(size)]
        own = [
            values[0].clone(),
            values[1].to(memory_format=torch.channels_last),
            values[2].mT.contiguous().mT,
        ][rank]
        strides = own.stride()
        same(hvd.allreduce(own.as_subclass(Subclass), op=hvd.Sum).as_subclass(torch.Tensor), sum(values))
        same(hvd.allreduce_(own, op=hvd.Sum), sum(values))
        assert own.stride() == strides

        numbers = torch.tensor([1 + 2j, 3 - 4j])
        for lazy, plain in [(numbers.conj(), [1 - 2j, 3 + 4j]), (numbers.conj().imag, [-2.0, 4.0])]:
            same(hvd.allreduce(lazy if rank else torch.tensor(plain)), torch.tensor(plain))
            with pytest.raises(ValueError, match="resolve_conj"):
                hvd.allreduce_(lazy)
            with pytest.raises(ValueError, match=r"conjugate|negated"):
                engine.allreduce(lazy)


def test_refusals(trio):
    @trio.run
    def _(rank, size):
        freed = torch.ones(3)
        freed.untyped_storage().resize_(0)
        for tensor, error, words in [
            (torch.ones(2).to_sparse(), ValueError, "sparse_allreduce_async"),
            (torch.ones(2, 2).to_mkldnn(), ValueError, "layout"),
            (torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), ValueError, "nested"),
            (torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), ValueError, "quantized"),
            (torch.ones(2, device="meta"), ValueError, "only CPU, CUDA and ROCm"),
            (torch.ones(2).to(torch.float8_e5m2), ValueError, "not defined on float8_e5m2"),
            (torch.ones(2, dtype=torch.uint8).view(torch.bits8), ValueError, "dtype"),
            (torch.ones(1).expand(3), ValueError, "share memory"),
            (freed, ValueError, "no memory|storage of size 0"),
            (torch.ones(2).numpy(), TypeError, "expected a torch.Tensor"),
        ]:
            with pytest.raises(error, match=words):
                hvd.allreduce_(tensor)


def test_memory_outlives_a_swap_of_data(trio):
    @trio.run
    def _(rank, size):
        own = torch.full((20_000_000,), float(rank))
        time.sleep(0.3 * (rank == 2))
        handle = hvd.allreduce_async(own)
        own.data = torch.zeros(1)
        assert (hvd.synchronize(handle) == 1).all()


def test_memory_outlives_a_swap_by_another_thread_during_a_blocking_call(trio):
    @trio.run
    def _(rank, size):
        own = torch.full((20_000_000,), float(rank))
        if rank == 2:
            time.sleep(1)
        else:
            threading.Timer(0.5, setattr, (own, "data", torch.zeros(1))).start()
        assert (hvd.allreduce(own) == 1).all()


def test_a_lazily_negated_tensor_has_its_sign(trio):
    @trio.run
    def _(rank, size):
        for plain in (torch.ones(2, 3).T, torch.ones([1] * 9), torch.ones(2, requires_grad=True) * 2):
            negated = plain._neg_view()
            for tensor in (plain, negated, negated.detach(), negated._neg_view()):
                same(hvd.synchronize(hvd.allreduce_async(tensor)), tensor.detach().resolve_neg())


def test_results_of_known_size_come_from_pytorchs_allocator(trio):
    """Programs free a tensor by resizing its storage, as FSDP does."""

    @trio.run
    def _(rank, size):
        for given in torch.ones(size, 2), torch.nn.Parameter(torch.ones(size, 2), requires_grad=False):
            for result in hvd.allreduce(given), hvd.broadcast(given, 0), hvd.reducescatter(given):
                assert type(result) is torch.Tensor and result.eq(1).all() and result.shape[1:] == (2,)
                result.untyped_storage().resize_(0)
                assert result.untyped_storage().nbytes() == 0


def test_only_pytorchs_own_storages_count_as_its_allocators(monkeypatch):
    monkeypatch.setattr(_tensors, "_has_native_allocator", lambda: True)
    own, foreign = torch.ones(1), torch.frombuffer(bytearray(4), dtype=torch.float32)
    assert _tensors.are_from_caching_allocator([own]) == hasattr(own.untyped_storage(), "resizable")
    assert not _tensors.are_from_caching_allocator([own, foreign])


def test_gathered_results_are_ordinary_tensors(trio):
    @trio.run
    def _(rank, size):
        own = torch.full((3, 2, 5), rank, dtype=torch.bfloat16)
        for result in (hvd.allgather(own), hvd.alltoall(own)):
            assert type(result) is torch.Tensor and result.is_contiguous() and result._base is None
            same(pickle.loads(pickle.dumps(result))[:, 1, 4].unique(), torch.arange(3).bfloat16())
            result.requires_grad_().sum().backward()


def test_calls_can_be_pickled_for_engine_run():
    for call in (hvd.allreduce_, hvd.allgather, hvd.send, hvd.synchronize, engine.allreduce, engine.scatter):
        assert pickle.loads(cloudpickle.dumps(call)).__name__ == call.__name__


def test_flushing_denormals_on_one_rank_changes_no_bit(trio):
    @trio.run
    def _(rank, size):
        tiny = torch.full((40,), 5, dtype=torch.int32).view(torch.float32)
        assert torch.set_flush_denormal(rank == 1)
        total = hvd.allreduce(tiny, op=hvd.Sum)
        assert (tiny * 2).view(torch.int32)[0] == (0 if rank == 1 else 10)  # the mode is restored
        torch.set_flush_denormal(False)
        assert (total.view(torch.int32) == 15).all()


def test_compression(trio):
    @trio.run
    def _(rank, size):
        for compression, dtype in [
            (hvd.Compression.fp16, torch.float16),
            (hvd.Compression.bf16, torch.bfloat16),
        ]:
            values = [sample(seed, 9).float() for seed in range(size)]
            expected = (sum(each.to(dtype).float() for each in values) / size).to(dtype).float()
            same(hvd.allreduce(values[rank], compression=compression), expected)
            same(hvd.reducescatter(values[rank], compression=compression), expected.tensor_split(size)[rank])
            real, whole = hvd.grouped_allreduce(
                [values[rank], torch.tensor([70001])], compression=compression
            )
            same(real, expected)
            same(whole, torch.tensor([70001]))


def test_sparse_allreduce(trio):
    @trio.run
    def _(rank, size):
        values = [
            (sample(seed, 6, 2) * 9).round() * (torch.arange(6) < 2 * seed)[:, None] for seed in range(size)
        ]
        for op, divisor in ((hvd.Sum, 1), (hvd.Average, size)):
            result = hvd.sparse_allreduce_async(values[rank].to_sparse(1), "sparse", op)()
            torch.testing.assert_close(result.to_dense(), sum(values) / divisor)
            result = hvd.sparse_allreduce_async(values[rank].long().to_sparse(), "sparse", op)()
            same(result.to_dense(), (sum(values) / divisor).long())
        with pytest.raises(hvd.MismatchError, match="shape"):
            hvd.sparse_allreduce_async(torch.ones(3 + rank).to_sparse(), "sparse", hvd.Sum)()


def rows_of(rank):
    return 2 * rank  # so rank 0 has none


# The collective; the same on all ranks' inputs in one process; and Horovod's factor on that gradient.
GRADIENTS = {
    "average": (lambda x, rank: hvd.allreduce(x, name="a"), lambda xs, rank: sum(xs) / 3, 1),
    "scaled sum": (
        lambda x, rank: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, postscale_factor=3),
        lambda xs, rank: 6 * sum(xs),
        1,
    ),
    "grouped": (
        lambda x, rank: torch.mul(*hvd.grouped_allreduce([x, torch.tensor(2)], op=hvd.Sum)),
        lambda xs, rank: 6 * sum(xs),
        1,
    ),
    "allgather": (
        lambda x, rank: hvd.allgather(x[: rows_of(rank)]).mul_(2),
        lambda xs, rank: 2 * torch.cat([x[: rows_of(i)] for i, x in enumerate(xs)]),
        1 / 3,
    ),
    "grouped allgather": (
        lambda x, rank: torch.cat(hvd.grouped_allgather([x[:rank], x[rank:]], name="g")),
        lambda xs, rank: torch.cat([x[:i] for i, x in enumerate(xs)] + [x[i:] for i, x in enumerate(xs)]),
        1 / 3,
    ),
    "broadcast": (lambda x, rank: hvd.broadcast(x, 1), lambda xs, rank: xs[1], 1 / 3),
    "alltoall": (
        lambda x, rank: hvd.alltoall(x, [rank, 0, 7 - rank])[0],
        lambda xs, rank: torch.cat([x.split([i, 0, 7 - i])[rank] for i, x in enumerate(xs)]),
        1,
    ),
    "even alltoall": (
        lambda x, rank: hvd.alltoall(x[:3]),
        lambda xs, rank: torch.stack([x[rank] for x in xs]),
        1,
    ),
    "reducescatter": (
        lambda x, rank: hvd.reducescatter(x),
        lambda xs, rank: sum(xs).tensor_split(3)[rank] / 3,
        3,
    ),
    "reducescatter sum": (
        lambda x, rank: hvd.grouped_reducescatter([x], op=hvd.Sum, postscale_factor=2)[0],
        lambda xs, rank: 2 * sum(xs).tensor_split(3)[rank],
        3,
    ),
}


@pytest.mark.parametrize("case", GRADIENTS)
def test_gradients_follow_horovods_rules(trio, case):
    @trio.run
    def _(rank, size):
        collective, reference, factor = GRADIENTS[case]

        def loss(result, rank):
            return (result.sin() * sample(100 + rank, *result.shape)).sum()

        inputs = [sample(seed, 7, 2).requires_grad_() for seed in range(size)]
        total = sum(loss(reference(inputs, each), each) for each in range(size))
        expected = torch.autograd.grad(total, inputs, materialize_grads=True)[rank]
        result = collective(inputs[rank], rank)
        torch.testing.assert_close(result, reference(inputs, rank))
        torch.testing.assert_close(
            torch.autograd.grad(loss(result, rank), inputs[rank])[0], factor * expected
        )


def test_broadcast_parameters(trio):
    def network(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
        model[2].weight = model[0].weight
        model(torch.randn(5, 3))
        return model

    @trio.run
    def _(rank, size):
        model = network(rank)
        hvd.broadcast_parameters(model.state_dict(), 2, prefix="net")
        same(model.state_dict(), network(2).state_dict())
        for give in (torch.nn.Module.named_parameters, torch.nn.Module.parameters):
            model = network(rank)
            hvd.broadcast_parameters(give(model), root_rank=1)
            same(list(model.parameters()), list(network(1).parameters()))
        with pytest.raises(hvd.MismatchError, match="'extra' is missing on rank 0 and rank 2"):
            hvd.broadcast_parameters({"extra": torch.ones(1)} if rank == 1 else {}, 0)
        with pytest.raises(hvd.MismatchError, match=r"weight.*shape"):
            hvd.broadcast_parameters({"weight": torch.ones(rank)}, 0)
        with pytest.raises(ValueError, match="not a tensor"):
            hvd.broadcast_parameters({"epoch": 3}, 0)


def test_forked_data_loader_workers(trio):
    @trio.run
    def _(rank, size):
        def collate(items):
            return torch.tensor(items) + 3.0 * hvd.rank()

        for _ in range(2):
            pending = hvd.allreduce_async(torch.ones(1_000_000), op=hvd.Sum)
            loader = torch.utils.data.DataLoader(
                range(12), 2, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
            )
            same(torch.cat([hvd.allreduce(batch) for batch in loader]), torch.arange(12.0) + 3)
            assert (hvd.synchronize(pending) == size).all()
