"""Loops that use gradients outside `step()`, or nest backward passes."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

import engine.torch as hvd
from engine.torch import _aliasing
from engine.torch._checksums import checksums
from engine.training import _gradient_tracker
from support.models import Net, adamw, assert_equal_models, sgd, train, twins, with_rare_layer
from support.ranks import Job, counters
from support.sharpness import SharpnessAware, SharpnessAwareInOne, ascend

CHANGED, USED = "changed while it was being reduced", "read before it was reduced"


def both(rank, size, pair):
    """(model, optimizer, ranks) for this rank, and for the one process."""
    return [(*pair[:2], [rank]), (*pair[2:], range(size))]


def backward(model, ranks, seed=0):
    (sum(model(100 * seed + each) for each in ranks) / len(ranks)).backward()


@pytest.mark.parametrize("form", ["closure", "closure in one", "halves"])
def test_sharpness_aware_minimisation(pair, form):
    @pair.run
    def _(rank, size):
        kind = SharpnessAwareInOne if form == "closure in one" else SharpnessAware
        nets = twins(Net(), lambda net: kind(net.parameters(), lr=0.1, momentum=0.5))
        for net, optimizer, ranks in both(rank, size, nets):
            optimizer.load_state_dict(optimizer.state_dict())
            for step in range(4):
                optimizer.zero_grad()
                backward(net, ranks, step)
                if form == "halves":
                    optimizer.first_step(zero_grad=True)
                    backward(net, ranks, step)
                    optimizer.second_step()
                else:
                    optimizer.step(lambda arguments=(net, ranks, step): backward(*arguments))
                optimizer.param_groups[0]["lr"] /= 2
        assert_equal_models(nets[0], nets[2])


def test_sharpness_aware_steps_that_cannot_be_right_are_refused(pair):
    @pair.run
    def _(rank, size):
        def make(net):
            return SharpnessAware(net.parameters(), lr=0.1)

        with pytest.raises(RuntimeError, match=r"call step\(closure\) and not first_step"):
            twins(Net(), make, op=hvd.Adasum)[1].first_step()

        net, optimizer, *_ = twins(Net(), make)
        if rank:
            net(0).backward()
        with pytest.raises(hvd.MismatchError, match=r"some stepped .* gradients from before step\(closure\)"):
            for _ in range(2):
                optimizer.step(lambda: net(0).backward())


@pytest.mark.parametrize("who", ["the wrapped optimizer", "code outside"])
def test_stepping_by_unreduced_gradients_is_refused(pair, who):
    @pair.run
    def _(rank, size):
        net = Net()
        inner = adamw(net)
        optimizer = hvd.DistributedOptimizer(inner, net.named_parameters())
        net(rank).backward()
        inner.step() if who == "the wrapped optimizer" else ascend(net.parameters())
        with pytest.raises(RuntimeError, match=f"first.weight' was {USED}"):
            optimizer.zero_grad()


@pytest.mark.parametrize("place", ["in place", "in a copy", "in a flat buffer", "not yet sent", "shared"])
def test_changing_an_unreduced_gradient_is_refused(pair, place):
    """Gradients are reduced in copies if PyTorch cannot count a storage's users, as 2.1 cannot."""

    @pair.run
    def _(rank, size):
        with pytest.MonkeyPatch.context() as patch:
            if place == "in a copy":
                patch.setattr(_aliasing, "_SOLE_USER", None)
            for how in ("clip", "clamp .data", "assign .data", "replace", "flat", "look"):
                net, flat = Net(), torch.zeros(9, dtype=torch.float64)
                if place != "not yet sent":
                    del net.unused
                if place == "in a flat buffer":
                    net.last.weight.grad, net.last.bias.grad = flat[None, :8], flat[8:]
                elif how == "flat":
                    continue
                _, optimizer, alone, plain = twins(net)
                others = [hvd.DistributedOptimizer(sgd(net)) for _ in range(place == "shared")]
                backward(net, [rank])
                grad = net.last.weight.grad
                if how == "look":
                    copies = [grad.data, grad * 1, copy.deepcopy(grad), pickle.loads(pickle.dumps(grad))]
                    assert {type(each) for each in copies} == {torch.Tensor}
                    assert repr(grad).startswith("tensor(") and grad.numpy().shape == grad.shape
                    optimizer.step()
                    backward(alone, range(size))
                    plain.step()
                    assert_equal_models(net, alone)
                    assert type(net.last.weight.grad) is torch.Tensor
                    continue
                if how == "clip":
                    nn.utils.clip_grad_norm_(net.parameters(), 1e-3)
                elif how == "clamp .data":
                    grad.data.clamp_(-1e-3, 1e-3)
                elif how == "assign .data":
                    grad.data = grad / 2
                elif how == "replace":
                    net.last.weight.grad = grad / 2
                else:
                    flat.mul_(0.5)
                with pytest.raises(RuntimeError, match=CHANGED):
                    optimizer.synchronize()
                del others


