"""Checking modules against the table of Horovod's interface. Horovod's own Python 3.9 runs this too."""

import functools
import importlib
import inspect
import re
import sys
from pathlib import Path

_ENTRY = re.compile(r"(?:(\w+)\(\)\.)?([\w.]+)(?:\((.*)\)| = (\d+))?")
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


def faults(parts, instances=None):
    """What is wrong with the modules of these parts of Horovod. `instances` stand for each `Maker()`."""
    chosen = {name: entries for name, entries in table().items() if [*name.split("."), ""][1] in parts}
    assert chosen
    found = []
    for name, entries in chosen.items():
        module = importlib.import_module(name)
        home = importlib.import_module(".".join(name.split(".")[:2]))
        for entry in entries:
            try:
                _check(module, entry, vars(home), instances)
            except (AssertionError, AttributeError) as error:
                found.append(f"{name}.{_ENTRY.fullmatch(entry)[2]}: {error}")
    return found


def _check(module, entry, constants, instances):
    maker, path, parameters, value = _ENTRY.fullmatch(entry).groups()
    found = functools.reduce(getattr, path.split("."), instances[maker](module) if maker else module)
    if value is not None:
        assert type(found) is int and found == int(value), f"it is {found!r}"
    if parameters is not None:
        expected = inspect.signature(eval(f"lambda {parameters}: None", dict(constants)))
        _compare(list(expected.parameters.values()), list(inspect.signature(found).parameters.values()))


def _compare(expected, actual):
    """Every call that Horovod takes must mean the same. More parameters may follow, if they are optional."""
    actual = [each.replace(annotation=each.empty) for each in actual if each.name != "self"]
    if [each.kind for each in actual] == list(_MANY) and "engine" not in sys.modules:
        return  # Horovod passes on some functions' arguments unseen
    named = [each for each in expected if each.kind not in _MANY]
    for place, each in enumerate(named):
        is_required = each.default is each.empty  # then a default of ours does no harm
        own = [one.replace(default=one.empty) if is_required else one for one in actual[place : place + 1]]
        assert own == [each], f"in place of {each}, it has {own}"
    rest = actual[len(named) :]
    assert all(each.kind in _MANY or each.default is not each.empty for each in rest), f"it needs {rest}"
    assert {each.kind for each in expected if each.kind in _MANY} <= {each.kind for each in rest}, (
        "no * or **"
    )
