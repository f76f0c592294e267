"""Reducing a list of gradients at once, for frameworks that hand them all over together.

Gradients match by position, since a loaded model has different variable paths from a newly built one. No
gradient is sent until the ranks have reduced a used-parameter map. The map also holds checksums of their
lists of variables, so that every rank sees any difference.
"""

import zlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from engine._errors import MismatchError
from engine.core.calls._reduce_ops import Adasum, Average
from engine.training._adasum import VariableAccess, adasum_step
from engine.training._arguments import WrongKindError, is_member
from engine.training._naming import Namespace, renumbered_paths
from engine.training._options import Options, split_evenly
from engine.training._used_parameters import ABSENT, DENSE, LARGEST_ENTRY, SPARSE, UsedParameterMap
from engine.training.sharding._owners import Owners
from engine.training.xla._calls import agreement_descriptor

_BUCKET_BYTES = 4 << 20  # each operation of a graph costs two hand-offs between threads
# The map starts with a checksum of the set of paths, on which the ranks may differ. These messages are for
# the entries that follow it. The first applies only if the ranks' sets of paths are equal.
DISAGREEMENTS = (
    "the ranks list the same variables in different orders; give each rank the same order",
    "the ranks list different variables; give each rank the same ones, in the same order",
    "some ranks run eagerly and others in a graph, or only some compile it with XLA; all must do the same",
)


def graph_disagreements(paths: Sequence[str]) -> list[str]:
    """The messages for all entries of a graph's map but the first. TensorFlow would escape any quotes."""
    missing = (
        "is missing or sparse on only some ranks; "
        "in a graph, all must compute the same gradients (see unconnected_gradients)"
    )
    return [
        *DISAGREEMENTS,
        *(f"the gradient of {path} {missing}" for path in paths),
        "the ranks disagree on the sizes of their variables, or on their groups",
    ]


def weights_of(layers: Any) -> list[Any]:
    """The trainable weights of a layer, of several, or of None."""
    listed = [] if layers is None else [layers] if hasattr(layers, "trainable_weights") else layers
    if not isinstance(listed, list | tuple) or not all(hasattr(each, "trainable_weights") for each in listed):
        raise WrongKindError(f"local_layers must be a layer or a list of layers, not {layers!r}")
    return [weight for layer in listed for weight in layer.trainable_weights]


class Entry(NamedTuple):
    key: str  # its position among those that are reduced, and the last part of its path
    path: str  # the path after `renumbered_paths`
    position: int  # in the caller's list
    gradient: Any
    variable: Any


def _key(number: int, path: str) -> str:
    return f"{number}/{path.rpartition('/')[2].rstrip('_0123456789')}".rstrip("/")


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode()) & LARGEST_ENTRY


