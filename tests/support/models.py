"""A small model, and training it beside a copy in one process."""

import copy

import torch
from torch import nn
from torch.optim import SGD, AdamW

import engine.torch as hvd


class Net(nn.Module):
    """`rare` is used only for some batches, and `unused` for none. `wide` is larger than a bucket."""

    def __init__(self, seed=0, wide=8):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.wide, self.last = nn.Linear(4, 8), nn.Linear(8, wide), nn.Linear(wide, 1)
        self.rare, self.unused = nn.Linear(8, 8), nn.Linear(1, 1)
        self.double()

    def forward(self, seed, rare=True):
        data = torch.randn(5, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        hidden = self.first(data[:, :4]).tanh()
        hidden = self.rare(hidden) if rare else hidden
        return (self.last(self.wide(hidden).tanh()) - data[:, 4:]).square().mean()


def adamw(model):
    return AdamW(model.parameters(), lr=0.01, weight_decay=0.3)


def sgd(model):
    return SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)


def twins(model, make=sgd, **keywords):
    """The model with a distributed optimizer, and a copy with a plain one."""
    alone = copy.deepcopy(model)
    optimizer = hvd.DistributedOptimizer(make(model), model.named_parameters(), **keywords)
    optimizer._reducer._overlaps_on_cpu = True  # so that there are buckets, however few the cores
    return model, optimizer, alone, make(alone)


def sharded_twins(model, make=sgd, **keywords):
    return twins(model, make, shard_state=True, **keywords)


def assert_equal_models(model, alone, tolerance=1e-9):
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=tolerance, atol=tolerance)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    assert torch.equal(hvd.broadcast(flat, 0), flat)


def train(optimizer, ranks, loss, steps=4, passes=1, divisor=None, **zeroing):
    for step in range(steps):
        optimizer.zero_grad(**zeroing)
        for part in range(passes):
            (
                sum(loss(100 * step + 10 * part + rank, step, rank) for rank in ranks)
                / (divisor or len(ranks))
            ).backward()
        optimizer.step()


def with_rare_layer(model):
    return lambda seed, step, rank: model(seed, rare=(step, rank) in [(0, 1), (2, 0), (3, 0), (3, 1)])


def train_both(rank, size, optimizer, model, plain, alone, **loop):
    train(optimizer, [rank], with_rare_layer(model), **loop)
    train(plain, range(size), with_rare_layer(alone), **loop)
    assert_equal_models(model, alone)


def loss_of(model, ranks, step):
    return sum(model(10 * step + rank) for rank in ranks) / len(ranks)


def check_batch_norm(rank, size, device="cpu", shape=(3, 4, 2), offset=0, **options):
    """Against one process, with batches that differ in size. One is empty."""
    torch.manual_seed(0)
    plain = (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(3, **options).to(device, torch.float64)
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    ours = hvd.convert_sync_batchnorm(copy.deepcopy(plain))
    for step in range(3):
        rows = [(step + 2 * each) % 4 + 2 * (each == 0) for each in range(size)]
        batch, weights = torch.randn(2, sum(rows), *shape, dtype=torch.float64).to(device)
        batch = (batch + offset).requires_grad_()
        own = batch.detach().split(rows)[rank].requires_grad_()
        expected, result = plain(batch), ours(own)
        (expected * weights).sum().backward()
        (result * weights.split(rows)[rank]).sum().backward()
        torch.testing.assert_close(result, expected.split(rows)[rank])
        torch.testing.assert_close(own.grad, batch.grad.split(rows)[rank])
    for mine, theirs in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(hvd.allreduce(mine.grad, op=hvd.Sum), theirs.grad, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    torch.testing.assert_close(ours.eval()(batch), plain.eval()(batch))
