"""An optax transformation with which the ranks step alone, and meet once in each round."""

from typing import Any

from engine.jax._library import jax, jnp
from engine.jax._optimizer import DistributedOptimizer
from engine.jax._primitives import is_staging
from engine.training.adapter import Compressor, NoneCompressor, ProcessSet, global_process_set, local_steps


def _widened(tree: Any) -> Any:
    """The outer optimizer works in float32 at least. These are copies, since a step may donate its arrays."""
    return jax.tree.map(
        lambda each: jnp.array(each, jnp.promote_types(jnp.result_type(each), "float32")), tree
    )


def _choose(predicate: Any, then: Any, otherwise: Any) -> Any:
    """Outside `jit`, `lax.cond` would compile both functions at every step."""
    if is_staging() or isinstance(predicate, jax.core.Tracer):
        return jax.lax.cond(predicate, then, otherwise)
    return then() if predicate else otherwise()


def LocalStepsOptimizer(
    inner: Any,
    every: int = 50,
    outer: Any = None,
    *,
    compression: type[Compressor] = NoneCompressor,
    average_within_hosts: bool = False,
    process_set: ProcessSet = global_process_set,
    prefix: str | None = None,
) -> Any:
    """Take `every` steps of `inner` on each rank alone, and then one step of `outer` together.

    Both are optax transformations, and so is the result. Its `update` needs `params`, and ends the round
    early if it is given `finish_round=True`. docs/slow-links.md describes the arguments.
    """
    import optax

    options = local_steps.LocalSteps(every, compression, average_within_hosts, process_set, prefix)
    if not all(callable(getattr(inner, each, None)) for each in ("init", "update")):
        raise TypeError(f"inner must be an optax transformation, such as optax.adam(1e-3), not {inner!r}")
    if outer is None:
        outer = optax.sgd(local_steps.OUTER_RATE, local_steps.OUTER_MOMENTUM, nesterov=True)
    outer = DistributedOptimizer(outer, **options.for_outer())
    if average_within_hosts:  # XLA keeps the calls in order, so they need no numbered names
        inner = DistributedOptimizer(inner, process_set=local_steps.ranks_of_this_host(), prefix=prefix)
    inner = optax.with_extra_args_support(inner)

    def init(params: Any) -> dict[str, Any]:
        starts, inner_state = _widened(params), inner.init(params)
        if hasattr(inner_state, "layout"):
            raise local_steps.sharded_inner_error()
        return {
            "version": jnp.array(local_steps.STATE_VERSION),
            "rounds": jnp.zeros((), jnp.int32),
            "steps": jnp.zeros((), jnp.int32),
            "starts": starts,
            "inner": inner_state,
            "outer": outer.init(starts),
        }

    def update(
        updates: Any, state: dict[str, Any], params: Any = None, *, finish_round: Any = False, **extra: Any
    ) -> tuple[Any, dict[str, Any]]:
        if params is None:
            raise ValueError("LocalStepsOptimizer needs the weights: call update(gradients, state, params)")
        if not isinstance(state["version"], jax.core.Tracer):
            local_steps.check_round_version(int(state["version"]))
        # The weights may be broadcast after init(). Later rounds start from the outer optimizer's own result,
        # which is the same on all ranks. The weights only come within rounding of it, by adding an update.
        is_first = (state["rounds"] == 0) & (state["steps"] == 0)
        starts = _choose(is_first, lambda: _widened(params), lambda: state["starts"])
        updates, inner_state = inner.update(updates, state["inner"], params, **extra)
        going_on = state | {"steps": state["steps"] + 1, "starts": starts, "inner": inner_state}

        def finish() -> tuple[Any, dict[str, Any]]:
            moves = jax.tree.map(jnp.subtract, starts, optax.apply_updates(params, updates))
            changes, outer_state = outer.update(moves, state["outer"], starts)
            results = optax.apply_updates(starts, changes)
            jumps = jax.tree.map(
                lambda new, old, like: (new - old).astype(like.dtype), results, params, updates
            )
            ended = {"rounds": state["rounds"] + 1, "steps": state["steps"] * 0}
            return jumps, going_on | ended | {"starts": results, "outer": outer_state}

        result: tuple[Any, dict[str, Any]] = _choose(
            (going_on["steps"] >= options.every) | finish_round, finish, lambda: (updates, going_on)
        )
        return result

    return optax.GradientTransformationExtraArgs(init, update)
