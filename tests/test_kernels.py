import ml_dtypes
import numpy as np
import pytest

from engine import Average, Max, Min, Product, Sum
from engine.core.execution._kernels import LEVELS, run_kernel
from support.reference import DTYPES, FLOATS, INTEGERS, assert_same, ops_for, reduce, sample


def run(level, arrays, op, prescale=1.0, postscale=1.0):
    sources = [bytearray(array.tobytes()) for array in arrays]
    return np.frombuffer(
        run_kernel(level, arrays[0].dtype.name, op, prescale, postscale, sources), arrays[0].dtype
    )


def halved(dtype):
    """A length at which two sources go by halves, and leave a line and a few elements over."""
    return (16384 + 64) // dtype.itemsize + 3


def any_bits(seed, length, dtype):
    """NaNs, infinities and subnormal numbers too."""
    return np.frombuffer(np.random.default_rng(seed).bytes(length * dtype.itemsize), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_portable_kernel_matches_numpy(dtype):
    for op in ops_for(dtype):
        for count in (1, 2, 3, 8):
            arrays = [sample(seed, 301, dtype) for seed in range(count)]
            assert_same(run("portable", arrays, op), reduce(arrays, op))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_portable_kernel_scales(dtype):
    arrays = [sample(seed, 301, dtype if dtype in FLOATS else "int8").astype(dtype) for seed in range(3)]
    if dtype.kind == "u":
        arrays = [array % 100 for array in arrays]
    for op in ops_for(dtype):
        assert_same(run("portable", arrays, op, 0.3, 1.7), reduce(arrays, op, 0.3, 1.7))


@pytest.mark.parametrize("level", LEVELS[1:])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_vector_kernel_matches_portable(level, dtype):
    shapes = [(1, 67), (2, 0), (2, 1), (2, 63), (2, 4099), (2, halved(dtype)), (3, 1031), (4, 64), (8, 129)]
    for op in ops_for(dtype):
        for scales in [(1, 1)] if dtype == np.dtype(bool) else [(1, 1), (0.3, 1), (1, -1.7)]:
            for count, length in shapes:
                for make in (sample, any_bits):
                    arrays = [make(seed, length, dtype) for seed in range(count)]
                    assert_same(run(level, arrays, op, *scales), run("portable", arrays, op, *scales))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_every_half_value_rounds_correctly(level, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    for other in (every, np.roll(every, 1), any_bits(0, 2**16, dtype)):
        for op in (Average, Sum, Product, Min, Max):
            assert_same(run(level, [every, other], op), reduce([every, other], op))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_refill_replaces_the_source_once_it_is_read(level, dtype):
    for length in (203, halved(dtype)):
        first, second, following = (sample(seed, length, dtype) for seed in range(3))
        sources = [bytearray(first.tobytes()), bytearray(second.tobytes())]
        total = run_kernel(level, dtype.name, Sum, 1, 1, sources, following.tobytes())
        assert_same(np.frombuffer(total, dtype), reduce([first, second], Sum))
        assert sources == [first.tobytes(), following.tobytes()]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_an_average_is_finite_where_its_sum_is_not(level, dtype):
    limits = ml_dtypes.finfo(dtype)
    values = np.resize(np.array([limits.max, 1, limits.smallest_subnormal, -limits.max, np.inf], dtype), 203)
    for count in (2, 4):
        assert_same(run(level, [values] * count, Average), values)
    arrays = [values, values, -values]
    assert_same(run(level, arrays, Average)[:4], (values[:4].astype(np.float64) / 3).astype(dtype))

    sources, following = [bytearray(values.tobytes()) for _ in range(2)], sample(0, 203, dtype).tobytes()
    assert run_kernel(level, dtype.name, Average, 1, 1, sources, following) == values.tobytes()
    assert sources[1] == following


def test_scaling_keeps_the_low_bits_of_large_integers():
    values = np.array([2**60 + 2, -(2**60) - 2])
    assert run("portable", [values], Sum, 0.5).tolist() == [2**59 + 1, -(2**59) - 1]


def test_the_best_level_of_this_processor_is_offered():
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    assert ("avx2" in LEVELS) == ({"avx2", "f16c"} <= flags)
    assert ("avx512" in LEVELS) == ({"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags)