def test_optimizers_may_keep_their_gradients_in_one_buffer(pair):
    @pair.run
    def _(rank, size):
        weights, flat = [torch.ones(2, requires_grad=True) for _ in range(2)], torch.zeros(4)
        for weight, part in zip(weights, flat.split(2), strict=True):
            weight.grad = part
        optimizers = [hvd.DistributedOptimizer(SGD([each], lr=1)) for each in weights]
        (weights[0] * rank + weights[1] * 4 * rank).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        assert torch.cat(weights).tolist() == [0.5, 0.5, -1, -1]


@pytest.mark.parametrize("holder", ["the same", "a new one", "another"])
def test_a_sum_that_was_not_cleared_is_refused(pair, holder):
    @pair.run
    def _(rank, size):
        net, optimizer, *_ = twins(Net(), op=hvd.Sum)
        for _ in range(2):
            net.zero_grad(set_to_none=False)
            net(rank).backward()
            optimizer.step()
        if holder == "a new one":
            optimizer = hvd.DistributedOptimizer(sgd(net), net.named_parameters(), op=hvd.Sum)
        elif holder != "the same":
            other = hvd.DistributedOptimizer(sgd(nn.Linear(1, 1)), op=hvd.Sum)
            other.param_groups[0]["params"].append(optimizer.param_groups[0]["params"].pop(0))
            optimizer.zero_grad()
        with pytest.raises(RuntimeError, match=r"'first\.weight' is already reduced"):
            net(rank).backward()


def test_a_second_step_on_one_sum_is_warned_of(pair):
    @pair.run
    def _(rank, size):
        weight = torch.zeros((), requires_grad=True)
        optimizer = hvd.DistributedOptimizer(SGD([weight], lr=1), [("weight", weight)], op=hvd.Sum)
        weight.backward()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            optimizer.step()
            weight.grad.fill_(10)
            optimizer.step()
        assert weight == -22
        with pytest.warns(UserWarning, match="'weight' is already reduced"):
            optimizer.step()


def test_a_pass_that_reaches_a_shared_parameter_twice_counts_once(pair):
    """A rank that counted two would reduce before the closure, and the others after it."""

    @pair.run
    def _(rank, size):
        weight = torch.zeros((), requires_grad=True)
        optimizers = [hvd.DistributedOptimizer(SGD([weight], lr=1), backward_passes_per_step=2) for _ in "ab"]
        hidden = torch.ones((), requires_grad=True)
        for _ in range(1 + rank):
            hidden = checkpoint(lambda each: each + weight, hidden, use_reentrant=True)
        hidden.backward()

        def closure():
            weight.grad = None
            (weight * 10 * rank).backward()

        optimizers[1].step(closure)
        assert weight == -5


class Siamese(nn.Module):
    """The encoder's last use is outside any checkpoint, so its first gradient comes in the outer pass."""

    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.table = nn.Linear(3, 3).double(), nn.Embedding(9, 3, sparse=sparse).double()

    def encode(self, hidden, row):
        return self.encoder(hidden + self.table(torch.tensor([row]))).tanh()

    def forward(self, seed, rank, is_checkpointed):
        hidden = torch.full((1, 3), seed / 300, dtype=torch.float64, requires_grad=True)
        for row in range(2 * rank):
            if is_checkpointed:
                hidden = checkpoint(self.encode, hidden, row, use_reentrant=True)
            else:
                hidden = self.encode(hidden, row)
        return self.encode(hidden, 8).square().sum()


@pytest.mark.parametrize(
    "options", [{}, {"groups": 1}, {"backward_passes_per_step": 2}, {"sparse": 1}], ids=str
)
def test_an_encoder_that_is_checkpointed_several_times(pair, options):
    @pair.run
    def _(rank, size):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_gradient_tracker, "_BUCKET_BYTES", 1)
            model = Siamese(bool(options.pop("sparse", 0)))
            _, optimizer, alone, plain = twins(model, lambda net: SGD(net.parameters(), lr=0.1), **options)
            passes = options.get("backward_passes_per_step", 1)
            train(optimizer, [rank], lambda seed, _, each: model(seed, each, True), passes=passes)
            train(plain, range(size), lambda seed, _, each: alone(seed, each, False), passes=passes)
            assert_equal_models(model, alone)
            assert model.table.weight.grad.is_sparse == model.table.sparse

            before = counters()  # it has learnt which gradients to hold back, so there is no remainder
            train(optimizer, [rank], lambda seed, _, each: model(seed, each, True), 1, passes)
            assert sum(counters()[key] - before[key] for key in ("hits", "misses")) <= 3 + 1
            with pytest.raises(AssertionError, match="more than backward_passes_per_step"):
                for _ in range(1 + passes):
                    model(0, 1, True).backward()
            optimizer.zero_grad()


