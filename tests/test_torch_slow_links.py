"""`LocalStepsOptimizer` and `Compression.int8` in PyTorch. Run as a program, this is an elastic job."""

import copy
import io

import pytest
import torch

import engine.torch as hvd
from support import slow_links
from support.elastic import Faults, Job, discovery, say
from support.slow_links import MOMENTUM, RATE, START, UNEVEN, UNEVEN_STEPS, assert_as_reference


def new_parts(dtype=torch.float32, inner=None, **options):
    model = torch.nn.Linear(5, 2, bias=False, dtype=dtype)
    inner = torch.optim.SGD(model.parameters(), RATE, MOMENTUM, **inner or {})
    optimizer = hvd.LocalStepsOptimizer(inner, model.named_parameters(), **{"every": 3, **options})
    model.weight.data.copy_(torch.tensor(START.T))  # as a broadcast would, after the optimizer is made
    return model, optimizer


def loss_of(model, step):
    x, y = (torch.tensor(each, dtype=model.weight.dtype) for each in slow_links.batch(step, hvd.rank()))
    return (model(x) - y).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return model.weight.detach().float().T.numpy()


def ranks_agree(model):
    return (
        len({str(each) for each in hvd.allgather_object([each.tolist() for each in model.parameters()])}) == 1
    )


def test_rounds_follow_the_reference(trio):
    @trio.run
    def _(rank, size):
        model, optimizer = new_parts()
        for step in range(8):
            assert_as_reference(train(model, optimizer, [step]), step + 1, 3, "abc")
            assert ranks_agree(model) == (optimizer.steps_in_round == 0) == (step % 3 == 2)
        optimizer.finish_round()
        optimizer.finish_round()
        assert_as_reference(train(model, optimizer, []), 8, 3, "abc", finish=True)


def test_steps_inside_a_round_send_nothing(trio):
    @trio.run
    def _(rank, size):
        train(*new_parts(every=100), range(rank * 5))


def test_one_step_and_plain_outer_sgd_is_data_parallel_training(trio):
    @trio.run
    def _(rank, size):
        model, optimizer = new_parts(every=1, outer=lambda parameters: torch.optim.SGD(parameters, 1.0))
        twin = copy.deepcopy(model)
        usual = hvd.DistributedOptimizer(torch.optim.SGD(twin.parameters(), RATE, MOMENTUM))
        schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (optimizer, usual)]
        for step in range(4):
            optimizer.step(lambda: (optimizer.zero_grad(), loss_of(model, step).backward()))  # noqa: B023
            train(twin, usual, [step])
            for each in schedulers:
                each.step()
        torch.testing.assert_close(model.weight, twin.weight)


def test_a_checkpoint_in_the_middle_of_a_round(trio):
    @trio.run
    def _(rank, size):
        model, optimizer = new_parts()
        train(model, optimizer, range(4))
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        model, optimizer = new_parts()
        model.load_state_dict(weights)
        optimizer.load_state_dict(copy.deepcopy(state))
        assert_as_reference(train(model, optimizer, range(4, 9)), 9, 3, "abc")

        model, optimizer = new_parts()  # only rank 0 has the file
        if rank == 0:
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        train(model, optimizer, range(4, 6))
        assert optimizer.steps_in_round == 0 and ranks_agree(model)

        plain = torch.optim.SGD(model.parameters(), 1)
        plain.load_state_dict(state)
        optimizer.load_state_dict(plain.state_dict())
        assert not optimizer.outer.state and optimizer.param_groups[0]["lr"] == RATE
        with pytest.raises(ValueError, match="later release"):
            optimizer.load_state_dict(state | {"local_steps": {"version": 2}})


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_grad_scaler_skips_on_one_rank_counts(trio, fused):
    @trio.run
    def _(rank, size):
        model, optimizer = new_parts(inner={"fused": fused})
        scaler = torch.amp.GradScaler("cpu", 64.0)
        for step in range(9):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (torch.inf if (rank, step) == (1, 4) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            assert ranks_agree(model) == (step % 3 == 2) and model.weight.isfinite().all()
            if step == 2:
                assert_as_reference(train(model, optimizer, []), 3, 3, "abc")


def test_frozen_added_and_half_precision_parameters(trio):
    @trio.run
    def _(rank, size):
        model, optimizer = new_parts(torch.bfloat16)
        assert_as_reference(train(model, optimizer, range(6)), 6, 3, "abc", atol=0.05)
        extra = torch.nn.Parameter(torch.ones(3), requires_grad=False)
        optimizer.add_param_group({"params": [extra]})
        train(model, optimizer, range(4))
        extra.requires_grad = True
        extra.grad = torch.full((3,), float(rank))
        optimizer.step()
        extra.requires_grad = False
        train(model, optimizer, range(1))
        torch.testing.assert_close(extra, torch.full((3,), 1 - 0.7 * 1.9 * RATE))
        train(model, optimizer, range(3))
        torch.testing.assert_close(extra, torch.full((3,), 1 - 0.7 * 1.9 * RATE))


@pytest.mark.slow
def test_ranks_of_a_host_average_every_step_and_int8_joins_the_hosts(trio, on_hosts):
    @on_hosts(trio, "aba").run
    def _(rank, size):
        assert_as_reference(train(*new_parts(average_within_hosts=True), range(8)), 8, 3, "aba")
        model, optimizer = new_parts(average_within_hosts=True, compression=hvd.Compression.int8)
        weights = train(model, optimizer, range(9))
        assert_as_reference(weights, 9, 3, "aba", atol=0.01)
        assert abs(weights - slow_links.local_steps(9, 3, "aba")[0]).max() > 1e-5 and ranks_agree(model)
        hvd.remove_process_set(hvd.add_process_set([0, 2]))  # the host's own set is not in its way


def descend_unevenly(**options):
    weight = torch.nn.Parameter(torch.zeros(256))
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD([weight], 1), compression=hvd.Compression.int8, **options
    )
    for _ in range(UNEVEN_STEPS):
        optimizer.zero_grad()
        (weight * torch.tensor(UNEVEN)).sum().backward()
        optimizer.step()
    return weight.detach()


