"""Every collective, dtype and layout against one process, on every back end."""

import os

import numpy as np
import pytest

import engine
from engine.core.tensors._arrays import NUMPY_ARRAYS
from engine.training.adapter import calls
from support import reference
from support.backends import job_on
from support.gpu import arrays as gpu_arrays
from support.reference import DTYPES, FLOATS, assert_same, ops_for, reduce, sample

SHAPES = [(), (0,), (3, 0, 2), (1,), (7, 5), (13, 161)]
TINY = {"ENGINE_CHUNK_BYTES": 320, "ENGINE_CACHE_CAPACITY": 3}  # so that small tensors reach the edge cases
SMALL = {"ENGINE_CHUNK_BYTES": 6000, "ENGINE_CACHE_CAPACITY": 3}
WINDOWS = {"ENGINE_CHUNK_BYTES": 30_000}
DIRECT = {"ENGINE_SINGLE_COPY": 1, "ENGINE_NON_TEMPORAL": 1}
EXACT = {"ENGINE_DETERMINISTIC": 1}
A_CORE_EACH = {"TESTS_CORES": 8}  # as on most real hosts
JOBS = {
    "shm-1": ("shm", 1, {}),
    "shm-2": ("shm", 2, {}),
    "shm-2-tiny": ("shm", 2, TINY),
    "shm-3-tiny": ("shm", 3, TINY | {"ENGINE_SIMD": "baseline"}),
    "shm-2-direct": ("shm", 2, DIRECT),
    "shm-4": ("shm", 4, {}),
    "shm-3-cores": ("shm", 3, A_CORE_EACH),
    "shm-8-cores": ("shm", 8, A_CORE_EACH),
    "shm-3-small-direct": ("shm", 3, SMALL | DIRECT),
    "shm-8": ("shm", 8, {}),
    "gloo-2": ("gloo", 2, {}),
    "gloo-4": ("gloo", 4, {}),
    "tls-3-small-exact": ("tls", 3, SMALL | EXACT),
    "openmpi-2": ("openmpi", 2, {}),
    "openmpi-3-small": ("openmpi", 3, SMALL),
    "mpich-3": ("mpich", 3, {}),
    "gloo-2x2": ("gloo", "aabb", DIRECT),
    "gloo-uneven-cores": ("gloo", "abaab", A_CORE_EACH),
    "gloo-uneven-small": ("gloo", "abacb", SMALL),
    "mpich-uneven-exact": ("mpich", "aab", EXACT),
    "openmpi-2x2-small": ("openmpi", "abba", SMALL),
    "nccl-1": ("nccl", 1, {}),
    "nccl-2": ("nccl", 2, {}),
    "nccl-2-small-exact": ("nccl", 2, WINDOWS | EXACT),
    "nccl-3-hosts-small": ("nccl", 3, WINDOWS | {"each": lambda rank: {"NCCL_HOSTID": rank}}),
    "rccl-3-small": ("rccl", 3, WINDOWS),
    "ipc-3-small": ("ipc", 3, WINDOWS),
    "staged-2-small": ("staged", 2, WINDOWS),
}
# `make test` leaves these out, since others are much like them.
EXTENDED = {"shm-4", "shm-8-cores", "gloo-4", "gloo-uneven-cores", "openmpi-2", "mpich-3"}
EXTENDED |= {"nccl-1", "nccl-2-small-exact"}


@pytest.fixture(
    scope="module",
    params=[pytest.param(each, marks=[pytest.mark.extended] * (each in EXTENDED)) for each in JOBS],
)
def job(request):
    backend, ranks, variables = JOBS[request.param]
    with job_on(backend, ranks, **variables) as job:
        yield job


def large(length):
    """Where chunks are small, a tensor has many of them at a fraction of the length."""
    return length // 12 | 1 if "ENGINE_CHUNK_BYTES" in os.environ else length


