"""Random training loops give the result of one process, or an error that says what to do.

LOOPS sets their number, and LOOPS_SEED the seed of the first. A failure prints the loop's actions.
With LOOPS_EDITS=1, the only thing that they dare is to edit optimizers in mid-step, and they do that often.
"""

import contextlib
import copy
import os
import random
import re
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import engine.torch as hvd
from engine.training import _gradient_tracker, adapter
from support.ranks import Job
from support.sharpness import SharpnessAware, SharpnessAwareInOne, ascend, listed

pytestmark = pytest.mark.slow

LOOPS, FIRST = int(os.environ.get("LOOPS", 120)), int(os.environ.get("LOOPS_SEED", 0))
EDITS_OFTEN = os.environ.get("LOOPS_EDITS") == "1"
BLOCKS = 5
NAMED_ERRORS = (
    "more than backward_passes_per_step|was changed while it was being reduced|was read before it was reduced"
    "|is already reduced|between backward|between two backward|out of step|has taken over"
    "|number of parameters differs|another optimizer is still reducing|the job has stalled"
    "|disagree on the owner|partly reduced gradient"
)


class Loop:
    """Every choice comes from the seed, so all ranks and the one process make the same."""

    def __init__(self, seed, ranks, size, is_distributed):
        self.random, self.seed, self.ranks, self.size = random.Random(seed), seed, ranks, size
        self.is_distributed = is_distributed
        self.actions, self.is_sound = [], True  # a loop that is sound must not be refused
        self.is_daring = self.random.random() < 0.3
        self.op = self.choose("op", hvd.Average, hvd.Average, hvd.Sum)
        self.passes = self.choose("passes", 1, 1, 2, 3)
        self.bucket = self.choose("bucket", 1, 200, None)
        self.kind = self.choose("kind", "sgd", "sgd", "adam", "halves", "in one")
        self.shards = self.kind in ("sgd", "adam") and seed % 3 == 0
        self.actions.append(f"shard_state={self.shards}")
        torch.manual_seed(seed)
        self.model = nn.ModuleList(nn.Linear(3, 3, dtype=torch.float64) for _ in range(BLOCKS))
        self.made, self.is_pending = 0, False
        self.optimizers, self.retired = [], []

    def choose(self, what, *choices, daring=()):
        """A daring choice may be refused."""
        is_daring = self.is_daring and daring and self.random.random() < 0.2
        if EDITS_OFTEN:
            is_daring = "move" in daring and self.random.random() < 0.4
        self.is_sound &= not is_daring
        choice = self.random.choice(daring if is_daring else choices)
        self.actions.append(f"{what}={choice}{'!' * bool(is_daring)}")
        return choice

    def make(self, parameters):
        kinds = {"sgd": torch.optim.SGD, "halves": SharpnessAware, "in one": SharpnessAwareInOne}
        if self.kind == "adam":
            optimizer = torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, weight_decay=0.3)
        else:
            optimizer = kinds[self.kind](parameters, lr=0.05, momentum=0.5, weight_decay=0.1)
        names = self.model.named_parameters() if self.choose("named", True, False) else None
        groups = self.choose("groups", None, None, 1, 2)
        self.made += 1
        if not self.is_distributed:
            return optimizer
        options = {"backward_passes_per_step": self.passes, "op": self.op, "groups": groups}
        options["shard_state"] = self.shards
        return hvd.DistributedOptimizer(optimizer, names, prefix=f"{self.seed}.{self.made}", **options)

    def each_in(self, context):
        stack = contextlib.ExitStack()
        for optimizer in self.optimizers if self.is_distributed else ():
            stack.enter_context(getattr(optimizer, context)())
        return stack

    def synchronize(self):
        for optimizer in self.optimizers if self.is_distributed else ():
            optimizer.synchronize()

    def backward(self):
        """Every rank uses the first two blocks, and so every optimizer. The rest of its path is its own."""
        seed = self.choose("data", *range(1000))
        is_alike = self.choose("same path", True, False)
        total = 0
        for rank in self.ranks:
            path = random.Random(seed if is_alike else seed * 10 + rank)
            blocks = [0, 1, *path.choices(range(BLOCKS), k=path.randrange(4))]
            blocks = path.choice([blocks, blocks + list(range(BLOCKS))])
            path.shuffle(blocks)
            generator = torch.Generator().manual_seed(seed * 10 + rank)
            hidden = torch.randn(2, 3, dtype=torch.float64, generator=generator).requires_grad_()
            for block in blocks:
                hidden = self.apply(self.model[block], hidden, path.randrange(8)).tanh()
            total = total + hidden.square().sum()
        (total / (len(self.ranks) if self.op == hvd.Average else 1)).backward()

    def apply(self, block, hidden, how):
        if how > 3 or not self.is_distributed:
            return block(hidden)
        if how == 3:
            return checkpoint(
                lambda each: checkpoint(block, each, use_reentrant=True), hidden, use_reentrant=True
            )
        return checkpoint(block, hidden, use_reentrant=how > 0)

    def accumulate(self, may_change=False):
        with self.each_in("no_sync"):
            for _ in range(self.choose("quiet passes", 0, 0, 0, 1)):
                self.backward()
        short = [] if self.kind == "in one" else [1]  # it needs whole windows before step(closure)
        for number in range(self.choose("passes", self.passes, *short, daring=[1, self.passes + 1])):
            if number and may_change:
                self.change(is_mid_step=True)
            self.backward()

    def clear(self):
        ways = ["optimizers", "optimizers, in place", "module"]
        rest = [] if self.is_pending else ["module, in place", *(["not"] if self.op == hvd.Average else [])]
        how = self.choose("clear", *ways, *rest, daring=["module, in place", "not", "one block"])
        holders = {"o": self.optimizers, "m": [self.model], "n": []}[how[0]]
        for each in [self.model[0]] if how == "one block" else holders:
            each.zero_grad(set_to_none="in place" not in how)
        self.is_pending = False

    def change(self, is_mid_step=False):
        additions = ["assign", "append", "add_param_group", "insert"]
        edits = [*additions, "remove", "replace", "move", "reverse"]
        edits += ["freeze", "unfreeze", "load", "rate", "new optimizer"]
        if is_mid_step or self.is_pending:
            how = self.choose("change", None, daring=edits)
        else:
            shares = ["share"] if self.op == hvd.Average else []
            how = self.choose("change", None, None, *edits, *shares, daring=["share"])
        if how is None:
            return
        number = self.choose("optimizer", *range(len(self.optimizers)))
        optimizer, block = self.optimizers[number], self.model[self.choose("block", *range(2, BLOCKS))]
        name = self.choose("parameter", "weight", "bias")
        parameter, groups = getattr(block, name), optimizer.param_groups
        is_held = any(parameter is each for other in self.optimizers for each in listed(other))
        group = {**groups[0], "params": [parameter]}
        if self.op == hvd.Sum and not is_held and how in (*additions, "move") and parameter.grad is not None:
            self.is_sound &= not parameter.grad.any()  # no optimizer has cleared its last sum
        if how in ("freeze", "unfreeze"):
            block.requires_grad_(how == "unfreeze")
        elif how == "load":
            is_sharded = self.shards and self.is_distributed
            state = hvd.full_state_dict(optimizer) if is_sharded else optimizer.state_dict()
            optimizer.load_state_dict(copy.deepcopy(state))
        elif how == "rate":
            groups[0]["lr"] /= 2
        elif how == "reverse":
            groups[0]["params"].reverse()
        elif how == "new optimizer":
            self.optimizers[number] = self.make(listed(optimizer))
            self.retired += [optimizer] * self.choose("old one lives", True, False)
        elif how == "replace":
            setattr(block, name, new := nn.Parameter(parameter.detach() / 2))
            self.substitute(parameter, [new])
        elif how in ("remove", "move"):
            # An old optimizer that lives is then its only holder, and never steps.
            self.is_sound &= how == "move" or not self.retired
            self.substitute(parameter, [])
            groups[-1]["params"] += [parameter] * (how == "move")
        elif how == "share":
            groups[0]["params"] += [parameter] * all(parameter is not each for each in listed(optimizer))
        elif is_held:
            pass
        elif how == "assign":
            optimizer.param_groups = [*groups, group]
            getattr(optimizer, "base", optimizer).param_groups = optimizer.param_groups
        elif how == "append":
            groups.append(group)
        elif how == "add_param_group":
            optimizer.add_param_group({"params": [parameter]})
        else:
            groups[0]["params"].insert(0, parameter)

    def substitute(self, old, news):
        for optimizer in self.optimizers:
            optimizer.state.pop(old, None)
            for group in optimizer.param_groups:
                group["params"] = [
                    new for each in group["params"] for new in (news if each is old else [each])
                ]

    def held(self):
        return list(dict.fromkeys(each for optimizer in self.optimizers for each in listed(optimizer)))

    def closure(self):
        self.model.zero_grad()
        self.accumulate()

    def step_with_closures(self):
        for optimizer in self.optimizers:
            optimizer.step(self.closure)
        self.is_pending = len(self.optimizers) > 1  # the last closure has given gradients to the first too

    def step_plainly(self):
        daring = ["clip early", "clamp .data", "ascend outside"]
        how = self.choose("step", "step", "step", "look", "clip", "closure", daring=daring)
        if how == "closure":
            self.step_with_closures()
            return
        self.accumulate(may_change=True)
        self.change(is_mid_step=True)
        grads = [each.grad for each in self.held() if each.grad is not None]
        if how == "look" and 0 in self.ranks:
            assert all(each.data.norm().shape == () for each in grads)
        if how == "clip":
            self.synchronize()
        if how in ("clip", "clip early") and (how == "clip" or self.passes == 1):
            nn.utils.clip_grad_norm_(self.held(), 0.1)
        if how == "clamp .data" and self.passes == 1:
            for each in grads:
                each.data.clamp_(-0.01, 0.01)
        if how == "ascend outside":
            starts = ascend(self.held())
            self.closure()
            for each, start in starts.items():
                each.data.copy_(start)
        with self.each_in("skip_synchronize") if how == "clip" else contextlib.nullcontext():
            for optimizer in self.optimizers:
                optimizer.step()

    def step_sharpness_aware(self):
        self.accumulate()
        if self.kind == "in one" or self.choose("halves", True, False):
            self.step_with_closures()
            return
        for optimizer in self.optimizers:
            optimizer.first_step(zero_grad=True)
        self.closure()
        for optimizer in self.optimizers:
            optimizer.second_step()

    def run(self):
        shares = self.choose("blocks", [[0, 1, 2, 3, 4]], [[0, 1, 2]], [[0, 2], [1, 3]], [[0, 3], [1, 2, 4]])
        for share in shares:
            self.optimizers.append(self.make([each for at in share for each in self.model[at].parameters()]))
        for _ in range(4):
            if self.choose("wasted pass", True, False, False, False):
                self.model.zero_grad()
                self.backward()
                self.is_pending = True
                self.clear()
            for action in self.random.sample([self.change, self.clear, self.change], 3):
                action()
            self.step_plainly() if self.kind in ("sgd", "adam") else self.step_sharpness_aware()
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()