class Reducer(VariableAccess):
    """Reduces one optimizer's or tape's gradients. `name` makes a request's name from a key and a role."""

    def __init__(self, options: Options, name: Callable[[str, str], str] | None = None) -> None:
        self.options = options
        self._namespace = None
        if name is None:
            self._namespace = Namespace(options.prefix, options.process_set)
            name = self._namespace.name
        self.name = name
        self.label = name("", "")
        self.owners: Owners | None = None  # if set, a dense gradient is reduced only on its owner
        self._local: dict[int, Any] = {}
        self._local_layers: Any = None
        self._claimed: set[tuple[str, int]] = set()
        self._groups: dict[int, int] = {}  # by the variable's identity
        if not isinstance(options.groups, int):
            listed = [(self.identity(each), i) for i, group in enumerate(options.groups) for each in group]
            self._groups = dict(listed)
            if len(self._groups) < len(listed):
                raise ValueError("a variable is in groups more than once")

    def register_local(self, variable: Any) -> None:
        self._local[self.identity(variable)] = variable

    def register_local_layers(self, layers: Any) -> None:
        """Mark layers as local. They need not be built yet, since their weights are listed at each step."""
        weights_of(layers)
        self._local_layers = layers

    def local_identities(self) -> set[int]:
        return {*self._local, *map(self.identity, weights_of(self._local_layers))}

    def shared(self, variables: Sequence[Any]) -> list[Any]:
        """The variables that are not local, and so are equal on all ranks."""
        local = self.local_identities()
        return [each for each in variables if self.identity(each) not in local]

    def begin(self) -> None:
        """Note that new gradients are about to be computed."""

    def update(
        self, gradients: Sequence[Any], variables: Sequence[Any], apply: Callable[[list[Any]], Any]
    ) -> tuple[Any, list[Any]]:
        """Take one step through `apply`. Return its result, and any assignments that a graph has to run."""
        if self.options.op != Adasum:
            return apply(self.reduce(gradients, variables)), []
        shared = self.shared(variables)
        return adasum_step(
            self, shared, lambda: apply(list(gradients)), lambda changes: self.reduce(list(changes), shared)
        )

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], anonymous: bool = False
    ) -> list[Any]:
        """Return the reduced gradients. A rank outside the process set gets its own back unchanged."""
        if len(gradients) != len(variables):
            raise ValueError(f"there are {len(gradients)} gradients for {len(variables)} variables")
        results = list(gradients)
        if not is_member(self.options.process_set):
            return results
        local = self.local_identities()
        raw: list[int] = []
        equal: list[int] = []  # these are probably reduced already, and averaging them again does no harm
        for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            is_final = self._is_final(gradient, variable)
            if self.identity(variable) not in local:
                if not is_final:
                    (raw if is_final is None else equal).append(index)
            elif is_final is None and gradient is not None and self.options.scale_local_gradients:
                results[index] = self._divided(gradient)
        for indices, op, role in ((raw, self.options.op, ""), (equal, Average, "again ")):
            paths = renumbered_paths(tuple("" if anonymous else self.path(variables[i]) for i in indices))
            entries = [
                Entry(_key(number, path), path, i, gradients[i], variables[i])
                for number, (path, i) in enumerate(zip(paths, indices, strict=True))
            ]
            if entries:
                for entry, result in self._reduce_entries(entries, op, role):
                    results[entry.position] = result
        return results

    def _reduce_entries(self, entries: list[Entry], op: int, role: str) -> list[tuple[Entry, Any]]:
        """Reduce the entries' gradients. A rank sends zeros for one that only other ranks have."""
        self._claim(entries)
        name = self._map_name(role)
        used = self._used_map(entries)
        reduced = self._reduce_map(used, name)
        (paths_differ, *differs), _, _ = used.differences(reduced)
        differs[0] &= not paths_differ
        for is_fault, message in zip(differs, DISAGREEMENTS, strict=True):
            if is_fault:
                raise MismatchError(f"{name}: {message}")
        _, forms, _ = used.maxima(reduced)
        present = [(entry, form) for entry, form in zip(entries, forms, strict=True) if form != ABSENT]
        tensors = [self._in_form(entry.gradient, entry.variable, form) for entry, form in present]
        return self._send([entry for entry, _ in present], tensors, self.name("gradients", f"{role}all"), op)

    def _send(self, entries: list[Entry], tensors: list[Any], name: str, op: int) -> list[tuple[Entry, Any]]:
        owners = self.owners
        found = [-1 if owners is None else owners.get(self.identity(each.variable), -1) for each in entries]
        results = self._allreduce(tensors, name, op, () if -1 in found else tuple(found)) if tensors else []
        return list(zip(entries, results, strict=True))

    def _map_name(self, role: str) -> str:
        return self.name("gradients", role + UsedParameterMap.ROLE)

    def _reduce_in_xla(
        self, entries: list[Entry], op: int, role: str, require: Callable[[bytes], object]
    ) -> list[tuple[Entry, Any]]:
        """Reduce the gradients as one dense group. `require` adds a custom call, given its descriptor.

        XLA runs one collective at a time, so smaller units would not overlap with anything.
        """
        self._claim(entries)
        present = [entry for entry in entries if entry.gradient is not None]
        used = self._used_map(entries, [present], in_xla=True)
        paths = [self.path(entry.variable) for entry in entries]
        require(agreement_descriptor(used, self._map_name(role), self.options.process_set, paths))
        tensors = [self._in_form(entry.gradient, entry.variable, DENSE) for entry in present]
        return self._send(present, tensors, self.name("gradients", f"{role}all"), op)

    def _used_map(
        self, entries: list[Entry], units: list[list[Entry]] | None = None, in_xla: bool = False
    ) -> UsedParameterMap:
        """Build this rank's used-parameter map. A graph also passes its `units`, each of them one request."""
        paths, keys = [entry.path for entry in entries], [entry.key for entry in entries]
        layout = [[entry.key for entry in unit] for unit in units or ()]
        header = [_checksum(sorted(paths)), _checksum(paths), _checksum(keys), (units is not None) + in_xla]
        forms = [self._form(entry.gradient) for entry in entries]
        return UsedParameterMap(header, forms, [_checksum(layout)], compares=True)

    def _reduce_map(self, used: UsedParameterMap, name: str) -> Any:
        return used.reduce(name, self.options.process_set)

    def _units(self, entries: list[Entry], nbytes: Callable[[Any], int]) -> list[list[Entry]]:
        """Split a graph's gradients into units: the program's groups, each sparse one alone, and buckets."""
        if isinstance(count := self.options.groups, int) and count:
            return [[entries[i] for i in unit] for unit in split_evenly(range(len(entries)), count)]
        units: dict[object, list[Entry]] = {}
        bucket, filled = "", _BUCKET_BYTES
        for entry in entries:
            unit: object = self._groups.get(self.identity(entry.variable))
            if unit is None and self._form(entry.gradient) == SPARSE:
                unit = entry.key
            elif unit is None:
                if filled >= _BUCKET_BYTES:
                    bucket, filled = entry.key, 0
                filled += nbytes(entry.variable)
                unit = bucket
            units.setdefault(unit, []).append(entry)
        return list(units.values())

    def _claim(self, entries: list[Entry]) -> None:
        """Claim the keys, so that optimizers with one prefix cannot use a key for different variables."""
        if self._namespace is None or self.options.prefix is None:
            return
        for entry in entries:
            if (claim := (entry.key, self.identity(entry.variable))) not in self._claimed:
                self._namespace.release_key(entry.key)  # one optimizer may serve several lists in turn
                self._namespace.claim(*claim)
                self._claimed.add(claim)

    def _is_final(self, gradient: Any, variable: Any) -> bool | None:
        """True if another reducer returned the gradient, False if it may derive from one, else None."""
        return None

    def identity(self, variable: Any) -> int:
        return id(variable)

    def path(self, variable: Any) -> str:
        return str(variable.path)

    @abstractmethod
    def _form(self, gradient: Any) -> int: ...

    @abstractmethod
    def _in_form(self, gradient: Any, variable: Any, form: int) -> Any:
        """Return the gradient in the given form, or zeros of that form if it is None."""

    @abstractmethod
    def _divided(self, gradient: Any) -> Any:
        """The gradient divided by the size of the process set."""

    @abstractmethod
    def _allreduce(self, gradients: list[Any], name: str, op: int, owners: tuple[int, ...]) -> list[Any]:
        """If there are owners, each result need be right only on its owner."""
