"""Which parameter each leaf of an optax state belongs to."""

from typing import Any

from engine.jax._library import jax
from engine.jax.sharding._state import COMMON


def _is_empty(node: object) -> bool:
    """Whether a mask has left this in place of a parameter's state."""
    return node is None or (isinstance(node, tuple) and not node)


def parameters_of(state: Any, params: Any) -> tuple[int, ...]:
    """optax keeps its state in subtrees that mirror the parameters' tree. The innermost one counts."""
    numbers = {path: index for index, (path, _) in enumerate(jax.tree.leaves_with_path(params))}
    paths = [path for path, _ in jax.tree.leaves_with_path(state, _is_empty)]
    nodes = {path[:length] for path in paths for length in range(len(path) + 1)}
    mirrors = {node for node in nodes if all(node + path in nodes for path in numbers)}

    def parameter(path: tuple[Any, ...]) -> int:
        starts = (start for start in reversed(range(len(path) + 1)) if path[:start] in mirrors)
        inner = (path[start:end] for start in starts for end in range(start, len(path) + 1))
        return next((numbers[each] for each in inner if each in numbers), COMMON)

    return tuple(parameter(path) for path, _ in jax.tree.leaves_with_path(state))


def holder_name(state: Any, index: int) -> str:
    """The class of the innermost named tuple that holds a leaf, which tells whose state it is."""
    name = "this transformation"
    while not jax.tree_util.all_leaves([state]):
        name = type(state).__name__ if hasattr(state, "_fields") else name
        for child in jax.tree.leaves(state, lambda node, parent=state: node is not parent):
            if index < (count := len(jax.tree.leaves(child))):
                break
            index -= count
        state = child
    return name