def relaid(array, style):
    """The same values by index, in another layout."""
    if style % 5 == 0:
        return array.copy()
    if style % 5 == 1:
        return np.array(array, order="F")
    if style % 5 == 2:
        return np.flip(np.flip(array).copy())
    if style % 5 == 3:
        result = np.zeros([2 * length + 1 for length in array.shape], array.dtype)[
            (slice(1, None, 2),) * array.ndim
        ]
    else:  # not aligned
        result = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    result[...] = array
    return result


def test_allreduce(job):
    @job.run
    def _(rank, size):
        for dtype in DTYPES:
            for op in ops_for(dtype):
                for shape in SHAPES:
                    arrays = [sample(seed, shape, dtype) for seed in range(size)]
                    own, expected = arrays[rank].copy(), reduce(arrays, op)
                    assert_same(engine.allreduce(own, op=op, name="x"), expected)
                    assert_same(own, arrays[rank])
                    assert engine.allreduce_(own, op=op, name="x") is own  # this one hits the cache
                    assert_same(own, expected)


def test_dense_layouts_give_the_result_by_index_whether_or_not_the_ranks_share_one(job):
    @job.run
    def _(rank, size):
        orders = [(0, 1, 2), (0, 2, 1), (2, 0, 1), (2, 1, 0)]
        for side in (3, 21):  # a cube hides a wrong order from every check of shapes
            arrays = [sample(seed, (side,) * 3) for seed in range(size)]
            # One name goes from a shared layout to another, to a mixture and back, and is cached in each.
            for shared, last in [(1, 1), (2, 2), (2, 0), (3, 1), (1, 1)]:
                order = orders[last if rank == size - 1 else shared]
                for _ in range(2):
                    own = arrays[rank].transpose(order).copy().transpose(np.argsort(order))
                    other = own.copy(order="K")
                    assert_same(engine.allreduce_(own, op=engine.Sum, name="x"), reduce(arrays, engine.Sum))
                    assert_same(engine.broadcast_(other, size - 1, name="x"), arrays[-1])


def test_scale_factors(job):
    @job.run
    def _(rank, size):
        for dtype in [*FLOATS, np.dtype(np.int32)]:
            arrays = [(9 * sample(seed, (16, 70))).astype(dtype) for seed in range(size)]
            for op in (engine.Average, engine.Sum, engine.Max):
                prescale = 0.375 if reference.IN_ANY_ORDER else 0.3
                expected = reduce(arrays, op, prescale, -2.5)
                scales = {"op": op, "prescale_factor": prescale, "postscale_factor": -2.5}
                assert_same(engine.allreduce(arrays[rank], **scales), expected)
                assert_same(
                    engine.reducescatter(arrays[rank], **scales), np.array_split(expected, size)[rank]
                )


def test_averages_neither_overflow_nor_round_down(job):
    @job.run
    def _(rank, size):
        for length in (1, large(50_000)):
            for value, dtype in [
                (60000, "float16"),
                (-(2.0**127), "bfloat16"),
                (1.5 * 2.0**127, "float32"),
                (1.5 * 2.0**1023, "float64"),
                (2.0**127 * (1 - 1.5j), "complex64"),
                (127, "int8"),
                (2**63 - 1, "int64"),
                (2**64 - 1, "uint64"),
            ]:
                assert_same(engine.allreduce(np.full(length, value, dtype)), np.full(length, value, dtype))
        sums = np.array([size + 1, -size - 1, 5 * size - 1]) * (rank == 0)
        assert engine.allreduce(sums).tolist() == ([1, -1, 4] if size > 1 else [2, -2, 4])


def test_sums_that_round_are_close_and_the_same_on_all_ranks(job):
    def check(rank, size):
        results = []
        for dtype, tolerance in (("float32", 1e-5), ("float64", 1e-13), ("float16", 4e-3)):
            for length in (1, 3, large(10_001), large(300_001)):
                arrays = [
                    np.random.default_rng(seed).standard_normal(length).astype(dtype) for seed in range(size)
                ]
                results.append(engine.allreduce(arrays[rank], prescale_factor=0.3))
                np.testing.assert_allclose(results[-1], reduce(arrays, engine.Average, 0.3), atol=tolerance)
        return b"".join(each.tobytes() for each in results)

    assert len(set(job.run(check))) == 1


