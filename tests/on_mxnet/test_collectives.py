"""The collectives on mx.nd and mx.np arrays, against NumPy."""

import inspect

import mxnet as mx
import numpy as np
import pytest

import engine.mxnet as hvd
from on_mxnet.networks import IS_2, array, batch, network
from support import reference
from support.reference import assert_same, sample

DTYPES = ["float32", "float64", "float16", "uint8", "int8", "int32", "int64"]
FAMILIES = pytest.mark.parametrize("family", ["nd", "np"])


def make(family, values):
    with mx.np_shape(True):
        return getattr(mx, family).array(values, dtype=values.dtype)


def check(family, result, expected):
    assert type(result) is (mx.np.ndarray if family == "np" else mx.nd.NDArray)
    with mx.np_shape(True):
        assert_same(result.asnumpy(), expected)


@FAMILIES
def test_allreduce(trio, family):
    @trio.run
    def _(rank, size):
        for dtype in DTYPES + ["bool"] * (family == "np"):
            for op in reference.ops_for(np.dtype(dtype)):
                values = [sample(each, (3, 50), dtype) for each in range(size)]
                own, expected = make(family, values[rank]), reference.reduce(values, op)
                check(family, hvd.allreduce(own, op=op), expected)
                check(family, own, values[rank])
                assert hvd.allreduce_(own, op=op, name="x") is own
                check(family, own, expected)


@FAMILIES
def test_groups_scales_and_the_other_collectives(trio, family):
    @trio.run
    def _(rank, size):
        values = [[sample(each, (7, 2), dtype) for each in range(size)] for dtype in ("float32", "int32")]
        own = [make(family, each[rank]) for each in values]
        scales = {"prescale_factor": 0.5, "postscale_factor": 0.25}
        reduced = [reference.reduce(each, hvd.Average, 0.5, 0.25) for each in values]
        shares = [np.array_split(each, size)[rank] for each in reduced]
        for results, expected in [
            (hvd.grouped_allreduce(own, **scales), reduced),
            (hvd.grouped_allreduce_([each.copy() for each in own], **scales), reduced),
            (hvd.grouped_reducescatter(own, **scales), shares),
            ([hvd.reducescatter(each, **scales) for each in own], shares),
            (hvd.grouped_allgather(own), [np.concatenate(each) for each in values]),
            ([hvd.broadcast(each, 2) for each in own], [each[2] for each in values]),
            ([hvd.broadcast_(each.copy(), 1) for each in own], [each[1] for each in values]),
        ]:
            for result, value in zip(results, expected, strict=True):
                check(family, result, value)
        floats = values[0]
        uneven = np.concatenate([each[: i + 1] for i, each in enumerate(floats)])
        check(family, hvd.allgather(own[0][: rank + 1]), uneven)
        check(family, hvd.alltoall(own[0][:3]), np.stack([each[rank] for each in floats]))
        for splits in ([1, 2, 4], make(family, np.array([1, 2, 4], np.int32))):
            received, rows = hvd.alltoall(own[0], splits)
            check(family, received, np.concatenate([np.split(each, [1, 3])[rank] for each in floats]))
            check(family, rows, np.full(3, [1, 2, 4][rank], np.int32))
        assert hvd.grouped_allreduce([]) == hvd.grouped_allreduce_([]) == []
        assert hvd.allgather_object(rank) == [0, 1, 2]
        assert hvd.broadcast_object({"a": own[1]} if rank else None, 1)["a"].shape == (7, 2)


def test_scalars_and_empty_arrays(pair):
    @pair.run
    def _(rank, size):
        assert float(hvd.allreduce(mx.np.array(rank + 1.0))) == 1.5
        nothing, rows = (make("np", np.ones((count, 3), np.float32)) for count in (0, 2 * rank))
        assert hvd.allreduce(nothing).shape == hvd.allgather(nothing).shape == (0, 3)
        check("np", hvd.allgather(rows), np.ones((2, 3), np.float32))
        assert hvd.reducescatter(mx.np.ones((1, 3))).shape == (1 - rank, 3)
        with pytest.raises(ValueError, match="no first dimension"):
            hvd.reducescatter(mx.np.array(1.0))


def test_bfloat16(pair):
    @pair.run
    def _(rank, size):
        bfloat16 = np.dtype([("bfloat16", np.uint16)])
        own = mx.nd.amp_cast(mx.nd.full((2, 3), rank + 1.0), dtype=bfloat16)
        for result, expected in ((hvd.allreduce(own), [1.5] * 2), (hvd.allgather(own), [1, 1, 2, 2])):
            assert mx.nd.amp_cast(result, dtype="float32").asnumpy()[:, 0].tolist() == expected


def test_views_of_one_array_in_a_group(pair):
    @pair.run
    def _(rank, size):
        whole = mx.nd.arange(6) + rank
        hvd.grouped_allreduce_([whole[:2], whole[2:4], whole[:2]], op=hvd.Sum)
        assert whole.asnumpy().tolist() == [1, 3, 5, 7, 4 + rank, 5 + rank]


