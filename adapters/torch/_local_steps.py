"""`LocalStepsOptimizer`, in which the ranks step alone and meet once in each round."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from engine.torch._loading import load_in_place
from engine.torch._optimizer import DistributedOptimizer
from engine.torch._step import Distributed
from engine.training import adapter
from engine.training.adapter import Compressor, NoneCompressor, ProcessSet, global_process_set, local_steps

Named = Iterable[tuple[str, torch.Tensor]]
_ROUND = "local_steps"  # the key that a state_dict has beside the inner optimizer's


def _nesterov(parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, local_steps.OUTER_RATE, local_steps.OUTER_MOMENTUM, nesterov=True)


def _of_inner(name: str) -> Any:
    return property(
        lambda self: getattr(self.inner, name),
        lambda self, value: setattr(self.inner, name, value),
        lambda self: delattr(self.inner, name),
    )


def _copy_of(parameter: torch.Tensor) -> torch.Tensor:
    """The outer optimizer works in float32 at least."""
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)


class LocalStepsOptimizer(torch.optim.Optimizer):
    """Takes `every` steps of `inner` on each rank alone, and then one step of an outer optimizer together.

    `outer` takes a list of parameters and returns an optimizer. Its gradient is the average of how far the
    ranks' weights have moved. docs/slow-links.md describes the arguments.
    """

    __module__ = "engine.torch"
    takes_local_steps = True
    param_groups, state, defaults = map(_of_inner, ("param_groups", "state", "defaults"))
    grad_scale, found_inf = map(_of_inner, ("grad_scale", "found_inf"))  # GradScaler's, for a fused optimizer

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        named_parameters: Named | None = None,
        every: int = 50,
        outer: Callable[[list[torch.Tensor]], torch.optim.Optimizer] | None = None,
        *,
        compression: type[Compressor] = NoneCompressor,
        average_within_hosts: bool = False,
        process_set: ProcessSet = global_process_set,
        prefix: str | None = None,
    ) -> None:
        if not isinstance(inner, torch.optim.Optimizer) or isinstance(inner, LocalStepsOptimizer):
            raise TypeError(f"inner must be a torch.optim.Optimizer, not {type(inner).__name__}")
        if adapter.sharded_state_of(inner):
            raise local_steps.sharded_inner_error()
        if outer is not None and not callable(outer):
            raise TypeError(
                "outer must take parameters and return an optimizer, as lambda p: torch.optim.SGD(p, 1.0) "
                f"does; it is a {type(outer).__name__}"
            )
        self._options = local_steps.LocalSteps(every, compression, average_within_hosts, process_set, prefix)
        named = None if named_parameters is None else list(named_parameters)
        self.inner: Any = inner
        self._starts: list[torch.Tensor] = []  # for each of `_parameters`
        self._parameters: list[torch.Tensor] = []
        self._moving: set[int] = set()  # the positions of those that have been trained in this round
        self._steps = self._calls = 0
        self._add_starts()
        names = {id(parameter): name for name, parameter in adapter.keyed(named or ()).items()}
        pairs = zip(self._parameters, self._starts, strict=True)
        named_starts = [(names[id(each)], start) for each, start in pairs if id(each) in names]
        self.outer: Any = DistributedOptimizer(
            (outer or _nesterov)(list(self._starts)), named and named_starts, **self._options.for_outer()
        )
        if average_within_hosts:
            self.inner = DistributedOptimizer(inner, named, **self._options.for_inner())

    def __getattr__(self, name: str) -> Any:
        if "inner" not in vars(self):
            raise AttributeError(name)
        return getattr(self.inner, name)

    @property
    def steps_in_round(self) -> int:
        """The steps since the ranks last met. If it is 0, they all have the same weights."""
        return self._steps

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        self._calls += 1
        self._note_starts()
        result = self.inner.step(*() if closure is None else (closure,), **kwargs)
        self._count_step()
        return result

    def finish_round(self) -> None:
        """End the round now, so that all ranks have the same weights. Every rank calls this."""
        if not self._steps:
            return
        moving = [(self._parameters[index].detach(), self._starts[index]) for index in self._moving]
        for weight, start in moving:
            start.grad = start.detach() - weight
        self.outer.step()
        self.outer.zero_grad()
        for weight, start in moving:
            weight.copy_(start.detach())
        self._steps, self._moving = 0, set()

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.inner.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)

    def synchronize(self) -> None:
        """Wait for the gradients of this host's ranks, if they are averaged. Otherwise this does nothing."""
        if isinstance(self.inner, Distributed):
            self.inner.synchronize()

    def skip_synchronize(self) -> AbstractContextManager[None]:
        return self.inner.skip_synchronize() if isinstance(self.inner, Distributed) else nullcontext()

    def no_sync(self) -> AbstractContextManager[None]:
        return self.inner.no_sync() if isinstance(self.inner, Distributed) else nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, with one more key for the round and the outer optimizer."""
        self._follow_groups()
        own = {
            "version": local_steps.STATE_VERSION,
            "steps": self._steps,
            "starts": {index: self._starts[index].detach() for index in sorted(self._moving)},
            "outer": self.outer.state_dict(),
        }
        return {**self.inner.state_dict(), _ROUND: own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state of a plain optimizer begins a new round, with a new outer optimizer's state."""
        own = state_dict.get(_ROUND)
        if own is not None:
            local_steps.check_round_version(own["version"])
        rest = {key: value for key, value in state_dict.items() if key != _ROUND}
        load_in_place(self.inner, lambda: self.inner.load_state_dict(rest))
        self._follow_groups()
        self.outer.zero_grad()  # the last round may have failed
        if own is None:
            self.outer.state.clear()
            self._steps, self._moving = 0, set()
            return
        for index, start in own["starts"].items():
            self._starts[index].data = _copy_of(start.to(self._parameters[index].device))
        self.outer.load_state_dict(own["outer"])
        self._steps, self._moving = own["steps"], set(own["starts"])

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError("a LocalStepsOptimizer cannot be pickled or copied; save its state_dict()")

    @contextmanager
    def _unscaling(self, steps: bool) -> Iterator[None]:
        """A step that GradScaler skips on this rank counts too, so that all ranks end a round together."""
        calls = self._calls
        with self.inner._unscaling(steps) if isinstance(self.inner, Distributed) else nullcontext():
            yield
        if steps and calls == self._calls:
            self._note_starts()
            self._count_step()

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps >= self._options.every:
            self.finish_round()

    def _add_starts(self) -> list[torch.Tensor]:
        """Give each new parameter a start. That of a frozen one is empty until it is first trained."""
        known = len(self._parameters)
        if sum(len(group["params"]) for group in self.param_groups) > known:
            listed = {id(each): each for group in self.param_groups for each in group["params"]}
            self._parameters = list(({id(each): each for each in self._parameters} | listed).values())
            self._starts += [
                torch.nn.Parameter(_copy_of(each if each.requires_grad else each.new_empty(0)))
                for each in self._parameters[known:]
            ]
        return self._starts[known:]

    def _follow_groups(self) -> None:
        if added := self._add_starts():
            self.outer.add_param_group({"params": added})

    def _note_starts(self) -> None:
        """A weight is read before its first step in a round, so a program may change it until then."""
        self._follow_groups()
        for index, parameter in enumerate(self._parameters):
            if index not in self._moving and (parameter.requires_grad or parameter.grad is not None):
                self._starts[index].data = _copy_of(parameter)
                self._moving.add(index)
