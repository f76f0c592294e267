"""PyTorch's adapter over the GPU back end, against one process.

Without a GPU there are no CUDA tensors, so on the double every tensor is passed off as one. The host
then waits for each result. tests/on_gpu has the races between streams.
"""

import copy
import functools
import os
import re
import sys
from unittest import mock

import pytest
import torch

import engine.torch as hvd
from engine.core._layouts import NO_STREAM
from engine.torch._streams import Producers
from engine.torch._tensors import TENSORS, Tensors
from support.gpu import driver
from support.gpu.ranks import REAL, GpuJob
from support.models import check_batch_norm
from support.programs import output_of

DEVICE = "cuda" if REAL else "cpu"


@pytest.fixture(scope="module")
def job():
    def export(tensors, tensor, in_place):
        capsule = Tensors.export(tensors, tensor, in_place)
        return capsule, str(tensor.dtype).removeprefix("torch."), 2, int(os.environ["TESTS_GPU"])

    def prepare(rank, size):
        from engine.torch._tensors import TENSORS  # this rank's own

        if not REAL:
            TENSORS.__init__()  # without DLPack's table, every tensor is exported
            TENSORS.export, TENSORS.stream = lambda *given: export(TENSORS, *given), lambda *_: NO_STREAM

    with GpuJob(2, NVIDIA_TF32_OVERRIDE=0) as job:
        job.run(prepare)
        yield job


@pytest.mark.parametrize("compression", ["none", "fp16"])
def test_training(job, compression):
    @job.run
    def _(rank, size):
        torch.manual_seed(rank)
        layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(8 * 36, 300)]
        model = torch.nn.Sequential(*layers).to(DEVICE, memory_format=torch.channels_last)
        hvd.broadcast_parameters(model.state_dict(), root_rank=1)
        reference = copy.deepcopy(model)
        plain, ours = (
            torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (reference, model)
        )
        ours = hvd.DistributedOptimizer(ours, compression=getattr(hvd.Compression, compression))
        torch.manual_seed(0)
        for batch in torch.randn(5, size, 4, 3, 8, 8).to(DEVICE):
            for network, optimizer, inputs in (
                (model, ours, batch[rank]),
                (reference, plain, batch.flatten(0, 1)),
            ):
                optimizer.zero_grad()
                (network(inputs) - 1).square().mean().backward()
                optimizer.step()
        for trained, expected in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(
                trained, expected, atol=1e-5 if compression == "none" else 1e-3, rtol=0
            )
            assert (hvd.allgather(trained.detach()[None]) == trained).all()
        assert REAL or driver.count("ncclAllReduce" if compression == "none" else "ncclAllGather")


def test_optimizer_state_and_sparse_gradients(job):
    @job.run
    def _(rank, size):
        torch.manual_seed(0)
        table = torch.nn.Embedding(10, 4, sparse=True).to(DEVICE)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(table.parameters(), lr=1))
        table(torch.arange(rank + 1, device=DEVICE)).sum().backward()
        optimizer.synchronize()
        assert table.weight.grad.to_dense()[:3, 0].tolist() == [1, 0.5, 0]

        if rank == 1:
            gathered = hvd.sparse_allreduce_async(table.weight.grad, "alone", hvd.Sum)()
            assert torch.equal(gathered.to_dense(), table.weight.grad.to_dense())
        hvd.join()

        weight = torch.ones(3, device=DEVICE, requires_grad=True)
        adam = torch.optim.Adam([weight])
        if rank == 1:
            weight.sum().backward()
            adam.step()
        hvd.broadcast_optimizer_state(adam, root_rank=1)
        state = adam.state[weight]
        assert (state["step"].item(), state["step"].is_cpu, state["exp_avg"].device) == (
            1,
            True,
            weight.device,
        )
        assert state["exp_avg"].tolist() == pytest.approx([0.1] * 3)


def test_batch_norm(job):
    job.run(functools.partial(check_batch_norm, device=DEVICE))


def test_the_distributed_back_end(job, tmp_path):
    @job.run
    def _(rank, size):
        import torch.distributed as dist

        def own(*numbers):
            return torch.tensor(numbers, dtype=torch.float32, device=DEVICE) + 10 * rank

        dist.init_process_group("engine", f"file://{tmp_path}/store", rank=rank, world_size=size)
        works = [
            dist.all_reduce(total := own(1, 2), async_op=True),
            dist.all_gather_into_tensor(whole := own(0, 0, 0, 0), own(1, 2), async_op=True),
            dist.reduce_scatter_tensor(share := own(0), own(1, 2), async_op=True),
            dist.all_to_all_single(mixed := own(0, 0), own(1, 2), async_op=True),
            dist.isend(own(7), 1 - rank),
            dist.irecv(message := own(0), 1 - rank),
        ]
        assert works[0].get_future().wait()[0].tolist() == total.tolist() == [12, 14]
        assert all(work.wait() for work in works)
        assert (whole.tolist(), share.item(), message.item()) == (
            [1, 2, 11, 12],
            12 + 2 * rank,
            17 - 10 * rank,
        )
        assert mixed.tolist() == [1 + rank, 11 + rank]
        dist.destroy_process_group()


def test_a_gradient_is_sent_after_the_stream_that_computed_it():
    streams = {address: mock.Mock() for address in (10, 20)}
    current = [10]
    with (
        mock.patch.object(TENSORS, "stream", lambda *_: current[0]),
        mock.patch("torch.cuda.current_stream", lambda gpu: streams[current[0]]),
    ):
        producers = Producers()
        producers.note(0, gpu=3)
        current[0] = 20
        producers.note(1, gpu=3)
        producers.wait_for([1])
        streams[20].wait_stream.assert_not_called()
        producers.wait_for([0])
        streams[20].wait_stream.assert_called_once_with(streams[10])


@pytest.mark.slow
def test_the_benchmark_can_be_rehearsed():
    output = output_of(sys.executable, "benchmarks/gpu.py", "--rehearse")
    assert len(re.findall(r"\((?:goal|MISSES) ", output)) == 4
