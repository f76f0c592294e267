"""Request names for parameters: the same on every rank, and unique among the live trainers."""

import functools
import gc
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from engine.core.session._process_set import ProcessSet, global_process_set

_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "#": "%23"})
_made: Counter[tuple[str, tuple[int, ...]]] = Counter()  # counts the labels by kind and process set
_live: "weakref.WeakSet[Namespace]" = weakref.WeakSet()
# The key of each parameter under each prefix. Without it, a later trainer of only some of the parameters
# would number them anew.
_keys_so_far: "weakref.WeakKeyDictionary[Any, dict[str, str]]" = weakref.WeakKeyDictionary()


def escape(prefix: str | None) -> str:
    """Escape the separators in a prefix, so that "a/b" + "c" cannot collide with "a" + "b/c"."""
    if prefix is None:
        return ""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string or None, not {type(prefix).__name__}")
    return prefix.translate(_ESCAPES)


def keyed(parameters: Mapping[Any, Any] | Iterable[Any]) -> dict[str, Any]:
    """Make a dict from a mapping, from (key, value) pairs, or from bare values, keyed by their positions."""
    if hasattr(parameters, "shape") or not isinstance(parameters, Iterable):
        raise TypeError(f"expected a dict or a sequence of parameters, not {type(parameters).__name__}")
    result: dict[str, Any] = {}
    for position, item in enumerate(parameters.items() if isinstance(parameters, Mapping) else parameters):
        key, value = item if isinstance(item, tuple) else (position, item)
        if result.setdefault(str(key), value) is not value:
            raise ValueError(f"parameter names must be unique, but two are called {str(key)!r}")
    return result


def request_name(label: str, key: str, role: str = "") -> str:
    """Build a request's name. `role` marks one that is not the parameter's own gradient, such as a group."""
    return f"{label}#{role}/{key}" if role else f"{label}/{key}"


def next_label(kind: str, process_set: ProcessSet) -> str:
    """Return `kind` followed by the number of such labels that the process set has had before."""
    counted = kind, _scope(process_set)
    _made[counted] += 1
    return f"{kind}{_made[counted] - 1}"


def labels_made() -> dict[tuple[str, tuple[int, ...]], int]:
    return dict(_made)


def continue_labels(made: Mapping[tuple[str, tuple[int, ...]], int]) -> None:
    """Continue from another rank's `labels_made()`, which a rank that joins the job late has to do."""
    _made.clear()
    _made.update(made)


def _scope(process_set: ProcessSet) -> tuple[int, ...]:
    return () if process_set is global_process_set else tuple(process_set.ranks)


def renumbered(names: Collection[str]) -> dict[str, str]:
    """Remove the offsets of process-wide counters from names: dense7 and dense9 become dense0 and dense1.

    A number is replaced by its position among those that follow the same text.
    """
    pieces = {name: re.split(r"([0-9]+)", name) for name in names}
    numbers: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in pieces.values():
        for at in range(1, len(parts), 2):
            numbers[tuple(parts[:at])].add(parts[at])
    positions = {
        (*before, number): str(position)
        for before, following in numbers.items()
        for position, number in enumerate(sorted(following, key=lambda digits: (int(digits), digits)))
    }
    return {
        name: "".join(positions[tuple(parts[: at + 1])] if at % 2 else part for at, part in enumerate(parts))
        for name, parts in pieces.items()
    }


def _keeping_earlier_keys(parameters: dict[str, Any], prefix: str) -> dict[str, Any]:
    earlier = {key: _keys_so_far.get(parameter, {}).get(prefix) for key, parameter in parameters.items()}
    chosen: dict[str, str] = {}
    for key in sorted(parameters, key=lambda key: earlier[key] is None):
        choice = earlier[key] or key
        while choice in chosen:
            choice += "'"
        chosen[choice] = key
    choices = {key: choice for choice, key in chosen.items()}
    return {choices[key]: parameter for key, parameter in parameters.items()}


def _forget_rounding_errors(process_set: ProcessSet, label: str) -> None:
    if (port := process_set._port) is not None:
        for separator in "/#":
            port.comm.executor.builder.error_feedback.forget(label + separator)


class Namespace:
    """The request names of one trainer. Without a prefix, trainers are numbered as they are created."""

    def __init__(self, prefix: str | None, process_set: ProcessSet) -> None:
        self._scope = _scope(process_set)
        self._prefix = prefix
        self._label = next_label("#", process_set) if prefix is None else escape(prefix)
        self._owners: dict[str, object] = {}
        _live.add(self)
        if prefix is None:  # no later trainer will use these names
            weakref.finalize(self, _forget_rounding_errors, process_set, self._label).atexit = False

    def claim(self, key: str, owner: object) -> None:
        """Reserve a key for the parameter `owner`. Another trainer of that parameter may use the same key."""
        if self._is_taken(key, owner):
            gc.collect()  # the outcome must not depend on whether a discarded trainer has been collected
            if self._is_taken(key, owner):
                raise ValueError(
                    f"another live optimizer or trainer with the prefix {self._prefix!r} has a different "
                    f"parameter called {key!r}, and their gradients would be mixed; give each its own prefix "
                    "or none, or delete the old one first"
                )
        self._owners[key] = owner

    def claim_all(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Claim all keys or none. A parameter keeps the key that it last had under this prefix."""
        if self._prefix is None:
            return parameters
        parameters = _keeping_earlier_keys(parameters, self._prefix)
        try:
            for key, parameter in parameters.items():
                self.claim(key, parameter)
        except ValueError:
            self.release()  # release the keys now, because the exception's traceback keeps the trainer alive
            raise
        for key, parameter in parameters.items():
            _keys_so_far.setdefault(parameter, {})[self._prefix] = key
        return parameters

    def release(self) -> None:
        self._owners.clear()

    def release_key(self, key: str) -> None:
        self._owners.pop(key, None)

    def name(self, key: str, role: str = "") -> str:
        return request_name(self._label, key, role)

    def _is_taken(self, key: str, owner: object) -> bool:
        return any(
            (other._scope, other._label) == (self._scope, self._label)
            and other._owners.get(key, owner) != owner
            for other in _live
        )


@functools.lru_cache(64)
def renumbered_paths(paths: tuple[str, ...]) -> tuple[str, ...]:
    """Apply `renumbered` to Keras's and TensorFlow's variable paths, whose first instance has no number."""
    numbered = [re.sub(r"(?<![0-9])(/|$)", r"_0\1", path.partition(":")[0]) for path in paths]
    stable = renumbered(numbered)
    return tuple(stable[path] for path in numbered)


def stable_keys(given: Mapping[str, Any], has_counted_names: bool) -> dict[str, Any]:
    """Return each parameter once, in an order and under a key that are the same on every rank."""
    keys = renumbered(given) if has_counted_names else {key: key for key in given}
    firsts: dict[int, tuple[str, Any]] = {}
    for key in sorted(given, key=lambda key: (len(keys[key]), keys[key])):
        firsts.setdefault(id(given[key]), (keys[key], given[key]))
    return dict(firsts.values())
