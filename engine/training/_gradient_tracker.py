"""Which gradients have been sent, and what is left to do before an optimizer may step.

A *window* is the backward passes between two steps. A *unit* is a parameter, or a group of them, that
travels as one request. Once in each window the ranks reduce a used-parameter map.

One pass may add to a gradient several times, as reentrant checkpointing does. What is added after the
gradient was sent is its *remainder*, which travels as a second request.
"""

import enum
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

import numpy

from engine._errors import MismatchError, PeerError, StallError, who_has_what
from engine.core.calls import _calls, _reduce_ops
from engine.core.session import _ranks, _synchronization
from engine.core.session._process_set import ProcessSet
from engine.core.tensors._arrays import NUMPY_ARRAYS
from engine.training._collectives import numpy_collectives as _collectives
from engine.training._naming import Namespace
from engine.training._options import check_passes
from engine.training._used_parameters import ABSENT, DENSE, UsedParameterMap

T = TypeVar("T")
# Gradients are sent in buckets. The caches are cold between two layers of backward, so the first gradient of
# a bucket takes several times as long to send as each further one.
_BUCKET_BYTES = 4 << 20


class Outcome(enum.IntEnum):
    """How a window ended. The ranks compare this through flags in the next used-parameter map."""

    USED = 0
    DISCARDED = 1
    BEFORE_CLOSURE = 2


_OUTCOME_TEXTS = (
    "stepped with their last gradients",
    "threw their last gradients away with zero_grad()",
    "had gradients from before step(closure)",
)


class Transfer(Protocol):
    def wait(self) -> None: ...

    def deliver(self, forms: Sequence[int]) -> None:
        """Make the results the gradients of those parameters whose form, by index, is not ABSENT."""


class Gradients(Protocol):
    """What the tracker needs of a framework. A parameter is known by its index in the tracker."""

    def form(self, index: int) -> int: ...

    def send(self, name: str, indices: Sequence[int], forms: Sequence[int]) -> Transfer:
        """Start reducing a unit, with zeros of the given form for each gradient that is missing."""

    def send_zeros(self, name: str, indices: Sequence[int], forms: Sequence[int]) -> Transfer:
        """Start reducing zeros in place of a unit, and leave this rank's gradients alone."""

    def remainder_forms(self) -> Mapping[int, int]: ...

    def send_remainder(self, name: str, indices: Sequence[int], forms: Sequence[int]) -> Transfer:
        """Start reducing one gradient's remainder. Delivering it adds it to the gradient."""


Send = Callable[[str, Sequence[int], Sequence[int]], Transfer]


def wait_for_all(wait: Callable[[T], object], pending: Iterable[T]) -> None:
    """Wait for each, and only then raise the first error, so that no operation is left writing."""
    errors = []
    for each in pending:
        try:
            wait(each)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _form_of_request(forms: Sequence[int]) -> int:
    """A group of several gradients always travels as dense tensors."""
    return forms[0] if len(forms) == 1 else DENSE


class _FailedTransfer:
    """Takes the place of a transfer that this rank cannot make.

    Its request matches no gradient's, so the other ranks' transfers fail and do not wait for ever.
    """

    def __init__(self, name: str, form: int, process_set: ProcessSet, error: Exception) -> None:
        self._error = error
        empty = numpy.zeros(0, numpy.uint8)
        if form > DENSE:
            self._handle = _calls.allgather_despite_joins(
                NUMPY_ARRAYS, _calls.ASYNC, empty, name, process_set
            )
        else:
            self._handle = _collectives.allreduce_async_(
                empty, None, name, _reduce_ops.Max, 1, 1, process_set
            )

    def wait(self) -> None:
        with suppress(MismatchError):
            _synchronization.synchronize(self._handle)
        raise self._error

    def deliver(self, forms: Sequence[int]) -> None:
        pass


