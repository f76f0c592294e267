"""Every step of every case gives what it gives under Horovod, but for those of docs/migration.md."""

import re
from fnmatch import fnmatchcase

import pytest

from compat.outcomes import PROGRAMS, agree, outcomes
from support.ranks import ROOT

pytestmark = pytest.mark.timeout(1800)

RUNS = [  # a program, its ranks, and the environment of ours that runs it
    ("on_torch", 2, "."),
    ("on_torch", 3, "."),
    ("on_tensorflow", 2, "tensorflow-oldest"),
    ("on_tensorflow", 2, "tensorflow"),
]
RESULT = "result"
# By the words that start its row in docs/migration.md: the steps that differ, and what ours give.
DIFFERENCES = {
    "What Horovod refuses": {
        "on_torch adasum: * float16": RESULT,
        "on_torch errors: reducescatter min": RESULT,
        "on_torch errors: strided": RESULT,
        "on_torch errors: bool": RESULT,
        "on_torch errors: int8": RESULT,
        "on_torch optimizer_errors: no pairs": RESULT,
        "on_torch optimizer_errors: zero_grad while pending": RESULT,
        "on_torch optimizer_errors: set_to_none": RESULT,
        "on_torch state: generator": RESULT,
        "on_torch state: batch norm": RESULT,
        "on_tensorflow sparse: mixed group": RESULT,
        "on_tensorflow sparse: scaled": RESULT,
    },
    "A parameter that no rank has used": {"on_torch unusual_gradients: used by no rank": RESULT},
    "`broadcast_optimizer_state` before the first step": {"on_torch state: * after 0 steps": RESULT},
    "`BroadcastGlobalVariablesCallback`": {"on_tensorflow callbacks: broadcast from unequal weights": RESULT},
    "A Keras optimizer's `iterations`": {"on_tensorflow keras_optimizers: iterations": RESULT},
    "`Adasum` in a `tf.compat.v1` optimizer": {"on_tensorflow sessions: adasum": RESULT},
    "The results of a group": {"on_torch handles: of a group": RESULT},
    "`included()` of a set that is not registered": {"on_torch process_sets: unregistered included": RESULT},
    "An argument of the wrong type": {
        "on_torch process_sets: not ranks": "TypeError",
        "on_torch state: not parameters": "TypeError",
        "on_tensorflow keras_optimizers: not an optimizer": "TypeError",
    },
    "An unregistered set, or a scalar to gather": {
        "on_torch process_sets: unregistered use": "ValueError",
        "on_torch errors: allgather scalar": "ValueError",
        "on_tensorflow errors: allgather scalar": "InvalidArgumentError",
    },
    "`horovod.keras.allreduce`": {"on_tensorflow interface_table: keras.allreduce": RESULT},
}
KNOWN = {pattern: ours for steps in DIFFERENCES.values() for pattern, ours in steps.items()}


def cases_of(program):
    return re.findall(r"^@case\ndef (\w+)", (PROGRAMS / f"{program}.py").read_text(), re.MULTILINE)


def steps_of(program, size, venv, case):
    found = outcomes(program, size, venv)
    assert isinstance(found, dict), found
    return found.get(case, {})


@pytest.mark.parametrize(
    ("program", "size", "venv", "case"),
    [(*run, case) for run in RUNS for case in cases_of(run[0]) if (case, run[1]) != ("adasum", 3)],
)
def test_the_results_agree(program, size, venv, case, tally):
    theirs, ours = steps_of(program, size, None, case), steps_of(program, size, venv, case)
    assert theirs
    assert {label: list(ranks) for label, ranks in theirs.items()} == {
        label: list(ranks) for label, ranks in ours.items()
    }
    faults = []
    for label, ranks in theirs.items():
        differing = [rank for rank in ranks if not agree(ranks[rank], ours[label][rank])]
        known = [
            kind for pattern, kind in KNOWN.items() if fnmatchcase(f"{program} {case}: {label}", pattern)
        ]
        tally["differ as listed" if known else "agree"] += bool(known) == bool(differing)
        if any("text" in ranks[rank] and ranks[rank] == ours[label][rank] for rank in ranks):
            faults.append(f"{label}: the step itself is broken: {ranks}")  # no message of ours is Horovod's
        if known and not differing:
            faults.append(f"{label}: it is listed as a difference, and agrees")
        faults += [
            f"{label}, on rank {rank}:\n  Horovod: {ranks[rank]}\n  engine:  {ours[label][rank]}"
            for rank in differing
            if not known or known[0] not in ours[label][rank].get("raises", [RESULT])
        ]
    assert not faults, "\n".join(faults)


def test_each_difference_is_on_the_migration_page():
    page = (ROOT / "docs/migration.md").read_text()
    assert [words for words in DIFFERENCES if f"\n| {words}" not in page] == []
