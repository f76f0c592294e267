"""Which gradients have been sent, and what is left to do before an optimizer may step.

A *window* is the backward passes between two steps. A *unit* is a parameter, or a group of them, that
travels as one request. Once in each window the ranks reduce a used-parameter map.

One pass may add to a gradient several times, as reentrant checkpointing does. What is added after the
gradient was sent is its *remainder*, which travels as a second request.
"""

cimport cython

import enum
import itertools
import json
from contextlib import suppress

import numpy

from engine._errors import MismatchError, PeerError, StallError, who_has_what
from engine.core.calls import _calls, _reduce_ops
from engine.core.session import _ranks, _synchronization
from engine.core.tensors._arrays import NUMPY_ARRAYS
from engine.training._collectives import numpy_collectives as _collectives
from engine.training._options import check_passes
from engine.training._used_parameters import ABSENT, DENSE, UsedParameterMap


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


cdef class Transfer:
    """The base class for the reduction of a unit, which starts when the object is made."""

    cpdef wait(self):
        raise NotImplementedError

    cpdef deliver(self, list forms):
        """Make the results the gradients of those parameters whose form, by index, is not ABSENT."""
        raise NotImplementedError


cdef class Gradients:
    """What the tracker needs of a framework. A parameter is known by its index in the tracker."""

    cdef int form(self, index) except -1:
        raise NotImplementedError

    cdef Transfer send(self, str name, list indices, list forms):
        """Start reducing a unit, with zeros of the given form for each gradient that is missing."""
        raise NotImplementedError

    cdef Transfer send_zeros(self, str name, list indices, list forms):
        """Start reducing zeros in place of a unit, and leave this rank's gradients alone."""
        raise NotImplementedError

    cdef dict remainder_forms(self):
        raise NotImplementedError

    cdef Transfer send_remainder(self, str name, list indices, list forms):
        """Start reducing one gradient's remainder. Delivering it adds it to the gradient."""
        raise NotImplementedError


cdef Transfer send_gradients(Gradients gradients, str name, list indices, list forms):
    return gradients.send(name, indices, forms)


cdef Transfer send_zeros(Gradients gradients, str name, list indices, list forms):
    return gradients.send_zeros(name, indices, forms)


cdef Transfer send_remainder(Gradients gradients, str name, list indices, list forms):
    return gradients.send_remainder(name, indices, forms)


def wait_for_all(wait, pending):
    """Wait for each, and only then raise the first error, so that no operation is left writing."""
    errors = []
    for each in pending:
        try:
            wait(each)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _wait_for(Transfer transfer):
    transfer.wait()


def _form_of_request(forms):
    """A group of several gradients always travels as dense tensors."""
    return forms[0] if len(forms) == 1 else DENSE


class _FailedTransfer(Transfer):
    """Takes the place of a transfer that this rank cannot make.

    Its request matches no gradient's, so the other ranks' transfers fail and do not wait for ever.
    """

    def __init__(self, name, form, process_set, error):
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

    def wait(self):
        with suppress(MismatchError):
            _synchronization.synchronize(self._handle)
        raise self._error

    def deliver(self, forms):
        pass


