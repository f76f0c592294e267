"""Guarding a gradient between `backward()` and its reduction. `_unreduced.py` says against what."""

cimport cython

import weakref

import torch

from engine.torch._aliasing import fills_its_storage, owns_its_memory
from engine.torch._checksums import checksums
from engine.torch._unreduced import GuardedTensor, is_cleared


cdef object plain_type = torch.Tensor, guarded_type = GuardedTensor


@cython.final
cdef class GradientGuard:
    """Guards one parameter's gradient, and sets `was_changed` or `was_used` for an optimizer to report."""

    def __init__(self, parameter):
        self._parameter = parameter
        self._reference = weakref.ref(self)

    cdef start(self, bint is_final):
        """Start guarding the gradient. One that is not final has passes to come, and may still change."""
        if self.grad is not None or (grad := self._parameter.grad) is None:
            return
        self.grad, self._version, self._grad_sums = grad, None, None
        if is_final:
            self._version = grad._version
            if not (grad.is_sparse or fills_its_storage(grad) or owns_its_memory(grad)):
                self._grad_sums = checksums(grad)
        if type(grad) is plain_type:
            grad._guard = self._reference
            grad.__class__ = guarded_type

    def note_read(self):
        if self._parameter_sums is None:  # a version counter would miss writes to the parameter's .data
            self._parameter_sums = checksums(self._parameter)

    cdef stop(self, bint is_sent):
        """Stop guarding, and record any misuse.

        It is not an error to have set the gradient to None, or to have zeroed one that was not sent.
        """
        grad, self.grad = self.grad, None
        if grad is None:
            return
        if type(grad) is guarded_type:
            grad.__class__ = plain_type
            del grad._guard
        if self._parameter_sums is not None:
            self.was_used |= not torch.equal(self._parameter_sums, checksums(self._parameter))
            self._parameter_sums = None
        now = self._parameter.grad
        if self._version is None or now is None or (now is grad and grad._version == self._version):
            return
        if now is grad and self._grad_sums is not None and torch.equal(self._grad_sums, checksums(grad)):
            return
        self.was_changed |= is_sent or not is_cleared(now)
