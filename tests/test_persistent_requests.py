"""A name that is repeated in place keeps its request. Whatever differs in the next call must take effect."""

import sys
import weakref

import numpy as np
import pytest
import torch

import engine
import engine.torch as hvd
from support.reference import assert_same, reduce, sample

SHAPES = [(), (0,), (1,), (6,), (2, 3), (3, 2), (6, 1), (0, 6), (5000,)]
LAYOUTS = [np.copy, lambda array: array.T.copy().T, lambda array: np.stack([array, array], -1)[..., 0]]


def persist(name, make=lambda: np.ones(4, np.float32), calls=engine):
    """The first call caches the name, and the second leaves its request with it."""
    for _ in range(3):
        calls.allreduce_(make(), name=name, op=engine.Sum)


@pytest.mark.parametrize("in_torch", [False, True])
def test_one_thing_changes_at_a_time(pair, in_torch):
    choices = {
        "shape": SHAPES,
        "dtype": [np.float32, np.float64, np.float16],
        "op": [engine.Sum, engine.Average, engine.Max],
        "prescale": [1.0, 2.0],
        "postscale": [1.0, 0.25],
        "root": [None, None, 0, 1],
    }

    @pair.run
    def _(rank, size):
        shared, own = np.random.default_rng(0), np.random.default_rng(rank + 1)
        now = {key: values[0] for key, values in choices.items()}
        calls = hvd if in_torch else engine
        for seed in range(1200):
            if shared.random() < 0.3:
                key = shared.choice(list(choices))
                now[key] = choices[key][shared.integers(len(choices[key]))]
            inputs = [sample([seed, each], now["shape"], np.dtype(now["dtype"])) for each in range(size)]
            array = LAYOUTS[own.integers(3) if own.random() < 0.1 and now["shape"] else 0](inputs[rank])
            given, is_async = torch.from_numpy(array) if in_torch else array, own.random() < 0.5
            if now["root"] is None:
                expected = reduce(inputs, now["op"], now["prescale"], now["postscale"])
                call = calls.allreduce_async_ if is_async else calls.allreduce_
                result = call(given, None, "changing", now["op"], now["prescale"], now["postscale"])
            else:
                expected = inputs[now["root"]]
                call = calls.broadcast_async_ if is_async else calls.broadcast_
                result = call(given, now["root"], "changing")
            assert (engine.synchronize(result) if is_async else result) is given
            assert_same(array, expected)


def test_a_dtype_of_the_same_size_is_not_mistaken(pair):
    @pair.run
    def _(rank, size):
        persist("dtype")
        assert engine.allreduce_(np.full(4, -7, np.int32), name="dtype", op=engine.Sum).tolist() == [-14] * 4
        persist("dtype", lambda: torch.ones(4), hvd)
        assert hvd.allreduce_(torch.full([4], -7).int(), name="dtype", op=hvd.Sum).tolist() == [-14] * 4


def test_names_whose_order_changes(pair):
    """A name that is expected next must not stand in for the one that comes."""

    @pair.run
    def _(rank, size):
        names, dice = [f"layer {number}" for number in range(9)], np.random.default_rng(rank)
        order = list(range(len(names)))
        for step in range(60):
            if dice.random() < 0.3:
                dice.shuffle(order)
            tensors = [torch.full([4], float(step + number)) for number in range(len(names))]
            for handle in [hvd.allreduce_async_(tensors[at], name=names[at], op=hvd.Sum) for at in order]:
                hvd.synchronize(handle)
            assert [each[0] for each in tensors] == [size * (step + number) for number in range(len(names))]


def test_names_that_follow_each_other_are_freed_with_their_process_set(pair):
    @pair.run
    def _(rank, size):
        names = [f"in a cycle {number}" for number in range(3)]
        before = [sys.getrefcount(name) for name in names]
        members = engine.add_process_set([0]), engine.add_process_set([1])
        for number in range(12):
            engine.allreduce_(np.ones(4), name=names[number % 3], process_set=members[rank])
        assert [sys.getrefcount(name) for name in names] > before
        for each in members:
            engine.remove_process_set(each)
        assert [sys.getrefcount(name) for name in names] == before


