"""Ordering, memory and the device guard, on the double. It runs nothing until it is waited for."""

import ctypes
import os
import threading
import time
import weakref

import numpy as np
import pytest

import engine
from support.gpu import arrays, driver
from support.gpu.ranks import GpuJob
from support.programs import eventually
from support.reference import FLOATS, assert_same, reduce, sample

pytestmark = pytest.mark.slow

NCCL_CALLS = ("ncclAllReduce", "ncclAllGather", "ncclSend", "launches")


@pytest.fixture(scope="module", params=["cuda", "rocm"])
def job(request):
    with GpuJob(2, request.param, ENGINE_CHUNK_BYTES=1 << 20) as job:
        yield job


class Foreign:
    """A DLPack array of a library whose streams the engine cannot see."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def on_a_new_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_a_cpu_tensor_never_touches_the_driver():
    def check(rank, size):
        engine.allreduce(np.ones(3))
        engine.allgather_object(rank)
        engine.join()
        with open("/proc/self/maps") as maps:
            assert "double.so" not in maps.read()
        assert (engine.cuda_built(), engine.rocm_built(), engine.nccl_built()) == (True, True, 22809)
        assert driver.count("calls") == 0

    with GpuJob(2) as job:
        job.run(check)


def test_streams_are_ordered_and_the_host_does_not_wait(job):
    @job.run
    def _(rank, size):
        producer, consumer = arrays.Stream(), arrays.Stream()
        calls = {
            engine.allreduce_async_: [1.5] * 4,
            engine.allreduce_async: [1.5] * 4,
            engine.allgather_async: [1] * 4 + [2] * 4,
            engine.reducescatter_async: [1.5] * 2,
            lambda array: engine.broadcast_async(array, 1): [2] * 4,
        }
        for call, expected in calls.items():
            with producer:
                array = arrays.full(4, -1)
                array.get()
            with (
                driver.holding(producer),
                driver.counting("cuStreamSynchronize", "hipStreamSynchronize") as waits,
            ):
                with producer:
                    array.set(rank + 1)
                    handle = call(array)
                with consumer:
                    result = engine.synchronize(handle)  # although its input does not exist yet
            with consumer:
                assert result.get().tolist() == expected
            assert not any(waits.values())

        assert driver.count("urgent streams") == 1
        assert bool(driver.count("HIP calls")) == (os.environ["TESTS_ON_GPU"] == "rocm")


def test_fused_tensors_of_the_default_stream_share_their_waits(job):
    @job.run
    def _(rank, size):
        tensors, waits = [arrays.full(4, -1) for _ in range(64)], []
        for step in range(6):  # the plan keeps the order of the first step
            with driver.counting("cuStreamWaitEvent", "hipStreamWaitEvent") as counts:
                handles = []
                for index in np.random.default_rng(step).permutation(len(tensors)).tolist():
                    tensors[index].set(step + index + 2 * rank)
                    handles.append(engine.allreduce_async_(tensors[index], name=f"fused {index}"))
                for handle in handles:
                    engine.synchronize(handle)
            waits.append(sum(counts.values()))
            assert [each.get().tolist() for each in tensors] == [[step + i + 1] * 4 for i in range(64)]
        assert 0 < min(waits) < len(tensors)


def test_tensors_live_until_the_gpu_has_finished_and_no_longer(job):
    @job.run
    def _(rank, size):
        gate = arrays.Stream()
        array = arrays.full(1000, rank + 1)  # its memory goes back to the default stream
        alive = weakref.ref(array)
        array.get()
        with driver.holding(gate), gate:
            result = engine.allreduce(array, op=engine.Sum)
            del array
            engine.allreduce(arrays.full(1, 0))
            time.sleep(0.1)
            assert alive() is not None
        with gate:
            assert set(result.get()) == {3}
        eventually(lambda: alive() is None)  # with no further call


def test_the_host_waits_for_an_array_whose_stream_is_not_known(job):
    @job.run
    def _(rank, size):
        array = arrays.full(5, rank + 1)
        engine.allreduce_(Foreign(array), op=engine.Sum)
        with arrays.Stream():
            assert array.get().tolist() == [3] * 5
        with pytest.raises(TypeError, match="a new Foreign cannot be made on the GPU"):
            engine.allgather(Foreign(array))


@pytest.mark.parametrize("call", ["allreduce", "allgather", "alltoall", "reducescatter"])
def test_requests_are_launched_while_the_caller_holds_the_gil(job, tmp_path, call):
    os.mkfifo(tmp_path / "fifo")

    @job.run
    def _(rank, size):
        fifo = os.open(tmp_path / "fifo", os.O_RDWR)
        for dtype in ("float32", "float16", "int16"):  # by NCCL, in order, and on the host
            time.sleep(0.05 * rank)
            handle = getattr(engine, f"{call}_async")(arrays.full(400_000, 1, dtype))
            if rank == 0:  # PyDLL keeps the GIL during the call
                ctypes.PyDLL(None).read(fifo, ctypes.create_string_buffer(1), 1)
            result = engine.synchronize(handle)
            assert ((result[0] if call == "alltoall" else result).get() == 1).all()
            if rank == 1:
                os.write(fifo, b"x")
            engine.barrier()
        os.close(fifo)


def test_the_device_guard_restores_the_context_of_the_thread(job):
    @job.run
    def _(rank, size):
        own, array = rank + 1, arrays.full(3, 1)
        engine.allreduce_(array)

        def call_from(gpu):
            """Returns the thread's context afterwards, and how often it has switched."""
            if gpu is not None:
                arrays.Device(gpu).use()
            before = driver.count("switches of this thread")
            engine.allreduce_(array)
            return driver.made_by("cuCtxGetCurrent"), driver.count("switches of this thread") - before

        assert on_a_new_thread(lambda: call_from(own)) == (driver.context_of(own), 0)
        context, switches = on_a_new_thread(lambda: call_from(None))
        if os.environ["TESTS_ON_GPU"] == "cuda":  # under HIP every thread has a GPU, and gets it back
            assert (context, switches) == (driver.context_of(own), 1)
        handle = engine.allreduce_async_(array)
        eventually(lambda: engine.poll(handle))  # This leaves the work to the background thread.
        engine.synchronize(handle)
        assert driver.contexts() == [own]
        assert on_a_new_thread(lambda: call_from(6))[0] == driver.context_of(6)
        assert driver.contexts() == [own, 6]
        driver.tell("context on 6", 0)
        assert array.get().tolist() == [1] * 3


