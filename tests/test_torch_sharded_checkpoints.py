"""Saving, loading and broadcasting the state of `DistributedOptimizer(shard_state=True)`."""

import copy
import io

import pytest
import torch
from torch import nn, optim

import engine.torch as hvd
from support.models import Net, adamw, loss_of, sharded_twins, train, train_both, with_rare_layer
from support.ranks import Job


@pytest.fixture(scope="module")
def job(trio):
    return trio


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def resume(checkpoint, first_step, way, rank, size):
    """Take two steps on 24 batches, whatever the number of ranks, and return the new checkpoint."""
    model = Net(seed=0 if checkpoint is None else rank + 1)
    optimizer = adamw(model)

    def load():
        if checkpoint is not None and (rank == 0 or way == "every rank"):
            saved = torch.load(io.BytesIO(checkpoint))
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])

    if way in ("before wrapping", "plain"):
        load()
    if way != "plain":
        optimizer = hvd.DistributedOptimizer(optimizer, shard_state=True)
        if way != "before wrapping":
            load()
        if way != "every rank":
            hvd.broadcast_parameters(model.state_dict(), 0)
            hvd.broadcast_optimizer_state(optimizer, 0)
    for step in (first_step, first_step + 1):
        optimizer.zero_grad()
        loss_of(model, range(rank, 24, size), 10 * step).backward()
        optimizer.step()
    full = optimizer.state_dict() if way == "plain" else hvd.full_state_dict(optimizer, root_rank=0)
    assert (full is None) == (rank > 0)
    torch.save({"model": model.state_dict(), "optimizer": full}, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.slow
def test_saving_at_4_ranks_and_resuming_at_3_8_and_1(job):
    def contents(checkpoint):
        saved = torch.load(io.BytesIO(checkpoint))
        return saved["model"], saved["optimizer"]["state"]

    def on(job, *arguments):
        return job.run(lambda rank, size: resume(*arguments, rank, size))[0]

    with Job(4) as four:
        saved = on(four, None, 0, "every rank")
    expected = contents(resume(resume(None, 0, "plain", 0, 1), 2, "plain", 0, 1))
    results = [on(job, saved, 2, way) for way in ("every rank", "rank 0", "before wrapping")]
    for size in (8, 1):
        with Job(size) as other:
            results.append(on(other, saved, 2, "rank 0"))
    for result in [*results, resume(saved, 2, "plain", 0, 1)]:
        torch.testing.assert_close(contents(result), expected)


def test_a_ranks_own_state_never_loads(job):
    @job.run
    def _(rank, size):
        model, alone = Net(), Net()
        optimizer = hvd.DistributedOptimizer(inner := adamw(model), shard_state=True)
        train(optimizer, [rank], with_rare_layer(model))
        for source in (optimizer, inner):
            with pytest.warns(UserWarning, match="only this rank's share"):
                own = source.state_dict()
            for state in (own, copy.deepcopy(own), through_a_file(own)):
                for target in (optimizer, inner, adamw(alone)):
                    with pytest.raises(
                        ValueError, match=rf"share of rank {rank} of 3; call full_state_dict\(\)"
                    ):
                        target.load_state_dict(state)


def test_a_state_that_only_one_rank_has_loaded_is_noticed(job):
    @job.run
    def _(rank, size):
        model, optimizer, alone, plain = sharded_twins(Net(), adamw)
        train(plain, [0], with_rare_layer(alone))
        if rank == 0:
            optimizer.load_state_dict(plain.state_dict())
        model(rank).backward()
        with pytest.raises(hvd.MismatchError, match="only some ranks have loaded"):
            optimizer.step()


def test_broadcasting_and_wrapping_again_in_the_middle_of_training(job):
    @job.run
    def _(rank, size):
        model, alone = Net(), Net()
        inner, plain = adamw(model), adamw(alone)
        for _ in range(2):
            optimizer = hvd.DistributedOptimizer(inner, shard_state=True)
            train_both(rank, size, optimizer, model, plain, alone)
            optimizer.param_groups[0]["lr"] += rank
            hvd.broadcast_optimizer_state(optimizer, 0)
            train_both(rank, size, optimizer, model, plain, alone)
            del optimizer


@pytest.mark.parametrize("shard_state", [False, True])
def test_a_broadcast_keeps_the_layout_that_a_fused_optimizer_relies_on(job, shard_state):
    @job.run
    def _(rank, size):
        def new():
            torch.manual_seed(0)
            model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
            return model, optim.Adam(model.parameters(), 0.1, fused=True)

        def steps(model, optimizer):
            train(
                optimizer, [0], lambda seed, *_: model(torch.arange(27.0).view(1, 3, 3, 3) + seed).sin().sum()
            )

        (model, optimizer), (alone, plain) = new(), new()
        steps(alone, plain)
        if rank == size - 1:
            steps(model, optimizer)
        optimizer = hvd.DistributedOptimizer(optimizer, shard_state=shard_state)
        hvd.broadcast_parameters(model.state_dict(), size - 1)
        hvd.broadcast_optimizer_state(optimizer, size - 1)
        steps(model, optimizer)
        steps(alone, plain)
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), atol=1e-3, rtol=0)


