"""`DistributedOptimizer(shard_state=True)` against one process on the joined batch."""

import functools
import warnings

import pytest
import torch
from torch import nn, optim

import engine.torch as hvd
from support.models import (
    Net,
    adamw,
    assert_equal_models,
    loss_of,
    sgd,
    sharded_twins,
    train,
    train_both,
    with_rare_layer,
)


@pytest.fixture(scope="module")
def job(trio):
    return trio


class Lamb(optim.Optimizer):
    """With `max_norm`, it first clips by the global norm, as timm's and Apex's do."""

    def __init__(self, params, lr=0.01, max_norm=None):
        super().__init__(params, {"lr": lr, "max_norm": max_norm})

    def load_state_dict(self, state):
        """It undoes PyTorch's casts, as the optimizers of pytorch_optimizer do."""
        super().load_state_dict(state)
        for number, saved in state["state"].items():
            parameter = self.param_groups[0]["params"][number]
            self.state[parameter] = {key: self.state[parameter][key].to(each) for key, each in saved.items()}

    @torch.no_grad()
    def step(self, closure=None):
        pairs = [(g, p) for g in self.param_groups for p in g["params"] if p.grad is not None]
        total = sum(p.grad.square().sum() for _, p in pairs) ** 0.5
        for group, p in pairs:
            grad = p.grad / max(total / group["max_norm"], 1) if group["max_norm"] else p.grad
            mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(grad, 0.1)
            square = self.state[p].setdefault("square", torch.zeros_like(p)).lerp_(grad**2, 0.01)
            update = mean / (square.sqrt() + 1e-6)
            p -= group["lr"] * p.norm() / update.norm() * update


def sides(rank, size, make=adamw, model=None, **keywords):
    """The arguments of a loop that runs first on all ranks, and then as one process."""
    model, optimizer, alone, plain = sharded_twins(model or Net(), make, **keywords)
    return (model, optimizer, [rank]), (alone, plain, range(size))


def assert_same_outcome(rank, size, loop, make=adamw, model=None, **keywords):
    ours, theirs = sides(rank, size, make, model, **keywords)
    torch.testing.assert_close(loop(*ours), loop(*theirs))
    assert_equal_models(ours[0], theirs[0])
    torch.testing.assert_close(hvd.full_state_dict(ours[1])["state"], theirs[1].state_dict()["state"])


OPTIMIZERS = {
    "AdamW": adamw,
    "fused": lambda model: optim.AdamW(model.parameters(), 0.01, fused=True),
    "foreach": lambda model: optim.NAdam(model.parameters(), 0.01, foreach=True),
    "SGD": sgd,
    "Adagrad": lambda model: optim.Adagrad(model.parameters(), initial_accumulator_value=0.3),
    "Adafactor": lambda model: optim.Adafactor(model.parameters()),
    "Muon": lambda model: optim.Muon([each for each in model.parameters() if each.ndim == 2]),
    "LAMB": lambda model: Lamb(model.parameters()),
    "groups": lambda model: optim.Adam(
        [{"params": model.first.parameters(), "lr": 0.1}, {"params": list(model.parameters())[2:]}]
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_gives_the_one_process_result_and_state(job, name):
    @job.run
    def _(rank, size):
        warnings.simplefilter("error")
        model = Net()
        if name == "Muon":
            for each in model.parameters():
                each.requires_grad_(each.ndim == 2)
        model, optimizer, alone, plain = sharded_twins(model, OPTIMIZERS[name])
        train_both(rank, size, optimizer, model, plain, alone)
        full, expected = hvd.full_state_dict(optimizer), plain.state_dict()
        torch.testing.assert_close(full["state"], expected["state"])
        assert full["param_groups"] == expected["param_groups"]
        optimizer.load_state_dict(full)
        holders = hvd.allgather_object([bool(optimizer.state.get(each)) for each in model.parameters()])
        assert max(map(sum, zip(*holders, strict=True))) == 1 and all(map(any, holders))
        warnings.resetwarnings()


OPTIONS = {
    "sum": {"op": hvd.Sum},
    "predivide": {"gradient_predivide_factor": 3.0},
    "accumulate": {"backward_passes_per_step": 3},
    "groups": {"groups": 3, "backward_passes_per_step": 2},
}


@pytest.mark.parametrize("options", OPTIONS)
def test_the_other_arguments(job, options):
    @job.run
    def _(rank, size):
        keywords = OPTIONS[options]
        for set_to_none, wide in [(False, 8), (True, 70_000)]:
            model, optimizer, alone, plain = sharded_twins(Net(wide=wide), adamw, **keywords)
            loop = {"passes": keywords.get("backward_passes_per_step", 1), "set_to_none": set_to_none}
            train(optimizer, [rank], with_rare_layer(model), **loop)
            train(plain, range(size), with_rare_layer(alone), divisor=1 if options == "sum" else size, **loop)
            assert_equal_models(model, alone, 1e-7)
            assert model.unused.weight.grad is None


def test_compression_gives_the_bits_of_the_unsharded_optimizer(job):
    @job.run
    def _(rank, size):
        models = Net(), Net()
        for model, shard_state in zip(models, (False, True), strict=True):
            options = {"compression": hvd.Compression.fp16, "shard_state": shard_state}
            train(hvd.DistributedOptimizer(adamw(model), **options), [rank], with_rare_layer(model))
        assert_equal_models(*models, tolerance=0)


def test_a_transformers_state_is_spread_evenly_and_its_bytes_are_those_of_an_allreduce(job):
    @job.run
    def _(rank, size):
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 128), 4, enable_nested_tensor=False)
        optimizer = hvd.DistributedOptimizer(adamw(model), shard_state=True)
        whole, before = sum(each.nbytes for each in model.parameters()), hvd.stats()["bytes"]
        model(torch.ones(3, 32)).sum().backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        assert sum(each["exp_avg"].nbytes for each in optimizer.state.values()) <= 1.1 * whole / size
        assert 2 * whole <= hvd.stats()["bytes"] - before < 2.01 * whole  # to the owners, and back


