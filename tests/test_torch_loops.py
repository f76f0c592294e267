"""Loops as they are written for one process, against one process on the joined batch."""

import contextlib
import copy
import functools
import pickle
import re
import sys

import pytest
import torch
from torch import nn
from torch.optim import AdamW, SparseAdam

import engine.torch as hvd
from support.models import Net, adamw, assert_equal_models, check_batch_norm, sgd, twins
from support.programs import RUN, output_of
from support.reference import adasum


def loss_of(model, ranks, seed):
    """The mean over those ranks' batches."""
    return sum(model(100 * seed + each) for each in ranks) / len(ranks)


def both(rank, size, pair):
    """(model, optimizer, ranks) for this rank, and for the one process."""
    return [(*pair[:2], [rank]), (*pair[2:], range(size))]


@pytest.mark.parametrize("zeroing", ["optimizer", "optimizer, in place", "module"])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_gan(trio, zeroing, passes):
    def network(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 4)).double()

    def zero(model, optimizer):
        (model if zeroing == "module" else optimizer).zero_grad(set_to_none="in place" not in zeroing)

    def data(seed, ranks):
        generators = [torch.Generator().manual_seed(100 * seed + each) for each in ranks]
        return torch.cat(
            [torch.randn(2, 5, 4, dtype=torch.float64, generator=each) for each in generators], 1
        )

    @trio.run
    def _(rank, size):
        makers, critics = twins(network(0), adamw), twins(network(1), adamw, backward_passes_per_step=passes)
        for (maker, makes, ranks), (critic, judges, _) in zip(
            both(rank, size, makers), both(rank, size, critics), strict=True
        ):
            for step in range(4):
                real, noise = data(step, ranks)
                zero(critic, judges)
                losses = [critic(real).sigmoid().mean(), -critic(maker(noise).detach()).sigmoid().mean()]
                for loss in losses if passes == 2 else [sum(losses)]:
                    loss.backward()
                judges.step()
                zero(maker, makes)
                critic(maker(noise)).sigmoid().mean().backward()
                makes.step()
        assert_equal_models(makers[0], makers[2], 1e-8)
        assert_equal_models(critics[0], critics[2], 1e-8)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("how", ["counted", "no_sync", "no_sync throughout"])
def test_windows_of_several_lengths(trio, how, op):
    @trio.run
    def _(rank, size):
        pair = twins(Net(), op=op, backward_passes_per_step=3 if how == "counted" else 1)
        for model, optimizer, ranks in both(rank, size, pair):
            for step, length in enumerate([3, 2, 3, 1]):
                optimizer.zero_grad()
                for index in range(length):
                    is_quiet = (
                        how != "counted" and (index < length - 1 or how != "no_sync") and model is pair[0]
                    )
                    with optimizer.no_sync() if is_quiet else contextlib.nullcontext():
                        (
                            loss_of(model, ranks, 10 * step + index) * (len(ranks) if op == hvd.Sum else 1)
                        ).backward()
                optimizer.step()
        assert_equal_models(pair[0], pair[2])


@pytest.mark.parametrize("recipe", ["plain", "clipping", "fused", "Horovod's"])
def test_mixed_precision(trio, recipe):
    @trio.run
    def _(rank, size):
        make = functools.partial(AdamW, lr=0.01, fused=recipe == "fused")
        pair = twins(
            Net(wide=70_000 if recipe == "clipping" else 8), lambda net: make(net.parameters()), op=hvd.Sum
        )
        for model, optimizer, ranks in both(rank, size, pair):
            scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
            follows_horovod = recipe == "Horovod's" and model is pair[0]
            scales = []
            for step in range(4):
                optimizer.zero_grad()
                losses = [model(10 * step + each) * (torch.inf if step == each == 1 else 1) for each in ranks]
                scaler.scale(sum(losses)).backward()
                if follows_horovod:
                    optimizer.synchronize()
                if recipe in ("clipping", "Horovod's"):
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                with optimizer.skip_synchronize() if follows_horovod else contextlib.nullcontext():
                    scaler.step(optimizer)
                scaler.update()
                scales.append(scaler.get_scale())
            assert scales == [4, 2, 2, 4]
        assert_equal_models(pair[0], pair[2], 1e-7)


def test_sparse_gradients_when_ranks_join(trio):
    @trio.run
    def _(rank, size):
        torch.manual_seed(0)
        pair = twins(nn.Embedding(20, 3, sparse=True).double(), lambda net: SparseAdam(net.parameters(), 0.1))
        for model, optimizer, ranks in both(rank, size, pair):
            for step in range(max(ranks) + 1):
                optimizer.zero_grad()
                rows = torch.cat([torch.arange(each + 2) + 3 * step for each in ranks if step <= each])
                (model(rows).square().sum() / len(ranks)).backward()
                optimizer.step()
                assert model.weight.grad.is_sparse
            if model is pair[0]:
                hvd.broadcast_parameters(model.state_dict(), root_rank=hvd.join())
        assert_equal_models(pair[0], pair[2])