def test_shares_that_were_lost_with_the_ranks_are_missed(job):
    @job.run
    def _(rank, size):
        model, optimizer, alone, plain = sharded_twins(Net(), adamw)
        train_both(rank, size, optimizer, model, plain, alone)
        full = hvd.full_state_dict(optimizer)
        try:
            hvd.shutdown()
            hvd.init([1, 2, 0])
            with pytest.raises(
                RuntimeError, match=f"state of rank {rank} of 3, but it is now rank {hvd.rank()}"
            ):
                optimizer.step()
            optimizer.load_state_dict(full)
            train_both(rank, size, optimizer, model, plain, alone)
        finally:
            hvd.shutdown()
            hvd.init()


@pytest.mark.parametrize("after", ["backward", "clipping", "clipping, and before more"])
def test_a_load_may_change_the_owners_of_gradients_that_were_sent(job, after):
    @job.run
    def _(rank, size):
        small, large = torch.zeros(1, requires_grad=True), torch.zeros(2, requires_grad=True)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([small], lr=1), shard_state=True)
        optimizer.add_param_group({"params": [large]})  # a load deals this one first
        optimizer.step()
        full = hvd.full_state_dict(optimizer)
        (small.sum() + large.sum()).mul(3 * rank**2).backward()
        if after != "backward":
            optimizer.clip_grad_norm_(100)
        optimizer.load_state_dict(full)
        if after == "clipping, and before more":
            assert optimizer.clip_grad_norm_(100) == pytest.approx(5 * 3**0.5)
        optimizer.step()
        assert [*small.tolist(), *large.tolist()] == [-5] * 3


def test_a_parameter_may_be_removed_between_a_load_and_a_step(job):
    @job.run
    def _(rank, size):
        kept, removed = weights = [torch.zeros(1, requires_grad=True) for _ in range(2)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1, momentum=0.5), shard_state=True)
        (kept + removed).backward()
        optimizer.step()
        optimizer.load_state_dict(hvd.full_state_dict(optimizer))
        optimizer.param_groups[0]["params"].pop()
        optimizer.state.pop(removed, None)
        optimizer.zero_grad()
        kept.sum().backward()
        optimizer.step()
        assert (kept.item(), removed.item()) == (-2.5, -1)


def test_a_load_does_not_bring_back_gradients_that_were_cleared(job):
    @job.run
    def _(rank, size):
        used, unused = torch.ones(1, requires_grad=True), torch.ones(2, requires_grad=True)
        plain = torch.optim.SGD([used], lr=0.5, weight_decay=1)
        optimizer = hvd.DistributedOptimizer(plain, shard_state=True)
        optimizer.add_param_group({"params": [unused]})
        (0 * (used + unused)).sum().backward()
        optimizer.step()
        used.grad = unused.grad = None
        optimizer.load_state_dict(hvd.full_state_dict(optimizer))
        optimizer.step(lambda: (0 * used).backward())
        assert [*used.tolist(), *unused.tolist()] == [0.25, 0.5, 0.5]