def test_a_call_that_is_not_in_place_leaves_its_input(pair):
    @pair.run
    def _(rank, size):
        persist("either")
        array = np.ones(4, np.float32)
        assert engine.allreduce(array, name="either", op=engine.Sum).tolist() == [size] * 4
        assert array.tolist() == [1] * 4


def test_what_a_first_call_would_refuse_is_refused(pair):
    @pair.run
    def _(rank, size):
        read_only = np.ones(4, np.float32)
        read_only.flags.writeable = False
        for calls, make, given, error, words in [
            (engine, read_only.copy, read_only, ValueError, "read-only"),
            (engine, read_only.copy, None, TypeError, "NoneType"),
            (hvd, lambda: torch.ones(4), torch.ones(1).expand(4), ValueError, "share memory"),
            (hvd, lambda: torch.ones(1), torch.tensor([1j]).conj().imag, ValueError, "negated view"),
            (hvd, lambda: torch.ones(4), np.ones(4, np.float32), TypeError, "expected a torch.Tensor"),
        ]:
            persist("refused", make, calls)
            with pytest.raises(error, match=f"^allreduce 'refused': .*{words}"):
                calls.allreduce_(given, name="refused", op=engine.Sum)
            assert set(calls.allreduce_(make(), name="refused", op=engine.Sum).tolist()) == {size}


def test_a_mismatch_is_found_and_leaves_nothing_behind(pair):
    @pair.run
    def _(rank, size):
        persist("mismatched")
        with pytest.raises(engine.MismatchError, match="shape"):
            engine.allreduce_(np.ones(4 + rank, np.float32), name="mismatched", op=engine.Sum)
        array = np.ones(4, np.float32)
        assert engine.allreduce_(array, name="mismatched", op=engine.Sum).tolist() == [size] * 4


def test_it_is_compared_again_once_its_name_is_cached_with_another_shape(pair):
    @pair.run
    def _(rank, size):
        persist("recached")
        for _ in range(2):
            engine.allreduce(np.ones((2, 2), np.float32), name="recached", op=engine.Sum)
        with pytest.raises(engine.MismatchError, match="shape"):
            engine.allreduce_(np.ones((2, 2) if rank else 4, np.float32), name="recached", op=engine.Sum)


def test_its_name_and_memory_are_guarded_while_it_is_in_flight(pair):
    @pair.run
    def _(rank, size):
        persist("first")
        persist("second")
        memory = np.ones(6, np.float32)
        if rank == 0:
            handle = engine.allreduce_async_(memory[:4], name="first", op=engine.Sum)
            with pytest.raises(ValueError, match="already in flight"):
                engine.allreduce_(np.ones(4, np.float32), name="first", op=engine.Sum)
            with pytest.raises(ValueError, match="share memory"):
                engine.allreduce_(memory[2:], name="second", op=engine.Sum)
        engine.barrier()
        engine.synchronize(
            engine.allreduce_async_(memory[:4], name="first", op=engine.Sum) if rank else handle
        )
        assert memory.tolist() == [size] * 4 + [1] * 2


def test_a_name_that_is_swept_during_the_call_is_still_guarded(pair):
    """Exporting a tensor runs the program's code, which here uses so many names that the idle ones go."""

    @pair.run
    def _(rank, size):
        class Busy(torch.Tensor):
            def detach(self):
                for number in range(10_000):
                    engine.allreduce_(np.ones(1), name=f"passing {number}")
                return super().detach()

        persist("swept", lambda: torch.ones(4), hvd)
        if rank == 0:
            handle = hvd.allreduce_async_(torch.ones(4).as_subclass(Busy), name="swept", op=hvd.Sum)
            with pytest.raises(ValueError, match="already in flight"):
                hvd.allreduce_(torch.ones(4), name="swept", op=hvd.Sum)
        else:
            torch.ones(4).as_subclass(Busy).detach()
        engine.barrier()
        result = hvd.allreduce_(torch.ones(4), name="swept", op=hvd.Sum) if rank else hvd.synchronize(handle)
        assert result.tolist() == [size] * 4


def test_it_holds_no_tensor_between_calls(pair):
    @pair.run
    def _(rank, size):
        for _ in range(4):
            tensor = torch.ones(4)
            references = weakref.ref(tensor), weakref.ref(tensor.untyped_storage())
            hvd.synchronize(hvd.allreduce_async_(tensor, name="held"))
            del tensor
            assert [reference() for reference in references] == [None, None]