def test_arrays_in_onednns_own_layout(pair):
    @pair.run
    def _(rank, size):
        assert {"MKLDNN", "ONEDNN"} & {name for name, each in mx.runtime.Features().items() if each.enabled}
        images = [mx.nd.array(sample(each, (2, 32, 9, 9))) for each in range(size)]
        kernels = [sample(each + 5, (32, 32, 3, 3)) for each in range(size)]

        def convolved(which, kernel=None):
            kernel = mx.nd.array(kernels[0]) if kernel is None else kernel
            return mx.nd.Convolution(images[which], kernel, kernel=(3, 3), num_filter=32, no_bias=True)

        values = [convolved(each).asnumpy() for each in range(size)]
        mean = reference.reduce(values, hvd.Average)
        check("nd", hvd.allreduce(convolved(rank)), mean)
        check("nd", hvd.allreduce_(convolved(rank)), mean)
        check("nd", hvd.grouped_allreduce_([convolved(rank), convolved(rank)])[1], mean)
        check("nd", hvd.allreduce_(convolved(rank) if rank else mx.nd.array(values[0])), mean)
        check("nd", hvd.broadcast_(convolved(rank), 1), values[1])
        check("nd", hvd.allgather(convolved(rank)), np.concatenate(values))
        check("nd", hvd.reducescatter(convolved(rank)), mean[rank : rank + 1])
        kernel = mx.nd.array(kernels[rank])
        convolved(0, kernel)  # inference leaves the weights in such a layout too
        check("nd", convolved(0, hvd.broadcast_(kernel, 0)), values[0])


def test_results_are_not_part_of_the_graph(pair):
    @pair.run
    def _(rank, size):
        x = array([rank + 1.0])
        x.attach_grad()
        with mx.autograd.record():
            y = x * hvd.allreduce(x)
        y.backward()
        assert x.grad.asnumpy().tolist() == [1.5]


def test_a_collective_inside_a_hybridized_block_is_refused(pair):
    @pair.run
    def _(rank, size):
        net = network(0)
        net.add(mx.gluon.nn.HybridLambda(lambda *arguments: hvd.allreduce(arguments[-1])))
        net.hybridize()
        with pytest.raises(ValueError if IS_2 else TypeError, match="hybridized" if IS_2 else "not Symbol"):
            net(batch(0, [rank]))


def test_process_sets(trio):
    @trio.run
    def _(rank, size):
        ends = hvd.add_process_set([0, 2])
        own = mx.nd.array([rank])
        if rank == 1:
            with pytest.raises(ValueError, match="not a member"):
                hvd.allreduce(own, process_set=ends)
        else:
            assert hvd.allreduce(own, op=hvd.Sum, process_set=ends).asscalar() == 2
            assert hvd.broadcast(own, 2, process_set=ends).asscalar() == 2
            assert hvd.allgather(own, process_set=ends).asnumpy().tolist() == [0, 2]
        assert hvd.remove_process_set(ends)


def test_bad_arguments(pair):
    @pair.run
    def _(rank, size):
        own = mx.nd.ones((2, 2))
        for error, words, call in [
            (TypeError, "not ndarray", lambda: hvd.allreduce(np.ones(2))),
            (TypeError, "not list", lambda: hvd.allreduce_([own])),
            (TypeError, "a sequence", lambda: hvd.grouped_allreduce(own)),
            (ValueError, "'row_sparse'", lambda: hvd.allreduce(own.tostype("row_sparse"))),
            (ValueError, "'csr'", lambda: hvd.broadcast_(own.tostype("csr"), 0)),
            (ValueError, "'csr'", lambda: hvd.allgather(own.tostype("csr"))),
            (ValueError, "priority", lambda: hvd.allreduce(own, priority=0.5)),
            (ValueError, "root_rank is 2", lambda: hvd.broadcast(own, 2)),
            (ValueError, "Adasum", lambda: hvd.reducescatter(own, op=hvd.Adasum)),
            (ValueError, "add up to 3", lambda: hvd.alltoall(own, [1, 2])),
        ]:
            with pytest.raises(error, match=words):
                call()
        with pytest.warns(DeprecationWarning):
            assert hvd.allreduce(own, False).sum().asscalar() == 8


@pytest.mark.parametrize(
    ("name", "parameters"),
    {
        "allreduce allreduce_": "tensor average name priority prescale_factor postscale_factor "
        "process_set op",
        "grouped_allreduce grouped_allreduce_": "tensors average name priority prescale_factor "
        "postscale_factor process_set op",
        "allgather": "tensor name priority process_set",
        "grouped_allgather": "tensors name priority process_set",
        "broadcast broadcast_": "tensor root_rank name priority process_set",
        "alltoall": "tensor splits name priority process_set",
        "reducescatter": "tensor op name priority process_set prescale_factor postscale_factor",
        "grouped_reducescatter": "tensors op name priority process_set prescale_factor postscale_factor",
        "broadcast_parameters": "params root_rank prefix process_set",
        "DistributedOptimizer": "optimizer gradient_predivide_factor num_groups process_set",
        "DistributedTrainer": "params optimizer optimizer_params compression gradient_predivide_factor "
        "prefix num_groups process_set",
    }.items(),
)
def test_arguments_are_in_horovods_order(name, parameters):
    for each in name.split():
        own = inspect.signature(getattr(hvd, each)).parameters.values()
        assert [each.name for each in own if each.kind != each.KEYWORD_ONLY] == parameters.split()
