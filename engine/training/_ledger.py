"""Which gradients have been sent, and what is left to do before an optimizer may step.

A *window* is the backward passes between two steps. A *unit* is a parameter, or a group of them,
that travels as one request. Once in each window the ranks take a *census* of who has which
gradients. A gradient that only some ranks have counts as zeros on the rest, and one that no rank
has stays absent, as it would in one process.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import numpy

from engine._errors import MismatchError, PeerError, StallError
from engine.core import _runtime
from engine.core._process_set import ProcessSet
from engine.training._arguments import check_passes
from engine.training._collectives import numpy_collectives as _collectives
from engine.training._naming import Namespace

T = TypeVar("T")
ABSENT, DENSE = 0, 1  # the form of a gradient; an adapter may give meaning to higher numbers
_USED, _DISCARDED = 0, 1  # how a window ended; the census starts with a flag for each
# Gradients are sent in bursts. Between two layers of backward the caches are cold, and sending a
# single gradient then takes several times as long as sending one more.
_BURST_BYTES = 4 << 20


class Transfer(Protocol):
    def wait(self) -> None: ...

    def deliver(self, forms: Sequence[int]) -> None:
        """Make the results the gradients of those parameters whose form, by index, is not ABSENT."""


class Gradients(Protocol):
    """A framework's side. Parameters go by their index in the ledger."""

    def refresh(self) -> int:
        """Add any new parameters to the ledger, and return how many can get a gradient."""

    def form(self, index: int) -> int: ...

    def send(self, name: str, indices: Sequence[int], forms: Sequence[int]) -> Transfer:
        """Start reducing a unit, with zeros of the given form for each gradient that is missing."""


def split_evenly(indices: Sequence[int], groups: int) -> list[list[int]]:
    return [part.tolist() for part in numpy.array_split(numpy.array(indices, int), groups) if len(part)]


def wait_for_all(wait: Callable[[T], object], pending: Iterable[T]) -> None:
    """Raises the first error, but only at the end: one that fails must not leave the others writing."""
    errors = []
    for each in pending:
        try:
            wait(each)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


