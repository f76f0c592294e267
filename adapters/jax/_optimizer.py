"""An optax transformation that reduces gradients over the ranks before another one sees them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from engine.jax._collectives import collectives, reduce_gradients
from engine.jax._library import jax, jnp
from engine.jax._replicas import check_replicas
from engine.jax.sharding._transformation import ShardedTransformation
from engine.training import adapter
from engine.training.adapter import (
    Adasum,
    Average,
    Compressor,
    NoneCompressor,
    Options,
    ProcessSet,
    Sum,
    global_process_set,
)


def DistributedOptimizer(
    transformation: Any,
    *,
    compression: type[Compressor] = NoneCompressor,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    prefix: str | None = None,
    shard_state: bool = False,
) -> Any:
    """Wrap an optax transformation, so that it updates by the gradients of all ranks.

    The result is a transformation with the same state, unless `backward_passes_per_step` is above 1. With
    `shard_state`, each rank has the state of only some parameters, and computes only their updates.
    """
    import optax

    options = Options.among(locals())
    if not all(callable(getattr(transformation, each, None)) for each in ("init", "update")):
        raise TypeError(f"expected an optax transformation, such as optax.adam(1e-3), not {transformation!r}")
    inner = optax.with_extra_args_support(transformation)
    step = _Step(inner, options)
    if options.passes == 1:
        return optax.GradientTransformationExtraArgs(step.inner.init, step.update)

    def init(params: Any) -> Any:
        window = {"passes": jnp.zeros((), jnp.int32), "sums": jax.tree.map(jnp.zeros_like, params)}
        state = step.inner.init(params)
        return replace(state, window=window) if shard_state else window | {"inner": state}

    return optax.GradientTransformationExtraArgs(
        init, step.accumulate_sharded if shard_state else step.accumulate
    )


class _Step:
    def __init__(self, inner: Any, options: Options) -> None:
        self.inner = ShardedTransformation(inner, options) if options.shard_state else inner
        self._options = options
        self._label = adapter.escape(options.prefix)
        self._update: Callable[..., tuple[Any, Any]] = self.inner.update
        if options.shard_state:
            self._update = functools.partial(self._update, (self._name("gradients"), self._name("updates")))

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        options = self._options
        if not adapter.is_member(options.process_set):
            return self._update(updates, state, params, **extra)
        if adapter.replica_check_interval():
            self._check_replicas(params)
        extra = extra and self._of_all_ranks(extra)
        if options.op != Adasum and not options.shard_state:
            updates = reduce_gradients(updates, self._name("gradients"), options.op, options)
        updates, state = self._update(updates, state, params, **extra)
        if options.op == Adasum:
            updates = reduce_gradients(updates, self._name("updates"), Adasum, options)
        return updates, state

    def accumulate(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        """Add up the gradients on this rank. All passes but the last send nothing, and give zeros."""
        passes, sums = state["passes"] + 1, jax.tree.map(jnp.add, state["sums"], updates)
        count = self._options.passes

        def last() -> tuple[Any, Any]:
            total = jax.tree.map(lambda each: each / count, sums) if self._options.average_passes else sums
            updates, inner = self.update(total, state["inner"], params, **extra)
            return updates, {"passes": passes * 0, "sums": jax.tree.map(jnp.zeros_like, sums), "inner": inner}

        def earlier() -> tuple[Any, Any]:
            updates, types = jax.eval_shape(last)
            kept = {"passes": passes, "sums": sums, "inner": state["inner"]}
            cast = jax.tree.map(lambda each, like: jnp.asarray(each, like.dtype), kept, types)
            return jax.tree.map(jnp.zeros_like, updates), cast

        updates, state = jax.lax.cond(passes == count, last, earlier)
        return updates, state

    def accumulate_sharded(
        self, updates: Any, state: Any, params: Any = None, **extra: Any
    ) -> tuple[Any, Any]:
        self.inner.require_share(state)
        updates, window = self.accumulate(
            updates, state.window | {"inner": replace(state, window=None)}, params, **extra
        )
        return updates, replace(window.pop("inner"), window=window)

    def _name(self, key: str) -> str | None:
        return adapter.request_name(self._label, key) if self._label else None

    def _check_replicas(self, params: Any) -> None:
        named = {jax.tree_util.keystr(path): each for path, each in jax.tree.leaves_with_path(params)}
        if named:
            label = self._label or f"{adapter.checksum_of(list(named)):x}"
            check_replicas(label, self._options.process_set, list(named), list(named.values()), "before")

    def _of_all_ranks(self, extra: dict[str, Any]) -> dict[str, Any]:
        """Reduce optax's arguments that describe the loss, or each rank would choose a step of its own."""
        op = Sum if self._options.op == Sum else Average
        reduce = functools.partial(collectives.allreduce, op=op, process_set=self._options.process_set)
        given = {key: extra[key] for key in ("value", "grad") if key in extra}
        extra = {**extra, **reduce(given, name=self._name("loss"))}
        if (value_fn := extra.get("value_fn")) is None:
            return extra
        if self._options.op != Average:
            raise ValueError("a transformation that takes value_fn, such as a line search, needs op=Average")

        @functools.wraps(value_fn)  # optax reads its signature
        def average_value_fn(params: Any, *args: Any, **kwargs: Any) -> Any:
            # These zeros leave the parameters as they are, and average the gradient that passes through them.
            zeros = jax.tree.map(lambda each: each - jax.lax.stop_gradient(each), params)
            params = jax.tree.map(
                jnp.add, jax.lax.stop_gradient(params), reduce(zeros, name=self._name("trial"))
            )
            return reduce(value_fn(params, *args, **kwargs), name=self._name("trial loss"))

        return extra | {"value_fn": average_value_fn}