@pytest.mark.parametrize("shard_state", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_compiled_function_that_calls_backward(pair, shard_state):
    """The compiler then sees the Python code that hooks call, with tensors of many shapes."""

    @pair.run
    def _(rank, size):
        torch.manual_seed(0)
        made = twins(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 1)).double(), shard_state=shard_state)
        batches = torch.randn(3, size, 5, 4, dtype=torch.float64)
        buffer = torch.zeros(100, dtype=torch.float64)
        for start, each in zip(range(0, 100, 25), made[0].parameters(), strict=True):
            each.grad = buffer[start : start + each.numel()].view_as(each)

        def step(model, optimizer, batch):
            optimizer.zero_grad(set_to_none=False)
            model(batch).square().mean().backward()
            optimizer.step()

        compiled = torch.compile(step, backend="eager")
        for batch in batches:
            compiled(*made[:2], batch[rank])
            step(*made[2:], batch)
        assert_equal_models(made[0], made[2])


@pytest.mark.extended
def test_compiled_autograd_is_refused(pair):
    @pair.run
    def _(rank, size):
        from torch._dynamo import config  # it cannot be pickled with this function

        model, _optimizer, *_ = twins(nn.Linear(4, 1))
        with config.patch(compiled_autograd=True):
            backward = torch.compile(lambda: model(torch.ones(4)).sum().backward(), backend="eager")
            with pytest.raises(RuntimeError, match="does not work with compiled autograd"):
                backward()


def test_a_compiled_model_with_batch_norm(pair):
    @pair.run
    def _(rank, size):
        torch.manual_seed(0)
        alone = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1)).double()
        model = hvd.convert_sync_batchnorm(copy.deepcopy(alone))
        compiled = torch.compile(model, backend="aot_eager")
        ours = hvd.DistributedOptimizer(sgd(compiled), compiled.named_parameters())
        batches = torch.randn(3, size, 5, 4, dtype=torch.float64)
        for net, optimizer, data in (
            (compiled, ours, batches[:, rank]),
            (alone, sgd(alone), batches.flatten(1, 2)),
        ):
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4)
            for batch in data:
                optimizer.zero_grad()
                net(batch).square().mean().backward()
                optimizer.step()
                scheduler.step()
        assert_equal_models(model, alone)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shape": (3,), "momentum": None},
        {"shape": (3, 5), "affine": False, "track_running_stats": False},
        {"offset": 1e6},
    ],
    ids=str,
)
def test_batch_norm(trio, options):
    trio.run(functools.partial(check_batch_norm, **options))


def test_batch_norm_in_half_precision_in_a_set_and_with_joins(trio):
    @trio.run
    def _(rank, size):
        torch.manual_seed(0)
        batches = torch.randn(size, 4, 3, 5).bfloat16()
        own = batches[rank].requires_grad_()
        result = hvd.SyncBatchNorm(3)(own)
        result.square().sum().backward()
        assert (result.dtype, own.grad.dtype) == (torch.bfloat16, torch.bfloat16)
        torch.testing.assert_close(result, nn.BatchNorm1d(3)(batches.flatten(0, 1)).chunk(size)[rank])

        members = hvd.add_process_set([1, 2])
        layer = pickle.loads(pickle.dumps(hvd.SyncBatchNorm(3, momentum=1, process_set=members)))
        layer(torch.full((2, 3), float(rank)))
        assert layer.running_mean.tolist() == [1.5 if rank else 0] * 3
        hvd.remove_process_set(members)

        layer = hvd.SyncBatchNorm(3, momentum=1)
        with pytest.raises(ValueError, match="more than 1 value for each channel, but the ranks have 1"):
            layer(torch.ones(int(rank == 0), 3))
        if rank:
            layer(torch.full((1, 3), float(rank), requires_grad=True)).sum().backward()
            assert layer.running_mean.tolist() == [1.5] * 3
        hvd.join()


def test_converting_keeps_parameters_modes_and_shared_layers():
    shared = nn.BatchNorm2d(2, eps=0.5).eval()
    model = nn.Sequential(nn.Sequential(shared), nn.ReLU(), shared)
    keys, weight = list(model.state_dict()), shared.weight
    assert hvd.convert_sync_batchnorm(model) is model
    assert model[0][0] is model[2]
    assert (type(model[2]), model[2].eps, model[2].training) == (hvd.SyncBatchNorm, 0.5, False)
    assert model[2].weight is weight
    assert list(model.state_dict()) == keys

    class WithActivation(nn.BatchNorm1d):
        def forward(self, batch):
            return super().forward(batch).relu()

    with pytest.raises(ValueError, match="WithActivation has a forward"):
        hvd.convert_sync_batchnorm(WithActivation(2))