class Ledger:
    def __init__(self, namespace: Namespace, process_set: ProcessSet, passes: int) -> None:
        self.namespace = namespace
        self.counts_passes = True  # otherwise they only add up, and nothing is sent
        self.set_passes(passes)
        self._process_set = process_set
        self._keys: list[str] = []
        self._bytes: list[int] = []
        self._units: list[list[int]] = []  # by parameter
        self._expected = 0
        self._last_ending: int | None = None
        self._open_window()

    def set_passes(self, passes: int) -> None:
        check_passes(passes)
        self.passes = passes

    def add(self, key: str, owner: object, nbytes: int) -> int:
        if self._census is not None:
            raise RuntimeError(
                f"the parameter {key!r} was added between backward() and step(); add it after the step"
            )
        self.namespace.claim(key, owner)
        self._units.append([len(self._keys)])
        self._keys.append(key)
        self._bytes.append(nbytes)
        return len(self._keys) - 1

    def group(self, indices: list[int]) -> None:
        for index in indices:
            if len(self._units[index]) > 1 or indices.count(index) > 1:
                raise ValueError(f"the parameter {self._keys[index]!r} is in groups more than once")
        for index in indices:
            self._units[index] = indices

    def key(self, index: int) -> str:
        return self._keys[index]

    @property
    def is_pending(self) -> bool:
        """Whether any of this rank's gradients has had all its passes, and so may be on its way."""
        return bool(self._ready)

    @property
    def begun(self) -> Collection[int]:
        """The gradients that have had a pass in this window."""
        return self._passes_made

    def record_pass(self, index: int, gradients: Gradients, can_overlap: bool) -> None:
        """A backward pass has added to a gradient. After the window's last pass, it is sent.

        Unless its transfer can overlap with computing, it waits for the others, to leave the caches alone.
        """
        if index in self._ready or self._census is not None:
            raise AssertionError(
                f"the gradient of {self._keys[index]!r} was computed more than backward_passes_per_step="
                f"{self.passes} times before step() or the optimizer's zero_grad(); raise that number"
            )
        self._passes_made[index] = made = self._passes_made.get(index, 0) + self.counts_passes
        if made < self.passes or not self.counts_passes:
            return
        self._ready.add(index)
        self._queue.append(index)
        self._queued_bytes += can_overlap and self._bytes[index]
        if len(self._ready) >= self._expected:
            self._expected = gradients.refresh()
        # A rank that has every gradient answers the census now. Then no rank's step waits for
        # another rank to reach that step, and ranks may step several optimizers in any order.
        if len(self._ready) >= self._expected:
            self._take_census(gradients)
        elif self._queued_bytes >= _BURST_BYTES:
            self._send_queued(gradients)

    def finish(self, gradients: Gradients) -> None:
        """End the window with every gradient reduced."""
        self._close_window(gradients, _USED)

    def discard(self, gradients: Gradients) -> None:
        """End the window without using it. What is on its way must still complete on all ranks."""
        if self._ready:
            self._close_window(gradients, _DISCARDED)
        self._passes_made.clear()

    def abandon(self) -> None:
        """Forget the window, whose engine has stopped, and be as a new rank's ledger is."""
        for transfer in self._transfers.values():
            with suppress(Exception):
                transfer.wait()
        if self._census is not None:
            with suppress(Exception):
                _runtime.synchronize(self._census)
        self._last_ending = None
        self._open_window()

    def _open_window(self) -> None:
        self._passes_made: dict[int, int] = {}
        self._ready: set[int] = set()  # the gradients that have had all their passes
        self._queue: list[int] = []  # those of them that wait for the next burst
        self._queued_bytes = 0
        self._arrived: dict[int, int] = {}  # how many past that a unit has, by its first index
        self._transfers: dict[int, Transfer] = {}  # likewise
        self._forms: dict[int, int] = {}  # of the gradients that were sent, as they were then
        self._census: int | None = None  # a handle
        self._counts: Any = None

    def _send(self, unit: list[int], forms: Sequence[int], gradients: Gradients) -> None:
        name = self.namespace.name(self._keys[unit[0]], "group" if len(unit) > 1 else "")
        self._transfers[unit[0]] = gradients.send(name, unit, forms)

    def _send_queued(self, gradients: Gradients) -> None:
        queue, self._queue, self._queued_bytes = self._queue, [], 0
        for index in queue:
            unit = self._units[index]
            self._arrived[unit[0]] = arrived = self._arrived.get(unit[0], 0) + 1
            if arrived == len(unit):
                self._forms.update((member, gradients.form(member)) for member in unit)
                if any(forms := [self._forms[member] for member in unit]):
                    self._send(unit, forms, gradients)

    def _take_census(self, gradients: Gradients) -> None:
        self._send_queued(gradients)
        endings = [self._last_ending == _USED, self._last_ending == _DISCARDED]
        forms = [self._forms.get(index) or gradients.form(index) for index in range(len(self._keys))]
        self._counts = numpy.array(endings + forms, numpy.uint8)
        name = self.namespace.name(self._keys[0], "census")
        self._census = _collectives.allreduce_async_(
            self._counts, name=name, op=_runtime.Max, process_set=self._process_set
        )

    def _close_window(self, gradients: Gradients, ending: int) -> None:
        self._expected = gradients.refresh()
        if not self._keys:
            return
        try:
            if self._census is None:
                self._take_census(gradients)
            assert self._census is not None
            _runtime.synchronize(self._census)
            used, discarded, *forms = self._counts.tolist()
            for index, unit in enumerate(self._units):
                if forms[index] and unit[0] not in self._transfers:
                    self._send(unit, [forms[member] for member in unit], gradients)
            transfers = list(self._transfers.values())
            wait_for_all(lambda transfer: transfer.wait(), transfers)
        except (PeerError, StallError):
            self.abandon()  # or the handles would hold their tensors for ever
            raise
        except Exception:
            self._open_window()
            raise
        self._open_window()  # not after Ctrl-C, which leaves the window to be closed again
        self._last_ending = ending
        if used and discarded:
            raise MismatchError(
                "the ranks are out of step: some threw their last gradients away with zero_grad(), while "
                "others stepped with them; every rank must make the same backward() and step() calls"
            )
        if ending == _USED:
            for transfer in transfers:
                transfer.deliver(forms)