@cython.final
cdef class GradientTracker:
    """Tracks and sends gradients, for a framework that reports each as the backward pass produces it."""

    def __init__(self, namespace, process_set, passes):
        self.namespace = namespace
        self.counts_passes = True
        self.set_passes(passes)
        self._process_set = process_set
        self.clear()

    def clear(self):
        """Forget all parameters. No transfer may be under way."""
        self.namespace.release()
        self._keys, self._bytes, self._units, self._names = [], [], [], []
        self._repeated = set()
        self._open_window()

    def set_passes(self, passes):
        check_passes(passes)
        self.passes = passes

    def add(self, key, owner, nbytes):
        if self._used is not None:
            raise RuntimeError(
                f"the parameter {key!r} was added between backward() and step(); add it after the step"
            )
        self.namespace.claim(key, owner)
        self._units.append([len(self._keys)])
        self._keys.append(key)
        self._bytes.append(nbytes)
        self._names.append(self.namespace.name(key))
        return len(self._keys) - 1

    def group(self, list indices):
        for index in indices:
            if len(self._units[index]) > 1 or indices.count(index) > 1:
                raise ValueError(f"the parameter {self._keys[index]!r} is in groups more than once")
        for index in indices:
            self._units[index] = indices
            self._names[index] = self.namespace.name(self._keys[indices[0]], "group" * (len(indices) > 1))

    def key(self, index):
        return self._keys[index]

    @property
    def is_pending(self):
        """Whether any of this rank's gradients has had all its passes, and so may be in flight."""
        return bool(self._ready)

    @property
    def begun(self):
        """The gradients that have had a pass in this window."""
        return self._passes_made

    cdef bint is_ready(self, index) except -1:
        return index in self._ready

    def withdraw(self, index):
        """Forget a gradient's passes. Returns False if it is too late, because it may be in flight."""
        if index in self._ready or (self._used is not None and self._declared[index] != ABSENT):
            return False
        self._passes_made.pop(index, None)
        return True

    def is_declared_absent(self, index):
        """Whether this rank has already said in the used-parameter map that it lacks the gradient."""
        return self._used is not None and self._declared[index] == ABSENT

    cdef bint takes_remainder(self, index) except -1:
        """Whether the pass that is under way has already sent the gradient."""
        return index in self._in_pass and self._units[index][0] in self._transfers

    cdef bint record_pass(self, index, bint can_overlap) except -1:
        """Record that a backward pass has added to a gradient. Returns whether to call `send_queued` now.

        If its transfer cannot overlap with computation, it waits for `end_pass`, to keep the caches warm.
        """
        if index in self._in_pass:
            self._repeated.add(index)
            return False
        if index in self._ready or self._used is not None:
            raise AssertionError(
                f"the gradient of {self._keys[index]!r} was computed more than backward_passes_per_step="
                f"{self.passes} times before step() or the optimizer's zero_grad(); raise that number"
            )
        self._in_pass.add(index)
        self._passes_made[index] = made = <long>self._passes_made.get(index, 0) + self.counts_passes
        if made < self.passes or not self.counts_passes:
            return False
        self._ready.add(index)
        if not can_overlap or index in self._repeated:
            self._deferred.append(index)
            return False
        self._queue.append(index)
        self._queued_bytes += <long long>self._bytes[index]
        return self._queued_bytes >= _BUCKET_BYTES or len(self._ready) >= self.expected

    def end_pass(self, gradients):
        """Note the end of the outermost backward pass.

        If this is skipped, closing the window does its work.
        """
        self._in_pass.clear()
        # A rank that has every gradient sends its used-parameter map now. Then no rank's step waits
        # for another rank to reach that step, and ranks may step several optimizers in any order.
        if self._used is None and self._ready and len(self._ready) >= self.expected:
            self._start_used_map(gradients)

    def finish(self, gradients, outcome=Outcome.USED):
        """End the window with every gradient reduced, and return the indices of those that any rank had."""
        return [index for index, form in enumerate(self._close_window(gradients, outcome)) if form]

    def discard(self, gradients, must_communicate=False):
        """End the window without using it. Transfers that have started must still complete on all ranks."""
        if self._ready or must_communicate:
            self._close_window(gradients, Outcome.DISCARDED)
        self._passes_made.clear()
        self._in_pass.clear()

    def abandon(self):
        """Drop the window after the engine has stopped, and start again as a new rank would."""
        with suppress(Exception):
            self._wait_for_transfers()
        if self._used is not None:
            with suppress(Exception):
                self._used.wait()
        self._last_outcome = None
        self._open_window()

    def _open_window(self):
        self._passes_made, self._in_pass, self._ready = {}, set(), set()
        self._queue, self._queued_bytes, self._deferred, self._arrived = [], 0, [], {}
        self._transfers, self._remainders, self._forms = {}, [], {}
        self._used, self._declared = None, []

    cdef Transfer _start(self, Send send, Gradients gradients, str name, list unit, list forms):
        try:
            return send(gradients, name, unit, forms)
        except (PeerError, StallError):
            raise
        except Exception as error:
            return _FailedTransfer(name, _form_of_request(forms), self._process_set, error)

    cdef send_queued(self, Gradients gradients):
        cdef list queue = self._queue, unit, forms
        cdef bint is_present
        self._queue, self._queued_bytes = [], 0
        for index in queue:
            unit = self._units[index]
            if len(unit) > 1:
                self._arrived[unit[0]] = arrived = self._arrived.get(unit[0], 0) + 1
                if arrived != len(unit):
                    continue
            forms, is_present = [], False
            for member in unit:
                self._forms[member] = form = gradients.form(member)
                forms.append(form)
                is_present |= form != ABSENT
            if is_present:
                transfer = self._start(send_gradients, gradients, self._names[index], unit, forms)
                self._transfers[unit[0]] = transfer

    def _start_used_map(self, Gradients gradients, bint is_wanted=True):
        """Start reducing the map. If the gradients are not wanted, it declares only those in flight."""
        count = len(self._keys)
        if is_wanted:
            self._queue += self._deferred
            self.send_queued(gradients)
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

    def _close_window(self, Gradients gradients, outcome):
        cdef Transfer transfer
        cdef Send send
        cdef list unit, forms
        if not self._keys:
            return []
        is_wanted = outcome != Outcome.DISCARDED
        try:
            if self._used is None:
                self._start_used_map(gradients, is_wanted)
            outcomes, forms, remainders = self._read_used_map()
            send = send_gradients if is_wanted else send_zeros
            for index, unit in enumerate(self._units):
                if forms[index] and unit[0] not in self._transfers:
                    unit_forms = [forms[member] for member in unit]
                    transfer = self._start(send, gradients, self._names[index], unit, unit_forms)
                    self._transfers[unit[0]] = transfer
            for index, form in enumerate(remainders):
                if form:
                    name = self.namespace.name(self._keys[index], "remainder")
                    self._remainders.append(self._start(send_remainder, gradients, name, [index], [form]))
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
            texts = ", while others ".join(itertools.compress(_OUTCOME_TEXTS, outcomes))
            raise MismatchError(
                f"the ranks are out of step: some {texts}; "
                "every rank must make the same backward() and step() calls"
            )
        if is_wanted:
            for transfer in transfers:
                transfer.deliver(forms)
        return forms

    def _wait_for_transfers(self):
        transfers = [*self._transfers.values(), *self._remainders]
        wait_for_all(_wait_for, transfers)
        return transfers

    def _read_used_map(self):
        """The flags of the last window's outcomes, the gradients' forms, and their remainders' forms."""
        try:
            return self._used.maxima(self._used.wait())
        except MismatchError as error:
            raise self._drain(error) from None

    def _drain(self, error):
        """Complete every transfer that any rank has started, after the used-parameter map has failed.

        Otherwise a transfer would keep its name and write to its gradient, until a later window matched it.
        """
        own = [
            [self._names[first], _form_of_request([self._forms[each] for each in self._units[first]])]
            for first in self._transfers
        ]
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