@pytest.mark.slow
def test_an_optimizer_carries_the_errors_of_int8(trio, on_hosts):
    @on_hosts(trio, "abc").run
    def _(rank, size):
        slow_links.assert_errors_were_carried(descend_unevenly())
        weight = torch.nn.Parameter(torch.ones(300))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), compression=hvd.Compression.int8)
        scaler = torch.amp.GradScaler("cpu", 64.0)
        for factor, expected in (torch.inf if rank == 1 else 1, 1.0), (1, 0.0):
            optimizer.zero_grad()
            scaler.scale(weight[0] * factor + weight[1:].sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            torch.testing.assert_close(weight.detach(), torch.full((300,), expected), atol=0.01, rtol=0)


def test_int8_on_one_host(trio):
    @trio.run
    def _(rank, size):
        torch.testing.assert_close(descend_unevenly(), torch.tensor(-UNEVEN_STEPS * UNEVEN))
        values = torch.tensor(UNEVEN, requires_grad=True)
        result = hvd.allreduce(values, compression=hvd.Compression.int8)
        torch.testing.assert_close(result, values.round())
        result.sum().backward()
        torch.testing.assert_close(values.grad, torch.ones(256))


def test_bad_arguments_are_refused(trio):
    @trio.run
    def _(rank, size):
        def sgd():
            return torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1)

        int8 = {"compression": hvd.Compression.int8}
        for call, message in [
            (lambda: hvd.DistributedOptimizer(sgd(), op=hvd.Adasum, **int8), "int8 needs op=Average"),
            (lambda: hvd.DistributedOptimizer(sgd(), shard_state=True, **int8), "not go with shard_state"),
            (lambda: new_parts(every=0), "every must be"),
            (lambda: new_parts(outer=sgd()), "outer must take parameters"),
            (lambda: new_parts(outer=lambda parameters: None), "expected a torch.optim.Optimizer"),
            (lambda: hvd.LocalStepsOptimizer(torch.nn.ReLU()), "inner must be"),
            (
                lambda: hvd.LocalStepsOptimizer(hvd.DistributedOptimizer(sgd(), shard_state=True)),
                "shard_state",
            ),
            (lambda: hvd.DistributedOptimizer(new_parts()[1]), "distributed already"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                call()


def main():
    faults = Faults()
    hvd.init()
    model, optimizer = new_parts(average_within_hosts=True, compression=hvd.Compression.int8)

    @hvd.elastic.run
    def run(state):
        while faults.go_on(len(state.sizes)) or optimizer.steps_in_round:
            assert optimizer.steps_in_round == len(state.sizes) % 3
            faults.at("step", len(state.sizes))
            train(model, optimizer, [len(state.sizes)])
            state.sizes.append(hvd.size())
            state.commit()
            if hvd.size() == 4:
                print("has grown")

    run(state := hvd.elastic.TorchState(model, optimizer, sizes=[]))
    say(weights=model.weight.tolist(), sizes=sorted(set(state.sizes)))


@pytest.mark.slow
@pytest.mark.needs("gloo")
def test_an_elastic_job_loses_and_gains_ranks_in_the_middle_of_rounds(tmp_path):
    (tmp_path / "hold").touch()
    flags = "-np", 3, "--min-np", 2, discovery(tmp_path, "localhost:2\n127.0.0.2:1")
    with Job(tmp_path, *flags, program=__file__, faults=[["step", 4, 0, "SIGKILL"]]) as job:
        job.wait_for("stays out")
        discovery(tmp_path, "localhost:2\n127.0.0.2:3")  # a slot of the first stays out
        job.wait_for("has grown", 4)
        first, *others = job.finish()
    assert others == [first] * 3 and first["sizes"][-2:] == [3, 4]


if __name__ == "__main__":
    main()
