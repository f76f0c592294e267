"""Loops that add parameters to an optimizer, remove them, or move them to another."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.optim import SGD

import engine.torch as hvd
from engine.training import adapter
from support.models import Net, assert_equal_models, sgd, train, with_rare_layer


@pytest.mark.parametrize("how", ["assign", "assign on the wrapped", "append", "insert", "replace", "load"])
def test_parameters_that_come_later_are_reduced(pair, how):
    @pair.run
    def _(rank, size):
        nets = Net(), Net()
        for net, ranks in zip(nets, ([rank], range(size)), strict=True):
            inner = SGD(net.last.parameters(), lr=0.1, momentum=0.5)
            optimizer = hvd.DistributedOptimizer(inner, groups=1) if net is nets[0] else inner
            train(optimizer, ranks, with_rare_layer(net), steps=1)
            net.zero_grad()
            group = {**optimizer.param_groups[0], "params": [*net.first.parameters(), *net.rare.parameters()]}
            if how == "load":
                inner.load_state_dict({**inner.state_dict(), "state": {}})
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            if how in ("append", "load"):
                optimizer.param_groups.append(group)
            elif how == "insert":
                optimizer.param_groups[0]["params"][:0] = group["params"]
            elif how == "replace":
                net.last.weight = nn.Parameter(net.last.weight.detach() / 2)
                optimizer.param_groups[0]["params"][0] = net.last.weight
            else:
                (optimizer if how == "assign" else inner).param_groups = [*optimizer.param_groups, group]
            train(optimizer, ranks, with_rare_layer(net))
        assert_equal_models(*nets)


def test_a_parameter_may_be_given_to_a_second_optimizer(pair):
    """The pass reaches the first optimizer, and all its parameters, before it reaches the second."""

    @pair.run
    def _(rank, size):
        def trained(wrap, ranks):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
            inner, outer = (wrap(SGD(layer.parameters(), lr=0.1)) for layer in model)
            for step in range(3):
                if step == 1:
                    inner.param_groups[0]["params"].append(model[1].bias)
                model.zero_grad()
                model(torch.tensor([[each + 1.0] * 3 for each in ranks]).double()).square().mean().backward()
                inner.step()
                outer.step()
            return model

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(adapter, "overlaps_on_cpu", lambda: True)
            assert_equal_models(trained(hvd.DistributedOptimizer, [rank]), trained(lambda x: x, range(size)))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_parameter_may_move_between_optimizers_that_sum(pair, set_to_none):
    @pair.run
    def _(rank, size):
        nets = Net(), Net()
        for net, ranks in zip(nets, ([rank], range(size)), strict=True):
            old, new = optimizers = [sgd(net.first), sgd(net.last)]
            if net is nets[0]:
                old, new = optimizers = [hvd.DistributedOptimizer(each, op=hvd.Sum) for each in optimizers]
            for step in range(3):
                if step == 1:
                    new.param_groups[0]["params"].append(old.param_groups[0]["params"].pop())
                    old.param_groups[0]["params"].append(new.param_groups[0]["params"].pop(0))
                net.zero_grad(set_to_none)
                sum(map(net, ranks)).backward()
                old.step()
                new.step()
        assert_equal_models(*nets)


def two_optimizers(**options):
    """Three parameters, of which the old optimizer holds the first two, and a function that moves one."""
    kept, moved, other = (torch.zeros(1, requires_grad=True) for _ in range(3))
    old, new = (hvd.DistributedOptimizer(SGD(each, lr=1), **options) for each in ([kept, moved], [other]))

    def move():
        new.param_groups[0]["params"].append(old.param_groups[0]["params"].pop())

    return kept, moved, other, old, new, move


def test_a_parameter_may_move_between_two_passes(pair):
    @pair.run
    def _(rank, size):
        kept, moved, other, old, new, move = two_optimizers(backward_passes_per_step=2)
        (kept + other + (4 * moved if rank == 0 else 0)).backward()
        move()
        (kept + other + moved).backward()
        old.step()
        new.step()
        assert moved.item() == -3


def test_a_moved_parameter_is_right_if_a_rank_does_not_reach_its_old_optimizer(pair):
    @pair.run
    def _(rank, size):
        kept, moved, other, old, new, move = two_optimizers()
        move()
        moved.grad = torch.full((1,), 4.0 * rank)
        (other + kept if rank == 0 else other + 0).backward()
        old.step()
        new.step()
        assert moved.item() == -2


def test_a_move_after_only_some_ranks_have_sent_the_gradient_is_refused(pair):
    @pair.run
    def _(rank, size):
        kept, moved, other, old, _, move = two_optimizers()
        (moved if rank == 0 else other + 0).sum().backward()
        move()
        kept.sum().backward()
        with pytest.raises(RuntimeError, match="only some ranks had sent") if rank else nullcontext():
            old.step()


def test_a_sum_that_moves_to_another_optimizer_is_not_summed_again(pair):
    @pair.run
    def _(rank, size):
        kept, moved, other, old, new, move = two_optimizers(op=hvd.Sum, backward_passes_per_step=2)
        (kept + moved + other).backward()
        move()
        old.step()
        with pytest.raises(RuntimeError, match="is already reduced"):
            new.step()


@pytest.mark.parametrize("is_cleared", [False, True])
def test_a_sum_that_a_removed_parameter_has_kept_is_not_summed_again(pair, is_cleared):
    @pair.run
    def _(rank, size):
        kept, moved, _, old, _, _ = two_optimizers(op=hvd.Sum)
        for step in range(3):
            old.param_groups[0]["params"] = [kept] if step == 1 else [kept, moved]
            if is_cleared and step:
                moved.grad.zero_()
            kept.grad = None
            (kept + moved).backward()
            is_refused = step == 2 and not is_cleared
            with pytest.raises(RuntimeError, match="is already reduced") if is_refused else nullcontext():
                old.step()
        assert moved.item() == (-4 if is_cleared else -2)


@pytest.mark.parametrize("clearing", ["none", "in place", "to None"])
def test_a_discarded_gradient_that_zero_grad_has_missed_is_never_used(pair, clearing):
    @pair.run
    def _(rank, size):
        kept, moved, other, old, new, move = two_optimizers()
        (kept + moved).backward()
        move()
        old.zero_grad()
        if clearing != "none":
            new.zero_grad(set_to_none=clearing == "to None")
        (other + moved * rank).backward()
        with pytest.raises(RuntimeError, match="partly reduced") if clearing == "none" else nullcontext():
            new.step()
        assert moved.item() == (0 if clearing == "none" else -0.5)
