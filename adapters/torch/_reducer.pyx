# cython: binding=True
"""Hooks on an optimizer's parameters, which feed its gradient tracker.

All that runs for each parameter in each step is Cython, since on a GPU the host's time often sets the pace.
A function under `torch.compile` may call backward(), so whatever leads back to Python is `not_compiled`.
"""

cimport cython

from engine.torch._guards cimport GradientGuard
from engine.torch._parameters cimport ParameterRecord, ParameterTable
from engine.torch._streams cimport GradientStreams
from engine.torch._transfers cimport start_dense
from engine.training.adapter cimport Transfer

import weakref

from torch.utils.hooks import unserializable_hook

from engine.torch import _left_behind
from engine.torch._compiler import not_compiled
from engine.torch._parameters import note_changes
from engine.torch._passes import NO_TASK, call_at_end, current_task
from engine.torch._sums import forget_sums, is_old_sum, is_unchanged_sum, note_sums, old_sum_message
from engine.torch._transfers import RemainderTransfer, SparseTransfer
from engine.torch._unreduced import changed_error, used_error
from engine.training import adapter
from engine.training.adapter import ABSENT, DENSE, Adasum, Average, Product, Sum


_live = weakref.WeakSet()
cdef object _changes_noted_in = NO_TASK


def _holders_of(parameter):
    return [each for each in _live if id(parameter) in map(id, each._listed())]


