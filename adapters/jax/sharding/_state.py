"""A rank's share of an optax state, as a pytree. Pickled states name this module and its classes."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from engine.jax._library import jax, jnp
from engine.training import adapter
from engine.training.adapter import Owners, Position, ProcessSet, refusals

ALONE = Position(0, 1)
COMMON = -1  # in place of a parameter, for a leaf that every rank has, such as a count of steps
# Where a state comes from: the shapes of the parameters, their values too, or a checkpoint.
FROM_SHAPES, FROM_VALUES, LOADED = range(3)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Elsewhere:
    """Takes the place of an array that another rank owns. A plain optimizer fails on it, and says why."""

    shape: tuple[int, ...]
    dtype: Any
    position: Position  # of the rank that lacks it

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        refusals.refuse_loading(*self.position)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __array__ = _refuse


@dataclass(frozen=True)
class Layout:
    process_set_id: int
    position: Position
    sizes: tuple[int, ...]  # the elements of each parameter
    parameters: tuple[int, ...]  # the parameter of each leaf of the state, or COMMON
    origin: int
    version: int = 1

    @property
    def process_set(self) -> ProcessSet:
        return adapter.process_set_by_id(self.process_set_id)

    @property
    def present_position(self) -> Position:
        return Position.within(self.process_set) if adapter.is_initialized() else ALONE

    @property
    def owners(self) -> Owners:
        return _dealt(self)


@functools.lru_cache(64)
def _dealt(layout: Layout) -> Owners:
    """The parameters that have state are balanced first, since a mask may leave most without any."""
    owners = Owners(layout.position)
    owners.deal({index: layout.sizes[index] for index in sorted(set(layout.parameters) - {COMMON})})
    owners.deal(dict(enumerate(layout.sizes)))
    return owners


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ShardedState:
    """The wrapped transformation's state, whose fields and items it passes on, as for `hyperparams`."""

    inner: Any
    window: dict[str, Any] | None  # this rank's count and sums for backward_passes_per_step
    layout: Layout = field(metadata={"static": True})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __getitem__(self, key: Any) -> Any:
        return self.inner[key]

    def __len__(self) -> int:
        return len(self.inner)

    def _replace(self, **changes: Any) -> "ShardedState":
        return replace(self, inner=self.inner._replace(**changes))


def is_sharded(node: object) -> bool:
    return isinstance(node, ShardedState)


def is_elsewhere(leaf: object) -> bool:
    return isinstance(leaf, Elsewhere)


def sharded_states(tree: Any) -> list[ShardedState]:
    return list(filter(is_sharded, jax.tree.leaves(tree, is_sharded)))


def with_states(tree: Any, states: list[Any]) -> Any:
    """Replace the tree's sharded states, in order. A tree that has none is returned as it is."""
    given = iter(states)
    return (
        jax.tree.map(lambda each: next(given) if is_sharded(each) else each, tree, is_leaf=is_sharded)
        if states
        else tree
    )


def leaves_of(state: ShardedState) -> list[Any]:
    """All leaves of the full state, of which some may be `Elsewhere`."""
    return list(jax.tree.leaves(state.inner, is_elsewhere))


def with_leaves(state: ShardedState, leaves: list[Any], **changes: Any) -> ShardedState:
    inner = jax.tree.structure(state.inner, is_elsewhere).unflatten(leaves)
    return replace(state, inner=inner, layout=replace(state.layout, **changes))


def own_share(state: ShardedState) -> ShardedState:
    """Cut a complete state down to this rank's present share, in new arrays."""
    layout = replace(state.layout, position=state.layout.present_position)
    leaves = [
        Elsewhere(each.shape, each.dtype, layout.position)
        if layout.owners.is_elsewhere(parameter)
        else jnp.array(each)
        for each, parameter in zip(leaves_of(state), layout.parameters, strict=True)
    ]
    return with_leaves(state, leaves, position=layout.position)
