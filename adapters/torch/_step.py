"""An optimizer whose gradients are reduced across the ranks before it steps."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from engine.torch._adasum import share_overflow, step_with_adasum
from engine.torch._autograd import collectives
from engine.torch._checksums import compare
from engine.torch._loading import load_in_place
from engine.torch._reducer import Reducer
from engine.training import adapter
from engine.training.adapter import Outcome

# The usual method names for the two halves of a sharpness-aware step. Both use gradients without step().
FIRST_HALVES, SECOND_HALVES = ("first_step", "ascent_step"), ("second_step", "descent_step")


def _shared_attribute(name: str) -> Any:
    """An attribute that lives on the wrapped optimizer, so that assigning it on either changes both."""
    return property(
        lambda self: getattr(self._reducer.optimizer, name),
        lambda self, value: setattr(self._reducer.optimizer, name, value),
    )


class Distributed(torch.optim.Optimizer):
    """The mixin for the class that is made for each optimizer, whose second base is the optimizer's class."""

    _reducer: Reducer
    _replicas: adapter.ReplicaCheck
    param_groups = _shared_attribute("param_groups")
    state = _shared_attribute("state")
    _skipping = _is_stepping = False
    # The values of `passes_seen` when the user last synchronized the gradients, and when they were last
    # reduced for GradScaler or before a closure.
    _synchronized_at: int | None = None
    _reduced_at: int | None = None

    def synchronize(self) -> None:
        """Wait until every gradient is reduced, so that they can be clipped or inspected."""
        if self._reduced_at != self._reducer.passes_seen:
            self._reduce()
        self._synchronized_at = self._reducer.passes_seen

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Wait for the gradients, clip them by their global norm, and return that. `step` may follow."""
        self._reduce_once()
        parameters = [each for _, each in self._reducer.named()]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within this context, `step` does not reduce the gradients. Call `synchronize` first."""
        self._skipping = True
        try:
            yield
        finally:
            self._skipping = False

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within this context, gradients only accumulate. The next pass outside it, or `step`, sends them."""
        tracker = self._reducer.tracker
        before, tracker.counts_passes = tracker.counts_passes, False
        try:
            yield
        finally:
            tracker.counts_passes = before

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._reducer.tracker.set_passes(passes)

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.tracker.passes

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        reducer = self._reducer
        if closure is None or self._skipping:
            self._prepare_step()
        else:
            closure = functools.partial(self._evaluate, closure)
            if reducer.was_cleared():
                reducer.discard()
            if reducer.has_whole_window():  # the optimizer or the closure may use those gradients
                self._reduce(Outcome.BEFORE_CLOSURE)
                self._reduced_at = reducer.passes_seen
        step, args = super().step, () if closure is None else (closure,)
        with self._stepping():
            if reducer.combines_steps:
                result = step_with_adasum(reducer, functools.partial(step, *args, **kwargs))
            else:
                result = step(*args, **kwargs)
        self._check_replicas()
        return result

    # Otherwise PyTorch wraps this step as well as the inner one, and step hooks run twice.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clear the gradients, and discard those in flight. The arguments are the wrapped optimizer's."""
        self._reducer.discard()
        self._synchronized_at = self._reduced_at = None
        super().zero_grad(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        load_in_place(self, functools.partial(super().load_state_dict, *args, **kwargs))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Set the shared properties for `load_state_dict`. PyTorch's version writes only to `__dict__`."""
        for name in state.keys() & {"param_groups", "state"}:
            setattr(self, name, state[name])
        super().__setstate__(state)

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError("a DistributedOptimizer cannot be pickled or copied; save its state_dict()")

    @contextmanager
    def _unscaling(self, steps: bool) -> Iterator[None]:
        """Within this context, GradScaler checks the gradients, in its `step` or in its `unscale_`."""
        passes = self._reducer.passes_seen
        if self._reducer.combines_steps:  # doing this twice does no harm
            share_overflow(self._reducer)
        elif not self._skipping and passes not in (self._synchronized_at, self._reduced_at):
            self._reduce()
            self._reduced_at = passes
        yield

    def _reduce(self, outcome: Outcome = Outcome.USED) -> None:
        if self._reducer.communicates:
            self._reducer.finish(outcome)

    def _reduce_once(self) -> None:
        """Reduce the gradients unless that is done, and tell `step` that it need not."""
        passes = self._reducer.passes_seen
        if passes not in (self._synchronized_at, self._reduced_at):
            self._reduce()
        self._reduced_at = passes

    def _prepare_step(self) -> None:
        reducer = self._reducer
        if self._skipping:
            if reducer.tracker.is_pending:
                raise RuntimeError(
                    "step() is under skip_synchronize(), but synchronize() was not called after backward()"
                )
            reducer.stop_guards()
        elif self._reduced_at != reducer.passes_seen:
            if self._synchronized_at == reducer.passes_seen and reducer.communicates:
                adapter.warn(
                    "step() after synchronize() reduces the gradients a second time; "
                    "call it within `with optimizer.skip_synchronize():`"
                )
            else:
                reducer.warn_of_old_sums()
            self._reduce()

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        before, self._is_stepping = self._is_stepping, True
        try:
            yield
        finally:
            self._is_stepping = before
            self._synchronized_at = self._reduced_at = None

    def _take_half_step(self, name: str, *args: Any, **kwargs: Any) -> Any:
        reducer, method = self._reducer, getattr(super(), name)
        if self._is_stepping:
            if reducer.communicates and not self._skipping and reducer.has_unreduced():
                self._reduce(Outcome.BEFORE_CLOSURE)
            return method(*args, **kwargs)
        if reducer.combines_steps:
            raise RuntimeError(f"op=Adasum combines whole steps, so call step(closure) and not {name}()")
        if self._synchronized_at != reducer.passes_seen:
            self._prepare_step()
        with self._stepping():
            result = method(*args, **kwargs)
        if name in SECOND_HALVES:
            self._check_replicas()
        return result

    def _check_replicas(self) -> None:
        if adapter.is_initialized() and self._replicas.count_step():
            compare(self._replicas, self._reducer.named())

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        reducer = self._reducer
        self._synchronized_at = None
        loss = closure()
        if reducer.passes_seen not in (self._reduced_at, self._synchronized_at):
            self._reduce()
        self._reduced_at = None
        if isinstance(self, torch.optim.LBFGS) and reducer.communicates:  # LBFGS branches on the loss
            options = reducer.options
            loss = collectives.allreduce(
                torch.as_tensor(loss).detach(), op=options.op, process_set=options.process_set
            )
        return loss