cdef class Reducer(ParameterTable):
    """Sends gradients during backward. It rereads the optimizer's groups for each pass and reduction."""

    cdef readonly long long passes_seen
    cdef readonly bint combines_steps
    cdef public bint _overlaps_on_cpu
    cdef bint _is_linear  # the op is
    cdef bint _sums  # the op counts a gradient once more for each rank, if it is reduced again
    cdef GradientStreams _streams

    # The rest is for the open window.
    cdef long long _reduced_at  # `passes_seen` when it was opened
    cdef list _sent  # records
    cdef object _task
    cdef bint _is_in_pass
    cdef list _old_sums  # the indices of gradients that the pass found reduced, and not cleared
    cdef readonly object _last_pass  # the last pass's outermost graph task
    cdef dict _shared_passes  # passes of shared parameters, which the tracker omits
    cdef set _shared_in_pass  # those that this pass has reached, which it may do again
    cdef dict _remainders
    cdef dict _aside  # sent gradients, while autograd adds to a remainder

    def __init__(self, optimizer, named_parameters, options):
        super().__init__(optimizer, named_parameters, options)
        self._is_linear = options.op in (Average, Sum)
        self._streams = GradientStreams()
        self._sent = []
        self._sums = options.op in (Sum, Product)
        self._choose_role()
        self._open_window()
        adapter.watch_restarts(self)
        _live.add(self)

    def restart(self):
        self.stop_guards()
        for index in self.tracker.begun:  # the gradient may be partly reduced
            self._records[index].parameter.grad = None
        self.tracker.abandon()
        self.passes_seen += 1  # this invalidates any earlier synchronize()
        self._take_guard_error(is_wanted=False)
        self._open_window()
        if self.options.process_set.process_set_id is not None and self._lost is None:
            self._choose_role()
            self._renumber()

    def _choose_role(self):
        """Decide whether to communicate. If the job is too small for the set, a step must try, and fail."""
        process_set = self.options.process_set
        is_distributed = adapter.lacks_ranks(process_set) or adapter.has_peers(process_set)
        self.communicates = is_distributed and self.options.op != Adasum
        self._overlaps_on_cpu = adapter.overlaps_on_cpu()
        self.combines_steps = is_distributed and self.options.op == Adasum

    # Backward passes.

    def _hook(self, index):
        reference = weakref.ref(self)  # a strong reference would keep a discarded optimizer active
        parameter = self._records[index].parameter
        if parameter.grad is not None:  # the gradient was computed before the hook existed
            if self.tracker.is_declared_absent(index):
                raise RuntimeError(
                    f"the parameter {self.tracker.key(index)!r} was unfrozen between two backward() calls of "
                    "one step; unfreeze it after the step, or make the first call within no_sync()"
                )
            self.passes_seen += 1
        before = unserializable_hook(_BeforeGradient(reference, index))  # a plain hook makes pickling warn
        return [
            parameter.register_hook(before),
            parameter.register_post_accumulate_grad_hook(_OnGradient(reference, index)),
        ]

    cdef _before_gradient(self, index):
        if (task := current_task()) != self._task or task == NO_TASK:
            self._enter_task(task)
        if self.tracker.takes_remainder(index):
            self._set_aside(index)

    @not_compiled
    def _enter_task(self, task):
        global _changes_noted_in
        self._put_back()
        if self.was_cleared():
            self._discard_with_others()
        if not self._is_in_pass:
            if task != _changes_noted_in:  # once for all optimizers, since each parameter may have its own
                _changes_noted_in = task
                note_changes(_live if len(_live) > 1 else ())
            self._start_pass()
        self._task = task
        call_at_end(self._end_pass)

    def _discard_with_others(self):
        """Discard the cleared windows of all optimizers that the last pass reached, in name order.

        Discarding may wait for the other ranks, whose passes may reach the optimizers in another order.
        """
        others = [
            each for each in _live if each._last_pass == self._last_pass != NO_TASK and each.was_cleared()
        ]
        for each in sorted(
            {self, *others}, key=lambda each: each.tracker.namespace.name(each.tracker.key(0))
        ):
            each.discard()

    def was_cleared(self):
        """Whether the window's gradients were cleared without notice, as by a module's zero_grad()."""
        begun = self.tracker.begun or self._shared_passes
        if not begun or self._lost is not None or self._aside:
            return False
        return all(self._records[index].parameter.grad is None for index in begun)

    def _start_pass(self):
        self.stop_guards()
        hooked = set(self._hooks) if self._sums else None
        if removed := self.refresh():
            self.drop_unless_sent(removed)
            if self._sums:
                self._leave_sums_behind([self._records[index] for index in removed if index in hooked])
        self._old_sums = self._find_old_sums(hooked) if self._sums else []
        self._resume_owned_gradients(self._records)
        self._is_in_pass = True

    def _find_old_sums(self, hooked):
        """The pass may already have added to a gradient that was not `hooked` when it began.

        So the optimizer that a parameter has moved from answers for it, if the pass reaches that one first.
        """
        found = []
        for index, record in enumerate(self._records):
            grad = record.parameter.grad
            if index not in hooked and index in self._hooks and not is_unchanged_sum(grad):
                forget_sums([grad])
            elif (index in hooked or index in self._hooks) and is_old_sum(grad):
                if any(each._counts_sums() for each in _holders_of(record.parameter)):
                    found.append(index)
        return found

    def _counts_sums(self):
        return self._sums and self.communicates and self._lost is None

    def _resume_owned_gradients(self, records):
        """Scale each gradient that only this rank has kept, so that averaging it again leaves it as it is."""
        cdef ParameterRecord record
        for record in records:
            if record.owned is not None:
                (reference, ranks), record.owned = record.owned, None
                if (grad := reference()) is not None and grad is record.parameter.grad:
                    grad.detach().mul_(ranks)

    cdef _on_gradient(self, index, parameter):
        if index in self._dropped:
            return
        self.passes_seen += 1
        if self._aside:
            self._put_back()
        if self._old_sums:
            key, self._old_sums = self.tracker.key(self._old_sums[0]), []
            raise RuntimeError(old_sum_message(key))
        cdef bint on_gpu = parameter.is_cuda
        if on_gpu:
            self._streams.note(index, parameter.get_device())
        cdef ParameterRecord record = self._records[index]
        record.is_counted = self.tracker.counts_passes
        if not record.is_shared():
            # A gradient that is sent early may get a remainder, which can be added only with a linear op.
            if self.tracker.record_pass(index, (on_gpu or self._overlaps_on_cpu) and self._is_linear):
                self._send_bucket()
        elif record.is_counted and index not in self._shared_in_pass:
            self._shared_in_pass.add(index)
            self._shared_passes[index] = self._shared_passes.get(index, 0) + 1

    @not_compiled
    def _send_bucket(self):
        self.tracker.send_queued(self)

    def _set_aside(self, index):
        """Swap out a gradient that is in flight, so that autograd accumulates into another tensor."""
        if index not in self._aside:
            parameter = self._records[index].parameter
            self._aside[index], parameter.grad = parameter.grad, self._remainders.pop(index, None)

    cdef _put_back(self):
        while self._aside:
            index, grad = self._aside.popitem()
            parameter = self._records[index].parameter
            if parameter.grad is not None:
                self._remainders[index] = parameter.grad
            parameter.grad = grad

    def _end_pass(self):
        cdef ParameterRecord record
        if not self._is_in_pass:
            return
        self._is_in_pass, self._task, self._last_pass = False, NO_TASK, current_task()
        self._put_back()
        self._shared_in_pass.clear()
        tracker = self.tracker
        tracker.end_pass(self)
        for index, record in enumerate(self._records):
            if record.is_counted and index not in self._dropped:
                record.guard.start(tracker.passes == 1 or tracker.is_ready(index))

    # Closing a window.

    def has_whole_window(self):
        """Whether any gradient has had all its passes."""
        return self.tracker.is_pending or self._has_whole_shared()

    def _has_whole_shared(self):
        return max(self._shared_passes.values(), default=0) >= self.tracker.passes

    def warn_of_old_sums(self):
        """This is no error, since a program may write its own gradients through .data, which goes unseen."""
        for key, parameter in self.named() if self._sums and self.passes_seen == self._reduced_at else ():
            if is_unchanged_sum(parameter.grad):
                return adapter.warn(f"step() follows no backward(), so {old_sum_message(key)}")

    def has_unreduced(self):
        self.refresh()
        return self.passes_seen != self._reduced_at

    @not_compiled
    def finish(self, outcome):
        """Close the window, and return the records of all the gradients that any rank had, once reduced."""
        self.check_in_charge()
        self.stop_guards()
        hooked = set(self._hooks) if self._sums else None
        has_changed = bool(self.refresh()) or self._has_spare_keys
        error = self._take_guard_error(is_wanted=True) or self._old_sum_error(hooked)
        error = error or self._left_behind_error()
        self._resume_owned_gradients(self._records)
        try:
            indices = self.tracker.finish(self, outcome)
            error = error or self._move_error(indices)
            reduced = [self._records[index] for index in indices]
        finally:
            if not self.tracker.begun:  # after Ctrl-C, the window is still open
                self._open_window()
                if has_changed:
                    self._renumber()
        if error is not None:  # it is raised only now, so that no other rank is left waiting
            raise error
        if self._sums:
            note_sums(each.parameter.grad for each in reduced)
        if self._sums and has_changed:
            self._leave_sums_behind(reduced)
        return reduced

    def _left_behind_error(self):
        if not (_left_behind.discarded or _left_behind.sums):
            return None
        listed = set(map(id, self._listed()))
        for key, parameter in self.named():
            if id(parameter) in listed and _left_behind.discarded.has(parameter.grad):
                return RuntimeError(_left_behind.discarded_message(key))
            if id(parameter) in listed and self._sums and _left_behind.sums.has(parameter.grad):
                return RuntimeError(old_sum_message(key))

    def _leave_sums_behind(self, records):
        """Keep watching the sums of those of the records that this optimizer no longer lists."""
        listed = set(map(id, self._listed()))
        for record in records:
            if id(record.parameter) not in listed and is_old_sum(record.parameter.grad):
                _left_behind.sums.add(record.parameter, record.parameter.grad)

    def _old_sum_error(self, hooked):
        """A parameter that has come since the last pass may bring a sum that another optimizer has made."""
        for index in sorted(self._hooks.keys() - hooked) if self._sums else ():
            if is_unchanged_sum(self._records[index].parameter.grad):
                return RuntimeError(old_sum_message(self.tracker.key(index)))

    def _move_error(self, indices):
        """This rank has sent zeros for a gradient that it had dropped, which matters if that is in use."""
        for index in sorted(self._dropped.intersection(indices)) if self._dropped else ():
            if _holders_of(self._records[index].parameter):
                return RuntimeError(
                    f"the parameter {self.tracker.key(index)!r} was moved to another optimizer between "
                    "backward() and step(), and only some ranks had sent its gradient; move it after the step"
                )

    @not_compiled
    def discard(self):
        if self._sums:
            forget_sums(each.grad for each in self._listed())
        if self.passes_seen == self._reduced_at:
            return
        self.stop_guards()
        guard_error = self._take_guard_error(is_wanted=False)
        try:
            self.tracker.discard(self, self._may_have_been_sent_elsewhere())
        finally:
            if not self.tracker.begun:
                self._note_discarded()
                self._open_window()
        if guard_error is not None:
            raise guard_error

    def _note_discarded(self):
        cdef ParameterRecord record
        listed = set(map(id, self._listed()))
        for record in self._sent:
            if record.sent is not None and id(record.parameter) not in listed:
                _left_behind.discarded.add(record.parameter, record.sent)

    def _may_have_been_sent_elsewhere(self):
        """Whether another rank may have sent gradients, although this rank reached only shared parameters.

        This is False if a newer optimizer holds those parameters, because this one is then probably out of
        use, and must not make ranks wait.
        """
        if not self._has_whole_shared():
            return False
        sharers = (other for index in self._shared_passes for other in self._records[index].reducers)
        return all(other.number <= self.number for other in sharers) and any(
            each.parameter.requires_grad and set(each.reducers) == {self} for each in self._records
        )

    @not_compiled
    def stop_guards(self):
        cdef ParameterRecord each
        for each in self._records:
            if each.guard.grad is not None:
                each.guard.stop(each.sent is not None)

    def _take_guard_error(self, is_wanted):
        """Return and clear what the guards found. A changed gradient matters only if it is wanted."""
        cdef ParameterRecord record
        cdef GradientGuard guard
        error = None
        for index, record in enumerate(self._records):
            guard = record.guard
            if (guard.was_used or guard.was_changed) and index not in self._dropped:
                if error is None and (guard.was_used or is_wanted):
                    name = self.tracker.namespace.name(self.tracker.key(index))
                    error = used_error(name) if guard.was_used else changed_error(name)
                guard.was_used = guard.was_changed = False
        return error

    def _renumber(self):
        super()._renumber()
        self._streams = GradientStreams()
        self._reduced_at = self.passes_seen  # any gradients that the new hooks found are already reduced

    def _open_window(self):
        cdef ParameterRecord record
        for record in self._sent:
            record.sent = None
        self._sent = []
        for index, record in enumerate(self._records):
            record.is_counted = record.is_counted and index in self._dropped
        self._task = self._last_pass = NO_TASK
        self._is_in_pass, self._old_sums = False, []
        self._shared_passes, self._shared_in_pass, self._remainders, self._aside = {}, set(), {}, {}
        self._reduced_at = self.passes_seen

    # The methods of `Gradients`, which the tracker calls.

    cdef int form(self, index) except -1:
        cdef ParameterRecord record = self._records[index]
        return ABSENT if index in self._dropped else self._form_of(record.parameter.grad)

    cdef dict remainder_forms(self):
        return {index: self._form_of(grad) for index, grad in self._remainders.items()}

    cdef Transfer send(self, str name, list indices, list forms):
        cdef list parameters = [], records = []
        cdef ParameterRecord record
        for index in indices:
            record = self._records[index]
            if index in self._dropped:
                parameters.append(record.parameter.detach())
                continue
            if record.sent is not None and record.sent is record.parameter.grad:
                raise RuntimeError(
                    f"another optimizer is still reducing the gradient of {self.tracker.key(index)!r}; "
                    "step or zero_grad() that one before you give its parameters to a second"
                )
            parameters.append(record.parameter)
            records.append(record)
        transfer = self._transfer(name, indices, parameters, forms)
        for record in records:
            record.sent = record.parameter.grad
            self._sent.append(record)
        return transfer

    cdef Transfer send_zeros(self, str name, list indices, list forms):
        holders = [self._records[index].parameter.detach() for index in indices]
        return self._transfer(name, indices, holders, forms)

    cdef Transfer send_remainder(self, str name, list indices, list forms):
        (index,) = indices
        parameter = self._records[index].parameter
        holder = parameter.detach()
        holder.grad = self._remainders.get(index)
        return RemainderTransfer(parameter, holder, self._transfer(name, indices, [holder], forms))

    cdef int _form_of(self, grad) except -1:
        """A sparse gradient's form is DENSE plus the number of its sparse dimensions."""
        if grad is None:
            return ABSENT
        return DENSE + grad.sparse_dim() if grad.is_sparse and not self.options.sparse_as_dense else DENSE

    cdef Transfer _transfer(self, str name, list indices, list parameters, list forms):
        self._streams.wait_for(indices)
        highest = forms[0] if len(forms) == 1 else max(forms)
        if highest > DENSE:
            if len(indices) > 1:
                raise ValueError(
                    f"the gradient of {self.tracker.key(indices[forms.index(highest)])!r} is sparse; "
                    "leave it out of groups, or set sparse_as_dense"
                )
            return SparseTransfer(name, parameters[0], highest, self.options)
        return start_dense(name, indices, parameters, self.options, self._owners_of(indices))

    cpdef list _owners_of(self, list indices):
        return None


cdef class _Hook:
    cdef object reference  # a weak one, to the reducer
    cdef object index
    cdef dict __dict__

    def __init__(self, reference, index):
        self.reference, self.index = reference, index


@cython.final
cdef class _BeforeGradient(_Hook):
    """Runs before a gradient is accumulated. Unlike `_OnGradient`, autograd.grad() calls it too."""

    def __call__(self, grad):
        if (reducer := self.reference()) is not None:
            (<Reducer>reducer)._before_gradient(self.index)


@cython.final
cdef class _OnGradient(_Hook):
    def __call__(self, parameter):
        if (reducer := self.reference()) is not None:
            (<Reducer>reducer)._on_gradient(self.index, parameter)