def test_half_types_accumulate_in_float32(job):
    @job.run
    def _(rank, size):
        for dtype, large in ((FLOATS[0], 2048), (FLOATS[1], 256)):  # too large to add 1 to
            value = large if rank == 0 else -large if rank == size - 1 else 1
            total = engine.allreduce(np.full(20_000, value, dtype), op=engine.Sum)
            assert_same(total, np.full(20_000, size - 2 if size > 1 else large, dtype))


def test_adasum(job):
    def check(rank, size):
        shapes = [(), (0,), (3,), (7, 5), (size,), (13, large(1601))]
        results = []
        for dtype, tolerance in zip(FLOATS, (2e-3, 2e-2, 1e-5, 1e-12), strict=True):
            random = np.random.default_rng(0)
            members = [list((random.standard_normal((size, *shape)) + 1).astype(dtype)) for shape in shapes]
            members[2][-1] *= 0
            own = [np.array(each[rank], order="F" if rank % 2 else "C") for each in members]
            results += engine.grouped_allreduce(
                own, op=engine.Adasum, prescale_factor=2, postscale_factor=-0.25
            )
            for result, each in zip(results[-len(shapes) :], members, strict=True):
                expected = -0.5 * reference.adasum(each)
                np.testing.assert_allclose(result.astype(float), expected, rtol=tolerance, atol=tolerance)
        for _ in range(2):  # the second time it is cached, and small enough to ride with its announcement
            orthogonal = np.eye(size)[rank].copy()
            assert engine.allreduce_(orthogonal, op=engine.Adasum, name="a").tolist() == [1] * size
        assert engine.allreduce(np.full(2, 3.0), op=engine.Adasum).tolist() == [3, 3]
        members = list(np.random.default_rng(1).standard_normal((size, 40)) + 1)
        for scale in (2.0**-1000, 1e-200, 1e135, 1e200, 2.0**1015):  # the squares of most do not fit float64
            result = engine.allreduce(members[rank] * scale, op=engine.Adasum)
            np.testing.assert_allclose(result / scale, reference.adasum(members), rtol=1e-12, atol=1e-12)
        if rank == 0:
            assert engine.allreduce(np.arange(5.0), op=engine.Adasum).tolist() == [0, 1, 2, 3, 4]
        engine.join()
        return b"".join(each.tobytes() for each in results)

    assert len(set(job.run(check))) == 1


def test_tensors_of_many_chunks(job):
    @job.run
    def _(rank, size):
        for length in (4096, 4097, *map(large, (32767, 32768, 32769, 700_001))):
            arrays = [sample(seed, length) for seed in range(size)]
            own, total = arrays[rank], reduce(arrays, engine.Sum)
            assert_same(engine.allreduce(own, op=engine.Sum), total)
            assert_same(engine.allreduce_(own.copy(), op=engine.Sum), total)
            assert_same(engine.reducescatter(own, op=engine.Sum), np.array_split(total, size)[rank])
            assert_same(engine.broadcast(own, size - 1), arrays[-1])
            assert_same(engine.allgather(own), np.concatenate(arrays))
            received, _ = engine.alltoall(own, [len(part) for part in np.array_split(own, size)])
            assert_same(received, np.concatenate([np.array_split(each, size)[rank] for each in arrays]))


def test_broadcast(job):
    @job.run
    def _(rank, size):
        for number, dtype in enumerate(DTYPES):
            for shape in SHAPES:
                root, own = number % size, sample(rank, shape, dtype)
                assert_same(engine.broadcast(own, root), sample(root, shape, dtype))
                assert_same(own, sample(rank, shape, dtype))
                assert engine.broadcast_(own, root, name="b") is own
                assert_same(own, sample(root, shape, dtype))


def test_a_long_broadcast_from_each_root(job):
    """Between hosts it goes along a chain."""

    @job.run
    def _(rank, size):
        for root in range(size):
            arrays = [np.arange(size * 35_001, dtype=np.int32) + each for each in (rank, root)]
            assert_same(engine.broadcast_(arrays[0], root), arrays[1])


