"""`DistributedOptimizer` on GPU tensors, against one process."""

import copy
import functools
import gc

import pytest
import torch
import torch.distributed as dist

import engine.torch as hvd
from support.gpu.training import TRANSPORTS, dense, on_ranks, sgd, share_of, step, stopped_stream, twins
from support.models import check_batch_norm

DEVICE = "cuda"


@pytest.fixture(scope="module", params=TRANSPORTS)
def job(request):
    with on_ranks(2, **TRANSPORTS[request.param]) as job:
        yield job


@pytest.mark.parametrize(("compression", "shard_state"), [("none", False), ("fp16", False), ("none", True)])
def test_training(job, compression, shard_state):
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
        ours = hvd.DistributedOptimizer(
            ours, compression=getattr(hvd.Compression, compression), shard_state=shard_state
        )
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
        if shard_state:
            ours.load_state_dict(hvd.full_state_dict(ours))
            assert all(each["momentum_buffer"].is_cuda for each in ours.state.values())
            states = hvd.full_state_dict(ours)["state"], plain.state_dict()["state"]
            torch.testing.assert_close(*states, atol=1e-4, rtol=0, check_device=False)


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


def test_a_step_with_grad_scaler_and_a_fused_optimizer_never_waits_for_the_gpu(job):
    @job.run
    def _(rank, size):
        model, _, batches = twins(lambda: dense(5))
        batches[3, 0, 0] = torch.inf  # on the first rank only
        model, reference = (torch.nn.Sequential(copy.deepcopy(model)) for _ in range(2))
        model.append(hvd.SyncBatchNorm(4, track_running_stats=False).cuda())
        reference.append(torch.nn.BatchNorm1d(4, track_running_stats=False).cuda())
        plain, ours = (
            torch.optim.Adam(each.parameters(), 0.01, eps=1, fused=True) for each in (reference, model)
        )
        ours, scalers = (
            hvd.DistributedOptimizer(ours),
            [torch.amp.GradScaler(init_scale=64) for _ in range(2)],
        )

        def train(network, optimizer, scaler, batches):
            for batch in batches:
                optimizer.zero_grad()
                scaler.scale(network(batch).exp().mean()).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()

        own = share_of(batches, rank, size)
        train(model, ours, scalers[0], own[:2])
        with stopped_stream():
            train(model, ours, scalers[0], own[2:])
        train(reference, plain, scalers[1], batches.cuda())
        assert [each.get_scale() for each in scalers] == [32, 32]
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)


def test_a_host_that_runs_ahead_needs_no_more_memory_than_ddp(tmp_path):
    def check(rank, size):
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=rank, world_size=size)

        def peaks(wrap, steps):
            gc.collect()
            torch.cuda.empty_cache()
            model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))).cuda()
            model, optimizer = wrap(model)
            batch = torch.randn(2, 256, device="cuda")
            for _ in range(12):  # DDP waits for the GPU to time its first ten steps.
                step(model, optimizer, batch)
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            with stopped_stream():
                for _ in range(steps):
                    step(model, optimizer, batch)
            return torch.cuda.memory_stats()["active_bytes.all.peak"]

        def with_ours(model):
            return model, hvd.DistributedOptimizer(sgd(model))

        def with_ddp(model):
            return torch.nn.parallel.DistributedDataParallel(model), sgd(model)

        ours = peaks(with_ours, 5)
        assert ours <= peaks(with_ours, 1)
        assert ours <= 1.02 * peaks(with_ddp, 5)
        dist.destroy_process_group()

    with on_ranks(2) as job:
        job.run(check)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_is_gathered_and_broadcast(job, dtype):
    @job.run
    def _(rank, size):
        own = torch.full((2,), rank + 0.5, device="cuda").to(dtype)
        assert hvd.allgather(own).float().tolist() == [0.5, 0.5, 1.5, 1.5]
        assert hvd.broadcast_(own, 1).float().tolist() == [1.5, 1.5]