def test_fewer_tensors_than_ranks_with_a_grad_scaler(job):
    @job.run
    def _(rank, size):
        def loop(model, optimizer, ranks):
            scaler = torch.amp.GradScaler("cpu", growth_interval=2)
            for step in range(5):
                optimizer.zero_grad()
                factors = [torch.inf if (step, each) == (2, 2) else step + each for each in ranks]
                scaler.scale(
                    sum(model.weight.square().sum() * each for each in factors) / len(ranks)
                ).backward()
                scaler.step(optimizer)
                scaler.update()
            return scaler.get_scale()

        torch.manual_seed(0)
        assert_same_outcome(rank, size, loop, model=nn.Linear(3, 2, bias=False).double())


@pytest.mark.parametrize("name", ["AdamW", "fused"])
@pytest.mark.parametrize("clips", [False, True])
def test_all_ranks_skip_a_step_in_which_one_gradient_overflows(job, name, clips):
    @job.run
    def _(rank, size):
        def loop(model, optimizer, ranks):
            scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2), []
            for step, spoiled in enumerate([None, *model.first.parameters(), None, model.last.weight, None]):
                optimizer.zero_grad()
                loss = loss_of(model, ranks, step)
                if spoiled is not None and 1 in ranks:
                    loss = loss + spoiled.sum() * torch.inf
                scaler.scale(loss).backward()
                if clips:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
                scales.append(scaler.get_scale())
            return scales

        assert_same_outcome(rank, size, loop, OPTIMIZERS[name])


@pytest.mark.parametrize("way", ["synchronize", "method", "hook"])
@pytest.mark.parametrize("norm_type", [2.0, torch.inf])
def test_clipping_by_the_global_norm_under_a_scheduler(job, way, norm_type):
    @job.run
    def _(rank, size):
        def loop(model, optimizer, ranks):
            scheduler, norms = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9), []

            def clip(*_):
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type))

            if way == "hook":
                optimizer.register_step_pre_hook(clip)
                optimizer.register_step_post_hook(
                    lambda *_: norms.extend(map(torch.clone, model.parameters()))
                )
            for step in range(4):
                optimizer.zero_grad()
                loss_of(model, ranks, step).backward()
                if len(ranks) == 1 and way == "synchronize":
                    optimizer.synchronize()
                    clip()
                    with optimizer.skip_synchronize():
                        optimizer.step()
                else:
                    if len(ranks) == 1 and way == "method":
                        norms.append(optimizer.clip_grad_norm_(0.1, norm_type))
                    elif way != "hook":
                        clip()
                    optimizer.step()
                scheduler.step()
            return norms

        assert_same_outcome(rank, size, loop, sgd)