def test_small_tensors_are_fused_and_large_ones_go_in_place(job):
    @job.run
    def _(rank, size):
        small = [arrays.full(5 + index, index + rank) for index in range(90)]
        with driver.counting(*NCCL_CALLS) as made:
            engine.grouped_allreduce_(small, prescale_factor=2, postscale_factor=3)
        assert list(made.values()) == [1, 0, 0, 3]  # pack, unpack, and the poison kernel
        assert [set(each.get()) for each in small] == [{6 * index + 3} for index in range(90)]

        large = [arrays.full(70_000, rank), arrays.full(80_000, 2 * rank)]
        with driver.counting(*NCCL_CALLS) as made:
            engine.grouped_allreduce_(large)
        assert list(made.values()) == [2, 0, 0, 1]
        assert [set(each.get()) for each in large] == [{0.5}, {1}]


def test_more_tensors_than_one_launch_takes(job):
    @job.run
    def _(rank, size):
        shapes = [(1 + index % 7, 3, 2, 2) if index % 3 else (4100 + index,) for index in range(300)]
        members = [
            [sample((index, seed), shape).T for seed in range(size)] for index, shape in enumerate(shapes)
        ]
        results = engine.grouped_allreduce(
            [arrays.asarray(each[rank]) for each in members], postscale_factor=3
        )
        for result, each in zip(results, members, strict=True):
            assert_same(result.get(), reduce(each, engine.Average, 1, 3))


