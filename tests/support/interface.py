"""Checking modules against the table of Horovod's interface. Horovod's own Python 3.9 runs this too."""

import functools
import importlib
import inspect
from pathlib import Path

_MANY = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def table():
    """By module: its entries."""
    entries = {}
    for line in Path(__file__).with_name("horovod_interface.txt").read_text().splitlines():
        if line.startswith("["):
            modules = line.strip("[]").split()
        elif line and not line.startswith("#"):
            for module in modules:
                entries.setdefault(module, []).append(line)
    return entries


def faults(parts, instances=None, package="horovod"):
    """What is wrong with the modules of these parts of Horovod. `instances` stand for each `Maker()`."""
    chosen = {name: entries for name, entries in table().items() if [*name.split("."), ""][1] in parts}
    assert chosen
    found = []
    for name, entries in chosen.items():
        module = importlib.import_module(name.replace("horovod", package))
        home = importlib.import_module(".".join(name.split(".")[:2]))
        for entry in entries:
            try:
                _check(module, entry, vars(home), instances)
            except (AssertionError, AttributeError) as error:
                found.append(f"{name}.{entry.rpartition('(')[0] or entry}: {error}")
    return found


def _check(module, entry, constants, instances):
    path, is_callable, parameters = entry.rpartition("(")
    path, is_constant, value = (path or entry).partition(" = ")
    maker, is_made, rest = path.rpartition("().")
    start = instances[maker](module) if is_made else module
    found = functools.reduce(getattr, rest.split("."), start)
    if is_constant:
        assert type(found) is int and found == int(value), f"it is {found!r}"
    if is_callable:
        expected = inspect.signature(eval(f"lambda {parameters[:-1]}: None", dict(constants)))
        _compare(list(expected.parameters.values()), list(inspect.signature(found).parameters.values()))


def _compare(expected, actual):
    """Every call that Horovod takes must mean the same. More parameters may follow, if they are optional."""
    actual = [each.replace(annotation=each.empty) for each in actual if each.name != "self"]
    named = [each for each in expected if each.kind not in _MANY]
    for place, each in enumerate(named):
        assert actual[place : place + 1] == [each], f"in place of {each}, it has {actual[place : place + 1]}"
    rest = actual[len(named) :]
    assert all(each.kind in _MANY or each.default is not each.empty for each in rest), f"it needs {rest}"
    assert {each.kind for each in expected if each.kind in _MANY} <= {each.kind for each in rest}, (
        "no * or **"
    )