class GradientTracker:
    """Tracks and sends gradients, for a framework that reports each as the backward pass produces it."""

    def __init__(self, namespace: Namespace, process_set: ProcessSet, passes: int) -> None:
        self.namespace = namespace
        self.counts_passes = True  # if False, passes only add up and nothing is sent
        self.expected = 0  # how many parameters can get a gradient
        self.set_passes(passes)
        self._process_set = process_set
        self._last_outcome: Outcome | None = None
        self.clear()

    def clear(self) -> None:
        """Forget all parameters. No transfer may be under way."""
        self.namespace.release()
        self._keys: list[str] = []
        self._bytes: list[int] = []
        self._units: list[list[int]] = []  # the unit of each parameter
        self._repeated: set[int] = set()  # the gradients that one pass has ever added to twice
        self._open_window()

    def set_passes(self, passes: int) -> None:
        check_passes(passes)
        self.passes = passes

    def add(self, key: str, owner: object, nbytes: int) -> int:
        if self._used is not None:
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
        """Whether any of this rank's gradients has had all its passes, and so may be in flight."""
        return bool(self._ready)

    @property
    def begun(self) -> Collection[int]:
        """The gradients that have had a pass in this window."""
        return self._passes_made

    def is_ready(self, index: int) -> bool:
        return index in self._ready

    def is_declared_absent(self, index: int) -> bool:
        """Whether this rank has already said in the used-parameter map that it lacks the gradient."""
        return self._used is not None and self._declared[index] == ABSENT

    def takes_remainder(self, index: int) -> bool:
        """Whether the pass that is under way has already sent the gradient."""
        return index in self._in_pass and self._units[index][0] in self._transfers

    def record_pass(self, index: int, gradients: Gradients, can_overlap: bool) -> None:
        """Record that a backward pass has added to a gradient, and send it after the window's last pass.

        If its transfer cannot overlap with computation, it waits for `end_pass`, to keep the caches warm.
        """
        if index in self._in_pass:
            self._repeated.add(index)
            return
        if index in self._ready or self._used is not None:
            raise AssertionError(
                f"the gradient of {self._keys[index]!r} was computed more than backward_passes_per_step="
                f"{self.passes} times before step() or the optimizer's zero_grad(); raise that number"
            )
        self._in_pass.add(index)
        self._passes_made[index] = made = self._passes_made.get(index, 0) + self.counts_passes
        if made < self.passes or not self.counts_passes:
            return
        self._ready.add(index)
        if not can_overlap or index in self._repeated:
            self._deferred.append(index)
            return
        self._queue.append(index)
        self._queued_bytes += self._bytes[index]
        if self._queued_bytes >= _BUCKET_BYTES or len(self._ready) >= self.expected:
            self._send_queued(gradients)

    def end_pass(self, gradients: Gradients) -> None:
        """Note the end of the outermost backward pass.

        If this is skipped, closing the window does its work.
        """
        self._in_pass.clear()
        # A rank that has every gradient sends its used-parameter map now. Then no rank's step waits
        # for another rank to reach that step, and ranks may step several optimizers in any order.
        if self._used is None and self._ready and len(self._ready) >= self.expected:
            self._start_used_map(gradients)

    def finish(self, gradients: Gradients, outcome: Outcome = Outcome.USED) -> None:
        """End the window with every gradient reduced."""
        self._close_window(gradients, outcome)

    def discard(self, gradients: Gradients, must_communicate: bool = False) -> None:
        """End the window without using it. Transfers that have started must still complete on all ranks."""
        if self._ready or must_communicate:
            self._close_window(gradients, Outcome.DISCARDED)
        self._passes_made.clear()
        self._in_pass.clear()

    def abandon(self) -> None:
        """Drop the window after the engine has stopped, and start again as a new rank would."""
        with suppress(Exception):
            self._wait_for_transfers()
        if self._used is not None:
            with suppress(Exception):
                self._used.wait()
        self._last_outcome = None
        self._open_window()

    def _open_window(self) -> None:
        self._passes_made: dict[int, int] = {}
        self._in_pass: set[int] = set()  # the gradients that the pass under way has added to
        self._ready: set[int] = set()  # the gradients that have had all their passes
        self._queue: list[int] = []  # the ready gradients that wait for their bucket to fill
        self._queued_bytes = 0
        self._deferred: list[int] = []  # the ready gradients that wait for the end of the pass
        self._arrived: dict[int, int] = {}  # how many of each unit's gradients are due, by its first index
        self._transfers: dict[int, Transfer] = {}  # by a unit's first index
        self._remainders: list[Transfer] = []
        self._forms: dict[int, int] = {}  # the form that each sent gradient had when it was sent
        self._used: UsedParameterMap | None = None  # set once its allreduce has started
        self._declared: list[int] = []  # the forms that this rank put in the map

    def _name(self, unit: list[int]) -> str:
        return self.namespace.name(self._keys[unit[0]], "group" if len(unit) > 1 else "")

    def _start(self, send: Send, name: str, unit: list[int], forms: list[int]) -> Transfer:
        try:
            return send(name, unit, forms)
        except (PeerError, StallError):
            raise
        except Exception as error:
            return _FailedTransfer(name, _form_of_request(forms), self._process_set, error)

    def _send_queued(self, gradients: Gradients) -> None:
        queue, self._queue, self._queued_bytes = self._queue, [], 0
        for index in queue:
            unit = self._units[index]
            self._arrived[unit[0]] = arrived = self._arrived.get(unit[0], 0) + 1
            if arrived == len(unit):
                forms = []
                for member in unit:
                    self._forms[member] = form = gradients.form(member)
                    forms.append(form)
                if any(forms):
                    self._transfers[unit[0]] = self._start(gradients.send, self._name(unit), unit, forms)

    def _start_used_map(self, gradients: Gradients, is_wanted: bool = True) -> None:
        """Start reducing the map. If the gradients are not wanted, it declares only those in flight."""
        count = len(self._keys)
        if is_wanted:
            self._queue += self._deferred
            self._send_queued(gradients)
            self._declared = [self._forms.get(index) or gradients.form(index) for index in range(count)]
        else:
            self._declared = [self._forms.get(index, ABSENT) for index in range(count)]
        last_outcome = [outcome == self._last_outcome for outcome in Outcome]
        remainders = [ABSENT] * count
        for index, form in gradients.remainder_forms().items():
            remainders[index] = form
        used = UsedParameterMap(last_outcome, self._declared, remainders)
        used.start(self.namespace.name(self._keys[0], used.ROLE), self._process_set)
        self._used = used

    def _close_window(self, gradients: Gradients, outcome: Outcome) -> None:
        if not self._keys:
            return
        is_wanted = outcome != Outcome.DISCARDED
        try:
            if self._used is None:
                self._start_used_map(gradients, is_wanted)
            outcomes, forms, remainders = self._read_used_map()
            send = gradients.send if is_wanted else gradients.send_zeros
            for index, unit in enumerate(self._units):
                if forms[index] and unit[0] not in self._transfers:
                    unit_forms = [forms[member] for member in unit]
                    self._transfers[unit[0]] = self._start(send, self._name(unit), unit, unit_forms)
            for index, form in enumerate(remainders):
                if form:
                    name = self.namespace.name(self._keys[index], "remainder")
                    self._remainders.append(self._start(gradients.send_remainder, name, [index], [form]))
            transfers = self._wait_for_transfers()
        except (PeerError, StallError):
            self.abandon()  # otherwise the handles would hold their tensors for ever
            raise
        except Exception:
            self._last_outcome = None
            self._open_window()
            raise
        self._open_window()  # Ctrl-C skips this, so that the window can be closed again
        self._last_outcome = outcome
        if sum(outcomes) > 1:
            texts = ", while others ".join(
                text for text, done in zip(_OUTCOME_TEXTS, outcomes, strict=True) if done
            )
            raise MismatchError(
                f"the ranks are out of step: some {texts}; "
                "every rank must make the same backward() and step() calls"
            )
        if is_wanted:
            for transfer in transfers:
                transfer.deliver(forms)

    def _wait_for_transfers(self) -> list[Transfer]:
        transfers = [*self._transfers.values(), *self._remainders]
        wait_for_all(lambda transfer: transfer.wait(), transfers)
        return transfers

    def _read_used_map(self) -> list[list[int]]:
        """The flags of the last window's outcomes, the gradients' forms, and their remainders' forms."""
        assert self._used is not None
        try:
            return self._used.maxima(self._used.wait())
        except MismatchError as error:
            raise self._drain(error) from None

    def _drain(self, error: MismatchError) -> MismatchError:
        """Complete every transfer that any rank has started, after the used-parameter map has failed.

        Otherwise a transfer would keep its name and write to its gradient, until a later window matched it.
        """
        units = [self._units[first] for first in self._transfers]
        own = [[self._name(unit), _form_of_request([self._forms[each] for each in unit])] for unit in units]
        line = numpy.frombuffer(f"{json.dumps([_ranks.rank(), len(self._keys), own])}\n".encode(), "u1")
        name = self.namespace.name(self._keys[0], "unfinished")
        lines = _calls.allgather_despite_joins(NUMPY_ARRAYS, _calls.BLOCKING, line, name, self._process_set)
        reports = [json.loads(each) for each in lines.tobytes().splitlines()]
        lacking = {(name, form) for _, _, sent in reports for name, form in sent if [name, form] not in own}
        self._remainders += [
            _FailedTransfer(name, form, self._process_set, error) for name, form in sorted(lacking)
        ]
        with suppress(Exception):
            self._wait_for_transfers()
        counts = [(rank, str(count)) for rank, count, _ in reports]
        if len({count for _, count in counts}) == 1:
            return error
        name = self.namespace.name(self._keys[0], UsedParameterMap.ROLE)
        return MismatchError(
            f"{name}: the optimizer's number of parameters differs: "
            f"{who_has_what(counts)}; give it the same ones on every rank, and change them between steps"
        )