def test_allgather_with_uneven_rows(job):
    @job.run
    def _(rank, size):
        for number, dtype in enumerate(DTYPES):
            for trailing in [(), (0,), (3, 11)]:
                for rows in ([0] * size, [(number + 7 * each) % 5 * 9 for each in range(size)]):
                    arrays = [sample(seed, (count, *trailing), dtype) for seed, count in enumerate(rows)]
                    assert_same(engine.allgather(arrays[rank], name="g"), np.concatenate(arrays))


def test_alltoall(job):
    @job.run
    def _(rank, size):
        for number, dtype in enumerate(DTYPES):
            for most in (1, 3, 40):
                splits = np.random.default_rng(number).integers(0, most, (size, size))
                arrays = [sample(seed, (splits[seed].sum(), 3), dtype) for seed in range(size)]
                parts = [
                    np.split(array, np.cumsum(own)[:-1])[rank]
                    for array, own in zip(arrays, splits, strict=True)
                ]
                result, received = engine.alltoall(arrays[rank], splits[rank], name="t")
                assert_same(result, np.concatenate(parts))
                assert_same(received, splits[:, rank].astype(np.int32))
        own = np.arange(size) + 10 * rank
        assert engine.alltoall(own).tolist() == [10 * each + rank for each in range(size)]
        assert engine.synchronize(engine.alltoall_async(own))[1].tolist() == [1] * size


def test_reducescatter(job):
    @job.run
    def _(rank, size):
        for dtype in DTYPES:
            for op in ops_for(dtype):
                for shape in SHAPES[1:]:
                    arrays = [sample(seed, shape, dtype) for seed in range(size)]
                    expected = np.array_split(reduce(arrays, op), size)[rank]
                    assert_same(engine.reducescatter(arrays[rank], op=op), expected)


def test_fused_reducescatters_whose_shares_differ_by_many_chunks(job):
    @job.run
    def _(rank, size):
        def arrays(seed):
            whole = [sample(seed, shape, "float32") for shape in [(1, 900), (3, 70), (0, 4), (5, 602)]]
            return [*whole[:-1], whole[-1][:, ::2]]

        totals = [reduce(each, engine.Sum) for each in zip(*map(arrays, range(size)), strict=True)]
        results = engine.grouped_reducescatter(arrays(rank), op=engine.Sum)
        for result, total in zip(results, totals, strict=True):
            assert_same(result, np.array_split(total, size)[rank])


def test_fused_tensors_that_are_long_short_and_strided_in_turn(job):
    """Over TCP a long run is sent from where it lies, and each rank has its own layouts."""

    @job.run
    def _(rank, size):
        lengths = [size * large(each) for each in (30_000, 3, 17_000, 50, 50, 90_000, 16_384, 7)]
        members = [[sample((i, seed), each) for seed in range(size)] for i, each in enumerate(lengths)]
        totals = [reduce(each, engine.Max) for each in members]

        def given():
            return [
                np.repeat(each[rank], 2)[::2] if (i + rank) % 3 == 0 else each[rank].copy()
                for i, each in enumerate(members)
            ]

        for result, total in zip(engine.grouped_allreduce_(given(), op=engine.Max), totals, strict=True):
            assert_same(result, total)
        for result, total in zip(engine.grouped_reducescatter(given(), op=engine.Max), totals, strict=True):
            assert_same(result, np.split(total, size)[rank])
        for result, each in zip(engine.grouped_allgather(given()), members, strict=True):
            assert_same(result, np.concatenate(each))
        handles = [engine.broadcast_async_(each, 0, name=f"fused {i}") for i, each in enumerate(given())]
        for handle, each in zip(handles, members, strict=True):
            assert_same(engine.synchronize(handle), each[0])


