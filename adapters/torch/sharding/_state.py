"""The state of an optimizer of which each rank keeps a share."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from engine.torch._loading import load_exactly
from engine.torch.sharding._incomplete import IncompleteState
from engine.training.adapter import Owners, Position, ProcessSet, ShardedState, full_state, refusals

StateDict = dict[str, Any]
_SETTINGS = ("settings",)  # the key of all that a state_dict() has beside "state"


class Shards(ShardedState):
    """It hooks into the wrapped optimizer, which shares its hooks and its state with the wrapper."""

    def __init__(self, optimizer: torch.optim.Optimizer, process_set: ProcessSet) -> None:
        self.process_set, self.owners = process_set, Owners(Position.within(process_set))
        self._optimizers = [weakref.ref(optimizer)]
        self._parameters: list[torch.Tensor] = []  # those that have owners, so that no id is stale
        self._others: dict[torch.Tensor, Any] | None = {}  # the loaded state of other ranks' parameters
        self._loading: dict[torch.Tensor, Any] = {}  # the same, until the load has succeeded
        self._count_at_load = 0  # the program may edit the state afterwards, which changes only this share
        self._is_trusted = False  # whether the optimizer is being used by way of the engine
        optimizer.register_state_dict_post_hook(self._unless_trusted(self._mark_incomplete))
        optimizer.register_load_state_dict_pre_hook(self._unless_trusted(self.own_share))
        optimizer.register_load_state_dict_post_hook(self._unless_trusted(self.note_loaded), prepend=True)
        optimizer.register_step_pre_hook(self._unless_trusted(self._refuse_plain_step))

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The newest wrapper that is alive, or else the wrapped optimizer."""
        return next(each for reference in self._optimizers if (each := reference()) is not None)

    def wrapped_by(self, wrapper: torch.optim.Optimizer) -> None:
        self._optimizers.insert(0, weakref.ref(wrapper))

    def deal(self) -> None:
        """Give an owner to each parameter that can now be trained."""
        new = [each for each in self._trainable() if id(each) not in self.owners]
        self._parameters += new
        self.owners.deal({id(each): each.nbytes for each in new})

    def loaded_count(self) -> int:
        """A number that is the same on all ranks unless only some have loaded a state."""
        if self._others is None:
            return 0
        return self._count_at_load or self._count(self._others)

    def _count(self, others: dict[torch.Tensor, Any]) -> int:
        return 1 + sum(map(bool, [*self.optimizer.state.values(), *others.values()]))

    def drop_other_shares(self) -> None:
        self._others, state = None, self.optimizer.state
        for parameter in [each for each in state if self.owners.is_elsewhere(id(each))]:
            del state[parameter]

    @contextmanager
    def trusted(self) -> Iterator[None]:
        before, self._is_trusted = self._is_trusted, True
        try:
            yield
        finally:
            self._is_trusted = before

    def load(self, full: StateDict) -> None:
        """Tensors among the settings, such as a learning rate, stay on their devices."""
        for group, saved in zip(self.optimizer.param_groups, full["param_groups"], strict=False):
            for key, value in saved.items():
                if torch.is_tensor(value) and torch.is_tensor(group.get(key)):
                    saved[key] = value.to(group[key].device)
        load_exactly(self.optimizer, full)

    def restore(self, full: StateDict) -> None:
        self.load(full)
        for parameter in self._listed():
            parameter.grad = None

    def note_loaded(self, *_: Any) -> None:
        self.owners = Owners(Position.within(self.process_set))
        self._parameters, self._others, self._loading = [], self._loading, {}
        self._count_at_load = self._count(self._others)
        self.deal()

    def _unless_trusted(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: None if self._is_trusted else hook(*arguments)

    def _trainable(self) -> Iterator[torch.Tensor]:
        return (each for each in self._listed() if each.requires_grad and not is_lazy(each))

    def _listed(self) -> Iterator[torch.Tensor]:
        return (each for group in self.optimizer.param_groups for each in group["params"])

    def _numbered(self, state: StateDict) -> dict[int, torch.Tensor]:
        numbers = (number for group in state["param_groups"] for number in group["params"])
        return dict(zip(numbers, self._listed(), strict=True))

    def _mark_incomplete(self, optimizer: torch.optim.Optimizer, state: StateDict) -> None:
        if self.owners.position.size > 1:
            refusals.warn_of_share("state_dict()")
            for group in state["param_groups"]:
                group["params"] = IncompleteState(self.owners.position, group["params"])

    def own_share(self, optimizer: torch.optim.Optimizer, state: StateDict) -> StateDict:
        """Keep the other ranks' shares from the optimizer, which would copy them to its devices."""
        lengths = [len(group["params"]) for group in state["param_groups"]]
        if lengths != [len(group["params"]) for group in optimizer.param_groups]:
            return state  # PyTorch refuses it
        owners = Owners(Position.within(self.process_set))
        owners.deal({id(each): each.nbytes for each in self._trainable()})
        others = {n: each for n, each in self._numbered(state).items() if owners.is_elsewhere(id(each))}
        self._loading = {others[n]: each for n, each in state["state"].items() if n in others}
        return state | {"state": {n: each for n, each in state["state"].items() if n not in others}}

    def _refuse_plain_step(self, *_: Any) -> None:
        if self.owners.position.size > 1:
            raise RuntimeError(
                "this optimizer's state is sharded, so step with the DistributedOptimizer that has "
                "shard_state=True, or load full_state_dict() into a new optimizer"
            )

    def _has_other_shares(self) -> bool:
        return self._others is not None

    def _held(self) -> dict[Hashable, tuple[int | None, Any]]:
        with self.trusted():
            settings = self.optimizer.state_dict()
        parameters, others = self._numbered(settings), self._others or {}
        state = settings.pop("state") | {n: others[each] for n, each in parameters.items() if each in others}
        held: dict[Hashable, tuple[int | None, Any]] = {_SETTINGS: (None, settings)}
        return held | {n: (self.owners.get(id(parameters.get(n))), each) for n, each in state.items()}

    def _full(self, entries: dict[Any, Any]) -> StateDict:
        settings = entries.pop(_SETTINGS)
        order = sorted(entries, key=lambda key: key if isinstance(key, int) else -1)
        return {"state": {key: entries[key] for key in order}, **settings}

    @staticmethod
    def _reduce(value: Any) -> Any:
        """The strides are kept, because a fused optimizer takes its state to have its parameter's."""
        if type(value) is not torch.Tensor or value.layout is not torch.strided or not value.numel():
            is_on_gpu = torch.is_tensor(value) and value.is_cuda
            return value.cpu().__reduce_ex__(5) if is_on_gpu else NotImplemented
        dense = value.detach().cpu().resolve_conj().resolve_neg()
        if not dense.is_contiguous():
            dense = dense.clone()
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor, (data, dense.dtype, tuple(dense.shape), dense.stride())


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).as_strided(shape, strides).detach()


def shard(optimizer: torch.optim.Optimizer, process_set: ProcessSet) -> Shards:
    """An optimizer that is wrapped a second time goes on with the shares that it has."""
    shards: Shards = vars(optimizer).get("_engine_shards") or Shards(optimizer, process_set)
    shards.process_set = process_set
    vars(optimizer)["_engine_shards"] = shards
    return shards


def full_state_dict(optimizer: torch.optim.Optimizer, root_rank: int | None = None) -> StateDict | None:
    """The `state_dict()` that the optimizer would have in one process. Every rank must call this.

    With `shard_state=True`, the result is a copy on the CPU. With `root_rank`, the other ranks get None.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    full: StateDict | None = full_state(optimizer, root_rank, optimizer.state_dict)
    return full
