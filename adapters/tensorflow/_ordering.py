"""What a collective in a graph is called, and what it must wait for.

Ranks match by name, so two runs of one name must come in one order everywhere, and no others need to.
TensorFlow keeps the operations on one resource in the program's order, through calls, branches and loops,
and never prunes them. So each name has a *token*: the handle of a resource that does not exist. All
collectives also read one common token, which a join writes.
"""

import weakref
from collections import Counter
from typing import Any, NamedTuple

from engine.tensorflow import _private
from engine.tensorflow._library import tf

CPU = "/device:CPU:0"
_PHASE = "phase"

_made: "weakref.WeakKeyDictionary[Any, Counter[tuple[int, int, str]]]" = weakref.WeakKeyDictionary()
_eager_tokens: dict[str, Any] = {}


class Naming(NamedTuple):
    name: str
    by_iteration: bool  # the loops around it may run their iterations side by side
    by_call: bool  # and so may two calls of its function


def home_graph() -> Any:
    """The function or graph that is being built, without its branches. None in eager mode."""
    if tf.executing_eagerly():
        return None
    graphs = _private.enclosing(tf.compat.v1.get_default_graph())
    return next(graph for graph in graphs if not _private.is_branch(graph))


def name_in_graph(kind: int, process_set_id: int, name: str | None, ignore_name_scope: bool) -> Naming:
    """A name that is used again in one graph is numbered, and so is the lack of a name."""
    graphs = list(_private.enclosing(tf.compat.v1.get_default_graph()))
    if tf.compat.v1.executing_eagerly_outside_functions():
        graphs = [graph for graph in graphs if graph.building_function]
    unordered = [depth for depth, graph in enumerate(graphs) if not _private.keeps_order(graph)]
    home = home_graph()

    scope = "" if ignore_name_scope else tf.get_current_name_scope()
    base = f"{scope}/{name or ''}" if scope else name or ""
    made = _made.setdefault(home if unordered else graphs[0], Counter())
    number = made[kind, process_set_id, base]
    made[kind, process_set_id, base] += 1
    return Naming(
        f"{base}#{number}" if number or not name else base,
        by_iteration=bool(unordered),
        by_call=any(depth > graphs.index(home) for depth in unordered),
    )


def tokens(kind: int, process_set_id: int, name: str) -> list[Any]:
    return [_token(f"{kind} {process_set_id} {name}"), phase_token()]


def phase_token() -> Any:
    return _token(_PHASE)


def _token(key: str) -> Any:
    if tf.executing_eagerly():
        return _found(_eager_tokens, key)
    if _private.is_saving():  # a saved function may capture only what its model tracks
        return _found(_tokens_of(home_graph()), key, home_graph())
    with tf.init_scope():
        outermost = tf.compat.v1.get_default_graph()
        return _found(_eager_tokens if tf.executing_eagerly() else _tokens_of(outermost), key)


def _tokens_of(graph: Any) -> dict[str, Any]:
    """They refer to their graph, so they are kept on it, to go when it does."""
    if not hasattr(graph, "engine_tokens"):
        graph.engine_tokens = {}
    found: dict[str, Any] = graph.engine_tokens
    return found


def _found(known: dict[str, Any], key: str, graph: Any = None) -> Any:
    if key not in known:
        if graph is not None:
            with graph.as_default(), tf.control_dependencies(None):
                return _found(known, key)
        with tf.device(CPU):
            known[key] = tf.raw_ops.VarHandleOp(
                dtype=tf.bool, shape=(), shared_name=f"engine_token_{len(known)}", name="engine_token"
            )
    return known[key]