def test_groups_of_mixed_dtypes_and_layouts(job):
    @job.run
    def _(rank, size):
        kinds = [((size * (i % 4), 3, 1 + 11 * (i % 3)), DTYPES[i % 15 if i < 15 else 11]) for i in range(30)]
        members = [[sample((i, seed), *kind) for seed in range(size)] for i, kind in enumerate(kinds)]
        totals = [reduce(each, engine.Sum) for each in members]
        roots = [each[-1] for each in members]
        swapped = [np.concatenate([np.split(array, size)[rank] for array in each]) for each in members]

        def check(call, expected, *arguments, **keywords):
            own = [
                relaid(each[rank], rank + i) if each[rank].size else each[rank]
                for i, each in enumerate(members)
            ]
            results = getattr(engine, call)(own, *arguments, **keywords)
            results = engine.synchronize(results) if "async" in call else results
            if call == "grouped_alltoall_async":
                results = [result for result, _ in results]
            for given, result, wanted in zip(own, results, expected, strict=True):
                assert_same(result, wanted)
                assert (result is given) == call.endswith("_")

        for form in ("", "_", "_async", "_async_"):
            check(f"grouped_allreduce{form}", totals, op=engine.Sum, name="group")
            check(f"grouped_broadcast{form}", roots, size - 1)
        for form in ("", "_async"):
            check(f"grouped_allgather{form}", [np.concatenate(each) for each in members])
            check(
                f"grouped_reducescatter{form}", [np.split(each, size)[rank] for each in totals], op=engine.Sum
            )
            check(f"grouped_alltoall{form}", swapped)
        assert engine.grouped_allreduce([]) == []


def test_ranks_may_differ_in_layout(job):
    @job.run
    def _(rank, size):
        for shape in [(size, 2, 3), (2 * size, 7, 3, 5), (150 * size, 7), (size, 37, 1, large(509))]:
            for dtype in ("uint8", "float16", "float32", "float64", "complex128"):
                arrays = [sample(seed, shape, dtype) for seed in range(size)]
                total = np.sum(arrays, 0, np.uint8) if dtype == "uint8" else reduce(arrays, engine.Sum)
                for style in range(5):
                    own = relaid(arrays[rank], style + rank)
                    assert_same(engine.allreduce(own, op=engine.Sum), total)
                    assert_same(engine.reducescatter(own, op=engine.Sum), np.split(total, size)[rank])
                    assert_same(engine.allgather(own), np.concatenate(arrays))
                    assert_same(engine.allreduce_(own, op=engine.Sum), total)
                    assert_same(engine.broadcast_(relaid(arrays[rank], style + rank), 0), arrays[0])


def test_in_place_on_a_slice_leaves_the_rest(job):
    @job.run
    def _(rank, size):
        whole, expected = np.ones((9, 40)), np.ones((9, 40))
        engine.allreduce_(whole[1::3, 5:30:2], op=engine.Sum)
        expected[1::3, 5:30:2] = size
        assert_same(whole, expected)
        repeated = np.broadcast_to(np.arange(3.0), (50, 3))
        assert_same(engine.allreduce(repeated, op=engine.Sum), size * repeated)


def test_objects(job):
    @job.run
    def _(rank, size):
        root = size - 1
        received = engine.broadcast_object({"scale": lambda x: x * rank} if rank == root else None, root)
        assert received["scale"](3) == 3 * root
        assert engine.broadcast_object(rank, name="named") == 0
        assert engine.allgather_object("x" * 1000 * rank) == ["x" * 1000 * each for each in range(size)]


def test_join(job):
    @job.run
    def _(rank, size):
        for length in (1, large(100_000)) * 2:  # cold, then with a warm cache
            for step in range(rank):
                total = engine.allreduce(
                    np.full(length, size, np.float32), name=f"join {length}" if step % 2 else None
                )
                assert_same(total, np.full(length, size - 1 - step, np.float32))
            assert engine.join() == size - 1
            assert engine.allreduce(np.ones(1), op=engine.Sum) == size


