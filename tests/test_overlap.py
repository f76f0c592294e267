"""Tensors that share memory, within a call and between calls that are in flight together."""

import functools
import itertools
import time

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import engine


def in_flight_on_rank_0(rank, start):
    """Rank 0 has started the request when this returns. The others start it after their next barrier."""
    handle = start() if rank == 0 else None
    return lambda: (engine.barrier(), engine.synchronize(handle if rank == 0 else start()))[1]


def random_view(random, memory):
    """One whose own elements are apart."""
    while True:
        ndim = random.integers(1, 4)
        shape, strides = random.integers(1, 5, ndim), random.integers(-9, 10, ndim) * memory.itemsize
        start = len(memory) // 2 + random.integers(-12, 13)
        indices = as_strided(np.arange(len(memory), dtype=memory.dtype)[start:], shape, strides)
        if len(np.unique(indices)) == indices.size:
            return as_strided(memory[start:], shape, strides), set(indices.flat)


def test_a_group_is_refused_exactly_when_its_tensors_overlap(pair):
    @pair.run
    def _(rank, size):
        random, outcomes = np.random.default_rng(0), []
        for _ in range(600):
            memory = np.ones(256, np.int32)
            views, indices = zip(*(random_view(random, memory) for _ in range(3)), strict=True)
            outcomes.append(any(first & second for first, second in itertools.combinations(indices, 2)))
            if outcomes[-1]:
                with pytest.raises(ValueError, match=r"tensors [01] and [12] share memory"):
                    engine.grouped_allreduce_(views, op=engine.Sum)
                assert (memory == 1).all()
            else:
                engine.grouped_allreduce_(views, op=engine.Sum)
                assert set(np.flatnonzero(memory == size)) == set().union(*indices)
        assert 100 < sum(outcomes) < 500


def test_a_second_writer_is_refused_exactly_when_it_overlaps(pair):
    @pair.run
    def _(rank, size):
        random = np.random.default_rng(1)
        for _ in range(300):
            memory = np.ones(256, np.int32)
            (first, taken), (second, wanted) = random_view(random, memory), random_view(random, memory)
            start = functools.partial(engine.allreduce_async_, first, name="a", op=engine.Sum)
            finish = in_flight_on_rank_0(rank, start)
            if not taken & wanted:
                engine.allreduce_(second, name="b", op=engine.Sum)
                taken |= wanted
            elif rank == 0:
                with pytest.raises(
                    ValueError, match=r"'b' and allreduce 'a', which is in flight, .*share memory"
                ):
                    engine.allreduce_(second, name="b", op=engine.Sum)
            finish()
            assert set(np.flatnonzero(memory != 1)) == taken and memory.max() == size


def test_a_writer_is_found_among_thousands_of_any_length(pair):
    @pair.run
    def _(rank, size):
        random, memory = np.random.default_rng(2), np.ones(1 << 22, np.int8)
        taken, handles, accepted = np.zeros(len(memory), bool), [], []
        for number in range(12_000):
            start = random.integers(len(memory))
            part = slice(start, start + int(2 ** random.uniform(0, 6 if number % 10 else 18)))
            call = functools.partial(engine.allreduce_async_, memory[part], name=str(number), op=engine.Sum)
            if not taken[part].any():
                taken[part] = True
                accepted.append(call)
                handles += [call()] if rank == 0 else []
            elif rank == 0:
                with pytest.raises(ValueError, match="share memory"):
                    call()
        engine.barrier()
        for handle in handles or [call() for call in accepted]:
            engine.synchronize(handle)
        assert 5000 < len(accepted) < 11_000
        assert np.array_equal(memory, 1 + taken)


def test_writers_of_very_different_lengths_are_found(pair):
    @pair.run
    def _(rank, size):
        memory = np.ones(1 << 20, np.int8)
        for parts in itertools.permutations([memory, memory[-1:], memory[-70:]], 2):
            finish = in_flight_on_rank_0(rank, lambda: engine.allreduce_async_(parts[0], name="a"))  # noqa: B023
            if rank == 0:
                with pytest.raises(ValueError, match="share memory"):
                    engine.broadcast_async_(parts[1], 0)
            finish()


def test_one_shared_byte_is_found_at_either_end_of_any_length(pair):
    """The table's classes and blocks change at powers of two."""

    @pair.run
    def _(rank, size):
        memory = np.ones(1 << 17, np.int8)
        aligned = memory[-memory.ctypes.data % (1 << 15) :]
        for bits, longer, start in itertools.product(range(5, 15), (-1, 0, 1), (-1, 0, 1)):
            start += 1 << 15
            end = start + (1 << bits) + longer
            first = functools.partial(engine.allreduce_async_, aligned[start:end], name="a")
            finish = in_flight_on_rank_0(rank, first)
            for at in (start - 1, end):
                engine.allreduce_(aligned[at : at + 1], name="b")
            for at in (start, end - 1) if rank == 0 else ():
                with pytest.raises(ValueError, match="share memory"):
                    engine.allreduce_(aligned[at : at + 1], name="b")
            finish()


def test_the_refusal_does_not_depend_on_timing(trio):
    @trio.run
    def _(rank, size):
        values = np.ones(10)
        first = engine.allreduce_async_(values[:7], op=engine.Sum)
        time.sleep(0.1 * rank)
        with pytest.raises(ValueError, match="share memory"):
            engine.allreduce_async_(values[3:], op=engine.Sum)
        engine.synchronize(first)
        assert values.tolist() == [size] * 7 + [1] * 3


def test_a_refused_message_keeps_its_place_in_the_order(pair):
    @pair.run
    def _(rank, size):
        values = np.full(3, rank)
        if rank == 0:
            sent = engine.send_async(values, 1)
            with pytest.raises(ValueError, match="share memory"):
                engine.recv_(values, 1)
        engine.barrier()
        engine.synchronize(sent) if rank == 0 else engine.recv_(values, 0)
        engine.recv_(values, 1) if rank == 0 else engine.send(values + 5, 0)
        assert values.tolist() == [5 * (rank == 0)] * 3


def test_a_reader_and_a_writer_take_effect_in_the_order_of_their_calls(trio):
    @trio.run
    def _(rank, size):
        values = np.ones(300_000)
        before = engine.allreduce_async(values, name="before", op=engine.Sum)
        written = engine.allreduce_async_(values, name="written", op=engine.Sum)
        after = engine.allgather_async(values[1000:], name="after")
        assert (engine.synchronize(after) == size).all()
        assert (engine.synchronize(before) == size).all()
        assert (engine.synchronize(written) == size).all()


def test_what_may_share_memory(trio):
    @trio.run
    def _(rank, size):
        tied = np.full(1000, float(rank))
        for handle in [engine.broadcast_async_(each, 1) for each in (tied, tied, tied[10:])]:
            engine.synchronize(handle)
        assert (tied == 1).all()

        table = np.ones((50, 200))
        for handle in [engine.allreduce_async_(column, op=engine.Sum) for column in table.T]:
            engine.synchronize(handle)
        assert (table == size).all()

        polled = engine.allreduce_async_(tied, op=engine.Sum)
        while not engine.poll(polled):
            pass
        assert (engine.allreduce_(tied, op=engine.Sum) == size * size).all()
        engine.synchronize(polled)