def test_a_nan_on_any_rank_is_the_minimum_and_the_maximum(job):
    @job.run
    def _(rank, size):
        for dtype in FLOATS:
            own = arrays.asarray(np.where(np.arange(3) == rank, np.nan, rank).astype(dtype))
            for op, value in ((engine.Min, 0), (engine.Max, 1)):
                assert_same(engine.allreduce(own, op=op).get(), np.array([np.nan, np.nan, value], dtype))


def test_cpu_and_gpu_tensors(job):
    @job.run
    def _(rank, size):
        for _ in range(2):  # the second time, the name is cached
            with pytest.raises(engine.MismatchError, match="device: rank 0 has the CPU, rank 1 has a GPU"):
                engine.allreduce(arrays.full(3, 1) if rank else np.ones(3, np.float32), name="x")
            assert engine.allreduce(arrays.full(3, rank), name="x").get().tolist() == [0.5] * 3
        for is_on_gpu in [False] * 3 + [True] * 3 + [False]:  # on the CPU, the request persists
            array = arrays.full(3, rank) if is_on_gpu else np.full(3, rank, np.float32)
            engine.allreduce_(array, name="moved")
            assert (array.get() if is_on_gpu else array).tolist() == [0.5] * 3
        on_cpu, on_gpu = engine.grouped_allgather([np.full(1, rank, np.float32), arrays.full(1, rank)])
        assert on_cpu.tolist() == on_gpu.get().tolist() == [0, 1]


def test_what_is_refused(job):
    @job.run
    def _(rank, size):
        array = arrays.full(4, 1)
        array.address += 2
        with pytest.raises(ValueError, match="not aligned"):
            engine.allreduce(array)
        array.address -= 2
        array.device = arrays.Device(8)
        with pytest.raises(ValueError, match=r"is on \w+:8, but the driver sees 8 GPUs"):
            engine.allreduce_(array)
        array.device = arrays.Device()

        driver.tell("refused allocations", rank)
        if rank:
            with pytest.raises(MemoryError, match="no memory for the result of allgather 'rows'"):
                engine.allgather(array, name="rows")
        else:
            assert engine.allgather(array, name="rows").get().tolist() == [1] * 8


def test_process_sets_second_gpus_and_starting_again():
    def check(rank, size):
        for _ in range(2):
            sets = [engine.add_process_set(ranks) for ranks in ([0, 1], [1, 2])]
            own = [each for each in sets if each.included()]
            handles = [
                engine.allreduce_async(arrays.full(2, rank), op=engine.Sum, process_set=each) for each in own
            ]
            totals = [engine.synchronize(handle) for handle in handles]
            first = arrays.full(2, rank)
            with arrays.Device(rank + 4):
                second = arrays.full(2, 2 * rank)
            results = engine.grouped_allreduce([first, second])
            assert engine.remove_process_set(sets[0])  # whose work the GPU has not even begun
            assert [each.get()[0] for each in totals] == [
                sum(each) for each in ([0, 1], [1, 2]) if rank in each
            ]
            assert [(each.device.id, each.get()[0]) for each in results] == [(rank + 1, 1), (rank + 4, 2)]
            with pytest.raises(engine.MismatchError, match="have a GPU, rank 2 has another GPU"):
                engine.allreduce(second if rank == 2 else first)
            engine.shutdown()
            engine.init()
        assert driver.count("ncclCommDestroy") == 2 * (2 + len(own))
        assert driver.count("ncclCommAbort") == 0
        assert driver.count("bytes") < 1000  # the test's own
        assert driver.contexts() == [rank + 1, rank + 4]
        assert "NCCL_SOCKET_IFNAME" not in os.environ

    with GpuJob(3) as job:
        job.run(check)


def test_a_rank_that_joins_before_it_has_used_a_gpu():
    def check(rank, size):
        if rank == 0:
            assert engine.allreduce(arrays.full(3, 4)).get().tolist() == [2] * 3
        engine.join()
        assert rank == 0 or driver.count("calls") == 0
        assert engine.allreduce(arrays.full(3, rank)).get().tolist() == [0.5] * 3
        assert driver.count("ncclAllReduce") == 1

    with GpuJob(2, PYTHONWARNINGS="error::UserWarning") as job:
        job.run(check)
