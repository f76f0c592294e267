"""`engine.torch.elastic`. Run as a program, this is the training that the first test kills a rank of."""

import copy
import itertools
import runpy
from collections import Counter

import pytest
import torch

import engine.torch as hvd
from engine.torch.elastic import state as states
from support.elastic import Faults, Job, discovery, replacing_rank_0, say
from support.ranks import ROOT

pytestmark = pytest.mark.slow

SAMPLES, BATCH = 23, 4
X, Y = torch.randn(2, SAMPLES, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def new_parts(seed):
    torch.manual_seed(seed)
    body, head = (torch.nn.Linear(3, 3, dtype=torch.float64) for _ in range(2))
    return body, head, torch.optim.Adam(body.parameters(), 0.05)


def loss_of(body, head, rows):
    return (head(body(X[rows]).tanh()) - Y[rows]).square().sum() / BATCH


def replayed(history):
    """In one process."""
    body, head, adam = new_parts(0)
    optimizers = adam, torch.optim.SGD(head.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(adam, 2, 0.9)
    for _, batches in history:
        (sum(loss_of(body, head, rows) for rows in batches) / len(batches)).backward()
        for each in optimizers:
            each.step()
            each.zero_grad()
        scheduler.step()
    return [*body.parameters(), *head.parameters()]


def main():
    faults = Faults()
    hvd.init()
    body, head, adam = new_parts(hvd.rank())
    options = {"backward_passes_per_step": 2, "shard_state": faults.plan["shard_state"]}
    adam = hvd.DistributedOptimizer(adam, body.named_parameters(), **options)
    scheduler = torch.optim.lr_scheduler.StepLR(adam, 2, 0.9)
    sampler = hvd.elastic.ElasticSampler(range(SAMPLES), seed=3)
    state = hvd.elastic.TorchState(
        body, adam, head=head, scheduler=scheduler, sampler=sampler, epoch=0, history=[]
    )

    @hvd.elastic.run
    def train(state):
        sgd = hvd.DistributedOptimizer(torch.optim.SGD(head.parameters(), 0.01), backward_passes_per_step=2)
        first_step = len(state.history)
        while sampler.processed_num < SAMPLES or faults.go_on(len(state.history)):
            sampler.set_epoch(state.epoch)
            for index, rows in enumerate(torch.utils.data.DataLoader(range(SAMPLES), BATCH, sampler=sampler)):
                state.history.append((state.epoch, hvd.allgather_object(rows.tolist())))
                sampler.record_batch(index, BATCH)
                loss_of(body, head, rows[:1]).backward()
                faults.at("step", len(state.history))
                loss_of(body, head, rows[1:]).backward()
                for each in (adam, sgd):
                    each.step()
                    each.zero_grad()
                scheduler.step()
                if len(state.history) == first_step + 1:
                    print("has stepped")
                state.commit()
            state.epoch += 1

    try:
        train(state)
    except hvd.elastic.JobIsOver as over:
        assert over.should_save
        torch.save([each.state_dict() for each in (body, adam, sampler)], faults.folder / "checkpoint")
    weights = [each.tolist() for each in (*body.parameters(), *head.parameters())]
    say(weights=weights, history=state.history)


@pytest.mark.parametrize("shard_state", [False, True])
def test_training_goes_on_alone_and_with_a_newcomer_as_in_one_process(tmp_path, shard_state):
    veteran, newcomer = replacing_rank_0(tmp_path, __file__, step=5, steps=12, shard_state=shard_state)
    assert veteran == newcomer
    check_history(veteran, [2, 1, 2])


@pytest.mark.extended
def test_shares_follow_hosts_that_come_and_go_without_a_failure(tmp_path):
    (tmp_path / "hold").touch()
    flags = "-np", 3, "--min-np", 1, discovery(tmp_path, "localhost:3")
    with Job(tmp_path, *flags, program=__file__, shard_state=True) as job:
        for entries, size in [(3, 2), (5, 4)]:
            job.wait_for("has stepped", entries)
            discovery(tmp_path, f"localhost:{size}")
        job.wait_for("has stepped", 9)
        first, *others = job.finish()
    assert others == [first] * 3
    check_history(first, [3, 2, 4])


def check_history(result, sizes):
    history = result["history"]
    assert [size for size, _ in itertools.groupby(len(batches) for _, batches in history)] == sizes
    for ours, expected in zip(result["weights"], replayed(history), strict=True):
        torch.testing.assert_close(torch.tensor(ours, dtype=torch.float64), expected.detach())
    for _, steps in itertools.groupby(history, key=lambda step: step[0]):
        seen = Counter(row for _, batches in steps for rows in batches for row in rows)
        assert sorted(seen) == list(range(SAMPLES))
        assert seen.total() < SAMPLES + max(sizes)


@pytest.mark.parametrize("shard_state", [pytest.param(False, marks=pytest.mark.extended), True])
def test_the_last_commit_can_be_saved_when_the_job_is_over(tmp_path, shard_state):
    plan = {"faults": [["step", 3, 0, "SIGKILL"]], "shard_state": shard_state}
    job = Job(tmp_path, "-np", 2, "--min-np", 2, program=__file__, **plan)
    (survivor,) = job.finish(137)
    assert len(survivor["history"]) == 2
    body, adam, sampler = torch.load(tmp_path / "checkpoint")
    torch.testing.assert_close(list(body.values()), replayed(survivor["history"])[:2])
    assert [each["step"] for each in adam["state"].values()] == [2, 2]
    assert sampler["processed_num"] == 2 * 2 * BATCH


def test_states_samplers_and_handlers(pair):
    @pair.run
    def _(rank, size):
        sampler = hvd.elastic.ElasticSampler(range(7), shuffle=False)
        assert (list(sampler), len(sampler)) == ([[0, 2, 4, 6], [1, 3, 5, 0]][rank], 4)
        sampler.record_batch(0, 3)
        assert sampler.state_dict() == {"epoch": 0, "processed_num": 6}
        sampler.reset()
        assert list(sampler) == [6]
        sampler.set_epoch(0)
        assert len(sampler) == 4

        class Box:
            content = rank

        class BoxHandler(states.StateHandler):
            def save(self):
                self.saved = self.value.content

            def restore(self):
                self.value.content = self.saved

            def sync(self):
                self.value.content = hvd.broadcast_object(self.value.content)

        torch.manual_seed(rank)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1 + rank, momentum=0.9)
        scaler, box = torch.amp.GradScaler("cpu", 2.0 + rank), Box()

        def step():
            loss = model(torch.randn(4, 2)).exp().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            return loss

        def contents():
            return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], box.content])

        loss = step()
        scaler.update()
        roots, before = hvd.broadcast_object(contents()), states.get_handler_registry()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(states, "_registry", before)
            states.set_handler_registry([(Box, BoxHandler), *before])
            state = hvd.elastic.TorchState(model, optimizer, box=box, scaler=scaler, loss=loss)
        state.sync()
        for _ in range(2):  # a restore must leave the commit as it was
            step()
            box.content = 9
            state.restore()
            torch.testing.assert_close(contents(), roots, rtol=0, atol=0)
        assert (optimizer.param_groups[0]["lr"], scaler.get_scale(), model[0].weight.grad) == (0.1, 2, None)
        assert state.box is box and state.scaler is scaler

        state.model = other = torch.nn.Linear(1, 1)
        kept = other.weight.item()
        other.weight.data += 1
        state.restore()
        assert other.weight.item() == kept


def test_the_example(pair):
    def accuracy(rank, size):
        names = runpy.run_path(str(ROOT / "examples/elastic_digits.py"))
        return (names["model"](names["images"]).argmax(1) == names["labels"]).float().mean().item()

    first, second = pair.run(accuracy)
    assert first == second > 0.9


if __name__ == "__main__":
    main()