def test_gradients_that_are_kept_for_the_next_step(job):
    @job.run
    def _(rank, size):
        def loop(model, optimizer, ranks):
            for step in range(5):
                if step != 2:
                    loss_of(model, ranks, step).backward()
                optimizer.step()
                for each in model.parameters() if step == 3 else ():
                    if each.grad is not None:
                        each.grad *= 0.5

        assert_same_outcome(rank, size, loop, sgd)


def test_gradients_in_one_buffer_of_the_programs(job):
    @job.run
    def _(rank, size):
        def loop(model, optimizer, ranks):
            sizes = [each.numel() for each in model.parameters()]
            flat = torch.zeros(sum(sizes), dtype=torch.float64)
            for each, part in zip(model.parameters(), flat.split(sizes), strict=True):
                each.grad = part.view_as(each)
            for step in range(3):
                flat.zero_()
                loss_of(model, ranks, step).backward()
                if step < 2:
                    optimizer.step()
            getattr(optimizer, "synchronize", bool)()
            return flat

        assert_same_outcome(rank, size, loop)


def test_closures_tied_weights_and_changes_of_the_parameters(job):
    @job.run
    def _(rank, size):
        def loop(model, optimizer, ranks):
            def closure(step):
                optimizer.zero_grad()
                loss_of(model, ranks, step).backward()

            for step in range(6):
                model.wide.bias.requires_grad_(step not in (0, 3))
                if step == 2:
                    optimizer.add_param_group({"params": model.last.parameters(), "lr": 0.2})
                    model.last.zero_grad()
                optimizer.step(functools.partial(closure, step))

        model = Net()
        model.rare.weight = model.wide.weight
        model.wide.bias.requires_grad_(False)
        trained = nn.ModuleList
        assert_same_outcome(
            rank, size, loop, lambda net: adamw(trained([net.first, net.wide, net.rare])), model
        )


def test_sparse_gradients_and_reentrant_checkpointing(job):
    @job.run
    def _(rank, size):
        def loop(model, optimizer, ranks):
            for step in range(3):
                optimizer.zero_grad()
                rows = model[0](torch.tensor([[each + step, 1] for each in ranks]))
                for _ in range(2):
                    rows = torch.utils.checkpoint.checkpoint(model[1], rows, use_reentrant=True)
                rows.square().mean().backward()
                optimizer.step()

        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 800, sparse=True), nn.Linear(800, 800)).double()
        assert_same_outcome(rank, size, loop, lambda net: optim.Adagrad(net.parameters(), eps=0.1), model)


def test_a_parameter_may_move_to_another_optimizer_after_backward(job):
    @job.run
    def _(rank, size):
        kept, moved, unused = (torch.zeros(1, requires_grad=True) for _ in range(3))
        old = hvd.DistributedOptimizer(torch.optim.SGD([kept, moved], lr=1), shard_state=True)
        new = hvd.DistributedOptimizer(torch.optim.SGD([unused], lr=1), shard_state=True)
        ((kept + moved) * rank**2).backward()
        new.param_groups[0]["params"].append(old.param_groups[0]["params"].pop())
        old.step()
        new.step()
        assert [kept.item(), moved.item()] == pytest.approx([-sum(k**2 for k in range(size)) / size] * 2)


def test_a_parameter_that_is_removed_after_backward_keeps_its_gradient(job):
    @job.run
    def _(rank, size):
        kept, removed = (torch.zeros(1, requires_grad=True) for _ in range(2))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([kept, removed], lr=1), shard_state=True)
        for parameters in ([kept], [kept, removed]):
            optimizer.zero_grad()
            optimizer.param_groups[0]["params"] = [kept, removed]
            (kept + removed).backward()
            optimizer.param_groups[0]["params"] = parameters
            optimizer.step()
        assert removed.item() == pytest.approx(-2)


def test_two_optimizers_that_share_parameters(job):
    @job.run
    def _(rank, size):
        def loop(model, optimizer, ranks):
            second = sgd(model.wide)
            second = second if len(ranks) > 1 else hvd.DistributedOptimizer(second)
            for step in range(3):
                model.zero_grad()
                loss_of(model, ranks, step).backward()
                optimizer.step()
                second.step()

        assert_same_outcome(rank, size, loop)


