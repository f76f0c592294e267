"""Running a program under Horovod or under the engine, and comparing what its steps gave."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np

from support.loopback import ONLY_LOOPBACK
from support.programs import run
from support.ranks import ROOT, TESTS, VENV

PROGRAMS = Path(__file__).parent / "programs"
HOROVOD = ROOT / "build/horovod/bin"
_VARIABLES = {
    "PYTHONPATH": TESTS,
    "HOROVOD_DYNAMIC_PROCESS_SETS": 1,
    "PYTHONFAULTHANDLER": 1,
    "UCX_HANDLE_ERRORS": "none",  # or the MPI hides where Horovod has crashed
    "OMP_NUM_THREADS": 1,
    "TF_NUM_INTRAOP_THREADS": 1,
    "TF_NUM_INTEROP_THREADS": 2,
    "TF_CPP_MIN_LOG_LEVEL": 2,
}
# A few units in the last place. Training in float32 compounds them, under two versions of a framework.
_TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12, "float": 2e-5}


@functools.cache
def outcomes(program, size, venv):
    """By case, label and rank. `venv` is one of ours, or None for Horovod's."""
    if venv is None:
        launcher = [HOROVOD / "mpirun", "-np", str(size), HOROVOD / "python"]
    else:
        python = VENV / venv / "bin/python"
        launcher = [python, "-m", "engine", "run", "--horovod", "-np", str(size), python]
    with tempfile.TemporaryDirectory() as folder:
        result = run(*ONLY_LOOPBACK, *launcher, PROGRAMS / f"{program}.py", folder, timeout=800, **_VARIABLES)
        if result.returncode:
            return RuntimeError(result.stdout[-1000:] + result.stderr[-4000:])  # returned, to be cached
        found = {}
        for rank in range(size):
            recording = json.loads(Path(folder, f"{rank}.json").read_text())
            assert recording["version"] == 1
            for case, steps in recording["cases"].items():
                for label, outcome in steps.items():
                    found.setdefault(case, {}).setdefault(label, {})[rank] = outcome
    return found


def agree(theirs, ours):
    """An `except` that catches Horovod's exception must catch ours."""
    if theirs["warnings"] != ours["warnings"]:
        return False
    if "raises" in theirs:
        return set(theirs["raises"]) <= set(ours.get("raises", ()))
    return "result" in ours and _equal(theirs["result"], ours["result"])


def _equal(one, other):
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_equal, one, other))
    if not isinstance(one, dict):
        return one == other
    if {*one, *other} == {"list", "tuple"}:  # one step of its own compares those
        return _equal(*one.values(), *other.values())
    if one.keys() != other.keys():
        return False
    key, dtype = ("float", "float") if "float" in one else ("values", one.get("tensor") or one.get("array"))
    if dtype in _TOLERANCES:
        tolerance = _TOLERANCES[dtype]
        is_alike = {**one, key: None} == {**other, key: None}
        return is_alike and np.allclose(one[key], other[key], tolerance, tolerance, equal_nan=True)
    return all(_equal(one[each], other[each]) for each in one)