def test_checkpointed_encoders_may_be_stepped_in_any_order(pair):
    """The maximum of two halves is not that of the whole, so with that op no gradient leaves early."""

    @pair.run
    def _(rank, size):
        pairs = [twins(nn.Linear(1, 1, bias=False), op=hvd.Max) for _ in range(2)]
        for net, *_ in pairs:
            inputs = torch.tensor([[1.0, 8.0], [4.0, 2.0]][rank], requires_grad=True).split(1)
            sum(checkpoint(net, each, use_reentrant=True) for each in inputs).backward()
        for net, optimizer, *_ in pairs[:: -1 if rank else 1]:
            optimizer.synchronize()
            assert net.weight.grad.item() == 9


def test_passes_may_reach_cleared_optimizers_in_any_order(pair):
    @pair.run
    def _(rank, size):
        nets = nn.ModuleList([Net(0), Net(1)])
        pairs = [twins(net) for net in nets]
        for _ in range(2):
            nets.zero_grad()
            sum(net(rank) for net in nets[:: -1 if rank else 1]).backward()
        for net, optimizer, alone, plain in pairs:
            backward(alone, range(size))
            optimizer.step()
            plain.step()
            assert_equal_models(net, alone)


def test_a_failed_used_parameter_map_leaves_nothing_in_flight(pair):
    @pair.run
    def _(rank, size):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_gradient_tracker, "_BUCKET_BYTES", 1)
            net = nn.Sequential(nn.Embedding(2, 1, sparse=True), nn.Linear(1, 1), nn.Linear(1, 1))
            everything = [*net[1].parameters(), *net[2].parameters(), net[0].weight]

            def make(parameters):
                return twins(net, lambda _: SGD(parameters, lr=0), prefix="x", groups=[everything[2:4]])[1]

            optimizer = make(everything[: 1 if rank else 5])
            net(torch.tensor([rank])).backward()
            with pytest.raises(hvd.MismatchError, match="parameters differs: rank 0 has 5, rank 1 has 1"):
                optimizer.step()
            if rank:
                del optimizer
                optimizer = make(everything)
            optimizer.zero_grad()
            (net(torch.tensor([rank])) * (10 + rank)).backward()
            optimizer.step()
            assert net[2].bias.grad.item() == 10.5
            assert net[0].weight.grad.to_dense().all()


def test_a_gradient_that_one_rank_cannot_send_fails_on_all(pair):
    @pair.run
    def _(rank, size):
        net = nn.Sequential(nn.Embedding(3, 1, sparse=rank == 0), nn.Linear(1, 1))
        optimizer = hvd.DistributedOptimizer(sgd(net), net.named_parameters(), groups=1)
        net(torch.tensor([rank])).backward()
        with pytest.raises(hvd.MismatchError if rank else ValueError, match=r"0\.weight"):
            optimizer.step()
        net[0].sparse = False
        optimizer.zero_grad()
        net(torch.tensor([rank])).backward()
        optimizer.step()
        assert (net[0].weight.grad != 0).flatten().tolist() == [True, True, False]


def test_checksums_see_bits_swaps_and_signs_but_not_strides():
    values = torch.randn(4, 4093, generator=torch.Generator().manual_seed(0))
    variants = [values, -values, values.flip(0), values.flip(1), values[:3], values.half(), values[0, 0]]
    for bit in range(32):
        variants.append(values.clone())
        variants[-1].view(torch.int32)[bit % 4, bit] ^= torch.tensor(1 << bit).int()
    assert len({checksums(each).numpy().tobytes() for each in variants}) == len(variants)
    halves = values.half().flatten()[1:]
    for one, other in [
        (values, values.t().contiguous().t()),
        (values, values.to_sparse()),
        (halves, halves.clone()),
        (values[:0], values[:0].clone()),
    ]:
        assert torch.equal(checksums(one), checksums(other))


def test_the_replica_check_names_the_parameter_and_the_rank():
    def check(rank, size):
        for op in (hvd.Average, hvd.Adasum):
            net, optimizer, *_ = twins(Net(wide=5000), op=op)
            train(optimizer, [rank], with_rare_layer(net), steps=5)
            net.unused.bias.data += rank == 2
            net.wide.weight.data[77, 1] += 1e-9 * (rank == 2)
            with pytest.raises(
                hvd.MismatchError, match=r"after step 6, .* 'wide.weight' on rank 2 .*\(2 of 10"
            ):
                train(optimizer, [rank], with_rare_layer(net), steps=1)

        net, optimizer, *_ = twins(Net(rank == 1), lambda net: SharpnessAware(net.parameters(), lr=0.1))
        with pytest.raises(hvd.MismatchError, match=r"after step 2, .* 'first.weight' on rank 1 "):
            for half in [optimizer.first_step, optimizer.second_step] * 2:
                net(rank).backward()
                half(zero_grad=True)

    with Job(3, ENGINE_CHECK_REPLICAS=2) as job:
        job.run(check)
