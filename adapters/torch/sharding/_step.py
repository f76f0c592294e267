"""An optimizer whose ranks each update their share of the parameters."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from engine.torch._step import Distributed
from engine.torch.sharding._reducer import ShardedReducer
from engine.training.adapter import Outcome, refusals

MODE_SWITCHES = "train", "eval"  # with these, a schedule-free optimizer moves weights according to its state


class Sharded(Distributed):
    """Gradients go to their owners alone, unless the program asks to see them."""

    _reducer: ShardedReducer
    _is_in_scaler_step = False
    _evaluations = 0

    def synchronize(self) -> None:
        """Wait until every rank has every reduced gradient, so that they can be clipped or inspected."""
        if self._reduced_at != self._reducer.passes_seen:
            super()._reduce()
        self._reducer.gather_gradients()
        self._synchronized_at = self._reducer.passes_seen

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        self._reduce_once()
        self._reducer.follow_owners()
        if self._reducer.are_scattered:
            return self._reducer.clip(max_norm, norm_type)
        return super().clip_grad_norm_(max_norm, norm_type)

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Take this rank's share of a full state, which may come from any number of ranks."""
        shards = self._reducer.shards
        with shards.trusted():  # the hooks would not do, since an optimizer may load in a way of its own
            super().load_state_dict(shards.own_share(self, state_dict), *args, **kwargs)
        shards.note_loaded()

    def _reduce(self, outcome: Outcome = Outcome.USED) -> None:
        super()._reduce(outcome)
        self._reducer.drop_other_gradients()

    @contextmanager
    def _unscaling(self, steps: bool) -> Iterator[None]:
        """A program that calls `unscale_` itself goes on to use the gradients, so it gets all of them."""
        reducer, before = self._reducer, self._is_in_scaler_step
        is_reduced = self._skipping or reducer.passes_seen in (self._synchronized_at, self._reduced_at)
        if not before:
            if not is_reduced:
                (self._reduce if steps else super()._reduce)()
                self._reduced_at = reducer.passes_seen
            (reducer.share_overflow if steps else reducer.gather_gradients)()
        self._is_in_scaler_step = before or steps
        try:
            yield
        finally:
            self._is_in_scaler_step = before

    def _prepare_step(self) -> None:
        super()._prepare_step()
        self._require_reduced()

    def _require_reduced(self) -> None:
        if self._reducer.communicates and self._reducer.has_unreduced():
            raise RuntimeError(
                "with shard_state=True, a rank cannot step by its own gradients; call synchronize() before a "
                "step() under skip_synchronize()"
            )

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        reducer = self._reducer
        reducer.begin_update()
        with super()._stepping(), reducer.shards.trusted(), ExitStack() as stack:
            if not reducer.communicates:
                yield
                return
            self._evaluations = 0
            stack.callback(reducer.show_other_gradients)
            self._serve_step_hooks(stack)
            yield
            reducer.gather_weights()
            reducer.end_update()
            if self._skipping:  # a closure may have made another pass
                self._require_reduced()

    def _serve_step_hooks(self, stack: ExitStack) -> None:
        """The program's hooks see all gradients before the update, and all new weights after it."""
        reducer, module = self._reducer, sys.modules[torch.optim.Optimizer.__module__]
        if len(self._optimizer_step_pre_hooks) > 1 or module._global_optimizer_pre_hooks:  # one hook is ours
            reducer.gather_gradients()
        if self._optimizer_step_post_hooks or module._global_optimizer_post_hooks:
            handle = stack.enter_context(self.register_step_post_hook(reducer.gather_weights))
            self._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
        stack.enter_context(self.register_step_pre_hook(reducer.hide_other_gradients))

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._evaluations += self._reducer.communicates
        if self._evaluations > 1:
            raise refusals.cannot_shard(type(self).__name__, "it calls its closure more than once in a step")
        self._reducer.show_other_gradients()
        loss = super()._evaluate(closure)
        if self._reducer.communicates:
            self._reducer.hide_other_gradients()
        return loss

    def _switch_mode(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self._reducer.shards.follow_ranks()
        result = getattr(super(), name)(*args, **kwargs)
        if self._reducer.communicates:
            self._reducer.gather_weights()
        return result