def test_reduce_gather_and_scatter(job):
    @job.run
    def _(rank, size):
        root = size - 1
        for dtype in (np.float32, np.int16, reference.DTYPES[-1]):
            for shape in [(0, 2), (7, 5), (1300, 3)]:
                arrays = [sample(seed, shape, dtype) for seed in range(size)]
                own = relaid(arrays[rank], rank + 1)
                reduced = engine.reduce(own, root, op=engine.Sum)
                gathered = engine.synchronize(engine.gather_async(own[rank:], root, name="rows"))
                if rank == root:
                    assert_same(reduced, reduce(arrays, engine.Sum))
                    assert_same(gathered, np.concatenate([each[seed:] for seed, each in enumerate(arrays)]))
                else:
                    assert reduced is None and gathered is None
                assert_same(own, arrays[rank])
                parts = np.array_split(arrays[root], size)
                given = own if rank == root else own[:1]
                assert_same(engine.scatter(given, root, list(map(len, parts))), parts[rank])


def test_reduce_of_many_chunks_to_each_root(job):
    @job.run
    def _(rank, size):
        for root in {0, size // 2}:
            dtype = (np.float32, np.float16)[root % 2]
            arrays = [sample(seed, (large(300_001),), dtype) for seed in range(size)]
            result = engine.reduce(arrays[rank], root)
            assert (result is None) == (rank != root)
            if rank == root:
                assert_same(result, reduce(arrays, engine.Average))


def test_each_tensor_is_reduced_to_its_owner_and_broadcast_from_it(job):
    """The first owners are even. Then one has nearly all, which takes a rooted collective for each."""

    @job.run
    def _(rank, size):
        lengths = [0, 1, 7, 1300, 33, large(90_001), 5, 2100, 3]
        dtypes = [np.float32, np.float16, np.float32, np.int16, np.float16, np.float32, *FLOATS[-3:]]
        in_turn = [index % size for index in range(len(lengths))]
        for owners, longest in [(in_turn, 1), (in_turn[::-1], 3), ([size - 1] * len(lengths), 1)]:
            shapes = [(length * longest, 2) for length in lengths]
            inputs = [
                [sample(seed, *each) for seed in range(size)] for each in zip(shapes, dtypes, strict=True)
            ]
            means = [reduce(each, engine.Average) for each in inputs]
            arrays = [relaid(each[rank], rank + index) for index, each in enumerate(inputs)]
            by_owner("reduce_to_owners", arrays, owners, engine.Average, 1, 1)
            for array, mean, given, owner in zip(arrays, means, inputs, owners, strict=True):
                assert_same(array, mean if owner == rank else given[rank])
            by_owner("broadcast_from_owners", arrays, owners)
            for array, mean in zip(arrays, means, strict=True):
                assert_same(array, mean)


def by_owner(call, arrays, owners, *arguments):
    sent = [gpu_arrays.asarray(each) for each in arrays] if "TESTS_ON_GPU" in os.environ else arrays
    flags = calls.GROUPED | calls.IN_PLACE
    getattr(calls, call)(NUMPY_ARRAYS, flags, sent, "by owner", engine.global_process_set, owners, *arguments)
    for array, result in zip(arrays, sent, strict=True):
        array[...] = result if result is array else result.get()


def test_messages_round_a_ring(job):
    """Every rank sends before it receives, and takes the tags in the other order."""

    @job.run
    def _(rank, size):
        if size == 1:
            with pytest.raises(ValueError, match="cannot exchange a message with rank 0"):
                engine.send(np.ones(1), 0)
            return
        ahead, behind = (rank + 1) % size, (rank - 1) % size
        shapes = [(1,), (0, 3), (7, 5), (large(400_000),)]
        sends = [
            engine.send_async(relaid(sample(10 * rank + tag, shape), tag + 1), ahead, tag)
            for tag in (0, 1)
            for shape in shapes
        ]
        for tag in (1, 0):
            assert engine.probe(tag) == behind
            for shape in shapes:
                received = engine.recv_(relaid(np.zeros(shape, np.float32), 3), behind, tag)
                assert_same(received, sample(10 * behind + tag, shape))
        for handle in sends:
            engine.synchronize(handle)