@pytest.mark.parametrize("scaled", [False, True])
def test_adasum_combines_the_ranks_own_steps(trio, scaled):
    @trio.run
    def _(rank, size):
        model, copies = Net(), [Net() for _ in range(size)]
        ours = hvd.DistributedOptimizer(adamw(model), model.named_parameters(), op=hvd.Adasum)
        plain = [adamw(each) for each in copies]
        scaler = torch.amp.GradScaler("cpu", init_scale=4, enabled=scaled)
        for step in range(3):
            overflows = scaled and step == 1
            ours.zero_grad()
            scaler.scale(
                loss_of(model, [rank], step) * (torch.inf if overflows and rank == 2 else 1)
            ).backward()
            scaler.step(ours)
            scaler.update()
            if overflows:
                assert scaler.get_scale() == 2
                continue
            starts = [each.detach().clone() for each in copies[0].parameters()]
            for each, optimizer in enumerate(plain):
                optimizer.zero_grad()
                loss_of(copies[each], [each], step).backward()
                optimizer.step()
            for start, *ends in zip(starts, *(each.parameters() for each in copies), strict=True):
                combined = start + torch.from_numpy(adasum([(end.detach() - start).numpy() for end in ends]))
                for end in ends:
                    end.detach().copy_(combined)
        assert_equal_models(model, copies[0])


def test_resumed_training_equals_uninterrupted_training(trio):
    @trio.run
    def _(rank, size):
        def steps(model, optimizer, ranks, seeds):
            for seed in seeds:
                optimizer.zero_grad()
                loss_of(model, ranks, seed).backward()
                optimizer.step()

        alone, model = Net(5), Net(rank)
        for each in (alone, model):
            each.first.bias.requires_grad_(False)
        plain, inner = AdamW(alone.parameters(), lr=0.123, weight_decay=0.7), adamw(model)
        steps(alone, plain, range(size), [0, 1])
        if rank == 1:
            model.load_state_dict(alone.state_dict())
            inner.load_state_dict(copy.deepcopy(plain.state_dict()))
        optimizer = hvd.DistributedOptimizer(inner, model.named_parameters())
        hvd.broadcast_parameters(model.state_dict(), root_rank=1)
        hvd.broadcast_optimizer_state(optimizer, root_rank=1)
        steps(model, optimizer, [rank], [2, 3])
        steps(alone, plain, range(size), [2, 3])
        assert_equal_models(model, alone, 1e-7)


@pytest.mark.extended
@pytest.mark.timeout(400)
def test_the_fine_tuning_example_matches_one_process_across_a_resumption(tmp_path):
    def losses(python, steps, *more):
        options = ["LICENSE", "--length", "16", "--batch", "4", "--steps", str(steps), *more]
        output = output_of(*python, "examples/finetune_gpt2.py", *options)
        return [float(each) for each in re.findall(r"loss ([\d.]+)", output)]

    checkpoint = tmp_path / "saved.pt"
    expected = losses([sys.executable], 3, "--passes", "1")
    runs = [1, "--shard-state"], [3]
    resumed = [loss for run in runs for loss in losses(RUN, *run, "--checkpoint", checkpoint)]
    checkpoint.unlink()
    assert len(expected) == 3
    assert resumed == pytest.approx(expected, abs=1e-3)


def test_grad_scaler_is_patched_late_and_is_as_before_for_an_unwrapped_optimizer():
    program = """
import torch
from torch.amp import GradScaler

originals = GradScaler.unscale_, GradScaler.step
import engine.torch as hvd

def train():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer, scaler, seen = torch.optim.SGD([weight], 0.1), GradScaler("cpu", growth_interval=2), []
    for factor in 1, torch.inf, 2, 3:
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        if factor == 2:
            scaler.unscale_(optimizer=optimizer)
        seen.append(scaler.step(optimizer))
        try:
            scaler.unscale_(optimizer)
        except RuntimeError as error:
            seen.append(str(error))
        scaler.update()
        seen += [weight.tolist(), weight.grad.tolist(), scaler.state_dict(), sorted(vars(optimizer))]
    return seen

hvd.init()
before = train()
assert (GradScaler.unscale_, GradScaler.step) == originals
hvd.DistributedOptimizer(torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1))
assert (GradScaler.unscale_.__wrapped__, GradScaler.step.__wrapped__) == originals
requests = hvd.stats()["requests"]
print(train() == before, hvd.stats()["requests"] == requests)
"""
    assert output_of(sys.executable, "-c", program).split()[-2:] == ["True", "True"]