def outcome_of(seed, rank, size):
    ours = Loop(seed, [rank], size, is_distributed=True)
    result = refusal = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_gradient_tracker, "_BUCKET_BYTES", ours.bucket or 1 << 30)
        patch.setattr(adapter, "overlaps_on_cpu", lambda: ours.bucket is not None)
        try:
            result = ours.run()
        except (AssertionError, RuntimeError) as error:
            refusal = repr(error)
    try:
        hvd.join()  # a rank that has been refused must not leave the others waiting
    except hvd.StallError as error:
        refusal = repr(error)
        hvd.init()
    reports = hvd.allgather_object((refusal, ours.is_sound, ours.actions))
    if refusals := [report for report in reports if report[0]]:
        refusal, is_sound, actions = min(
            refusals, key=lambda report: (len(report[2]), not re.search(NAMED_ERRORS, report[0]))
        )
        is_fair = not is_sound and re.search(NAMED_ERRORS, refusal)
        return "refused" if is_fair else f"loop {seed}: {refusal} after {', '.join(actions)}"
    expected = Loop(seed, range(size), size, is_distributed=False).run()
    if not torch.allclose(result, expected, rtol=0, atol=1e-9):
        return f"loop {seed} is {(result - expected).abs().max():.2g} off after {', '.join(ours.actions)}"
    return "right"


@pytest.mark.timeout(120 + LOOPS)
def test_random_loops():
    def run(rank, size):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            return [outcome_of(seed, rank, size) for seed in range(FIRST, FIRST + LOOPS)]

    with Job(3, ENGINE_DEADLOCK_TIMEOUT=2) as job:
        everyones = job.run(run, timeout=90 + LOOPS)
    for outcomes in everyones:
        faults = [each for each in outcomes if each not in ("right", "refused")]
        assert len(faults) == 0, "\n".join(sorted(faults, key=len)[:10])
        assert outcomes.count("right") > LOOPS / 2  # three loops in ten dare what may be refused