def test_two_optimizers_may_share_a_frozen_parameter_that_has_a_gradient_on_one_rank(job):
    @job.run
    def _(rank, size):
        for holder in range(size):
            shared, first, second, late = (torch.ones(1, requires_grad=True) for _ in range(4))
            optimizers = [
                hvd.DistributedOptimizer(torch.optim.SGD(each, lr=1), shard_state=True)
                for each in ([first, shared], [shared, second, late])
            ]
            shared.requires_grad_(False)
            shared.grad = torch.full((1,), float(size)) if rank == holder else None
            (first + second + (0 if rank == holder else late)).backward()
            for each in optimizers:
                each.step()
            assert shared.item() == -1


@pytest.mark.extended
def test_a_compiled_step(job):
    @job.run
    def _(rank, size):
        def loop(model, optimizer, ranks):
            step = torch.compile(lambda: optimizer.step(), backend="eager")
            for number in range(3):
                optimizer.zero_grad()
                loss_of(model, ranks, number).backward()
                step()

        assert_same_outcome(rank, size, loop, sgd)


def test_a_process_set(job):
    @job.run
    def _(rank, size):
        members = hvd.add_process_set([0, 2])
        model, optimizer, alone, plain = sharded_twins(Net(), adamw, process_set=members)
        train(optimizer, [rank], with_rare_layer(model))
        train(plain, [0, 2] if members.included() else [rank], with_rare_layer(alone))
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
        torch.testing.assert_close(hvd.full_state_dict(optimizer)["state"], plain.state_dict()["state"])
        hvd.remove_process_set(members)


def test_an_optimizer_whose_eval_moves_the_weights_by_its_state(job):
    class Averaging(optim.SGD):
        def eval(self):
            for parameter, state in self.state.items():
                parameter.detach().sub_(state["momentum_buffer"])

    @job.run
    def _(rank, size):
        def loop(model, optimizer, ranks):
            train(optimizer, ranks, with_rare_layer(model))
            optimizer.eval()

        assert_same_outcome(rank, size, loop, lambda model: Averaging(model.parameters(), 0.1, 0.9))


def test_what_cannot_work_is_refused_by_name(job):
    class SAM(optim.SGD):
        def first_step(self):
            pass

    class Adaptive(optim.SGD):
        """As in Prodigy and D-Adaptation, a sum over all tensors changes the step, but only in time."""

        def step(self):
            for group in self.param_groups:
                total = sum(float(each.grad.abs().sum()) for each in group["params"] if each.grad is not None)
                group["total"] = group.get("total", 0.0) + total
            super().step()

    class Lookahead(optim.SGD):
        def __init__(self, params):
            self.base = optim.Adam(params)
            super().__init__(self.base.param_groups)

    @job.run
    def _(rank, size):
        model = Net()
        wrap = functools.partial(hvd.DistributedOptimizer, shard_state=True)
        for make in (optim.LBFGS, SAM, Adaptive, Lookahead, functools.partial(Lamb, lr=0.0, max_norm=1.0)):
            optimizer = make(model.parameters())
            with pytest.raises(
                ValueError, match=f"shard_state=True cannot work with {type(optimizer).__name__}"
            ):
                wrap(optimizer)
        with pytest.raises(ValueError, match="needs op=Average or op=Sum, not op=Adasum"):
            wrap(sgd(model), op=hvd.Adasum)
        with pytest.raises(TypeError, match="shard_state must be True or False"):
            wrap(sgd(model), shard_state="no")
        optimizer = wrap(inner := sgd(model))
        with pytest.raises(RuntimeError, match="state is sharded, so step with the DistributedOptimizer"):
            inner.step()
        with optimizer.no_sync():
            model(rank).backward()
        with (
            optimizer.skip_synchronize(),
            pytest.raises(RuntimeError, match="cannot step by its own gradients"),
        ):
            optimizer.step()


def test_a_rank_that_has_joined_cannot_update_its_share(job):
    @job.run
    def _(rank, size):
        model, optimizer, *_ = sharded_twins(Net())
        if rank:
            model(rank).backward()
            with pytest.raises(hvd.MismatchError, match=r"needs every rank, but rank 0 called join\(\)"):
                optimizer.step()
        hvd.join()
