"""The collectives, on arrays and pytrees. A pytree's leaves travel as one group."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy

from engine.jax._errors import UnexpectedRows
from engine.jax._library import jax, jnp
from engine.jax._primitives import is_staging, run
from engine.training import adapter
from engine.training.adapter import (
    Average,
    Compressor,
    Kind,
    NoneCompressor,
    ProcessSet,
    XlaCall,
    global_process_set,
)

Counts = Sequence[int]
Rows = tuple[tuple[int, ...], ...]


def _as_array(leaf: Any, path: str) -> Any:
    try:
        if isinstance(leaf, str | bytes):
            raise TypeError
        return jnp.asarray(leaf)
    except TypeError:
        raise TypeError(
            f"{f'the leaf {path}' if path else 'the value'} is of type {type(leaf).__name__}, not an array "
            "or a number; send other objects with broadcast_object or allgather_object"
        ) from None


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


class _Group:
    """A pytree's leaves, and the checked call that sends them."""

    def __init__(
        self,
        kind: Kind,
        tree: Any,
        name: str | None,
        process_set: ProcessSet,
        compression: type[Compressor] = NoneCompressor,
        **arguments: Any,
    ) -> None:
        adapter.check_is_process_set(process_set)
        pairs, self._structure = jax.tree.flatten_with_path(tree)
        paths = tuple(jax.tree_util.keystr(path) for path, _ in pairs)
        self._leaves = [_as_array(leaf, path) for (_, leaf), path in zip(pairs, paths, strict=True)]
        copies = kind not in (Kind.ALLREDUCE, Kind.REDUCESCATTER)
        self._keys = {index for index, each in enumerate(self._leaves) if copies and _is_key(each)}
        self.arrays = [
            jax.random.key_data(each) if index in self._keys else each
            for index, each in enumerate(self._leaves)
        ]
        self._compression = compression
        if "op" in arguments:
            arguments["op"] = adapter.op_with(compression, arguments["op"])
        grouped = paths != ("",)
        outlines = [(each.dtype.name, (0,) * each.ndim) for each in self.arrays]
        adapter.validate(kind, grouped, outlines, name, process_set, **arguments)
        self.call = XlaCall.within(
            process_set,
            kind,
            name,
            grouped=grouped,
            paths=paths,
            structure=adapter.checksum_of(paths),
            **arguments,
        )

    def run(self, **changes: Any) -> Any:
        call = replace(self.call, **changes)
        results = self.arrays and adapter.with_compression(
            self._compression, self.arrays, lambda sent: run(call, sent)
        )
        for index in self._keys:
            kind = jax.random.key_impl(self._leaves[index])
            results[index] = jax.random.wrap_key_data(results[index], impl=kind)
        return self._structure.unflatten(results)

    def rows(self, argument: str, counts: Counts) -> Rows:
        """Check an argument that has a number of rows for each rank, and repeat it for each leaf."""
        try:
            numbers = tuple(map(operator.index, counts))
        except TypeError:
            raise TypeError(
                f"{self.call}: {argument} must be a sequence of integers that are known when the function is "
                f"traced, not {counts!r}"
            ) from None
        if len(numbers) != len(self.call.ranks) or min(numbers) < 0:
            raise ValueError(
                f"{self.call}: {argument} is {list(numbers)}, and needs a number from 0 up for each of "
                f"{len(self.call.ranks)} ranks"
            )
        return (numbers,) * len(self.arrays)

    def exchange(self, sent: Rows) -> Rows:
        """Tell each rank how many rows of each leaf it gets, and return how many it sends."""
        call = replace(self.call.derived("rows", ()), kind=Kind.ALLTOALL)
        (table,) = run(call, [jnp.array(sent, jnp.int32).T])
        return tuple(map(tuple, numpy.asarray(table).T.tolist()))

    def run_with_any_rows(self, part: Callable[[int], int], **changes: Any) -> Any:
        """Try equal numbers of rows first. If the ranks' differ, all of them see that and try again."""
        try:
            return self.run(**changes)
        except UnexpectedRows:
            sent = tuple((part(len(each)),) * len(self.call.ranks) for each in self.arrays)
        return self.run(received=self.exchange(sent), **changes)


class Collectives:
    """The collectives, with JAX's rules for gradients or with Horovod's."""

    def __init__(self, horovod_gradient: bool) -> None:
        self._rules = {"horovod_gradient": horovod_gradient}

    def allreduce(
        self,
        tree: Any,
        *,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        compression: type[Compressor] = NoneCompressor,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """postscale_factor * op(prescale_factor * leaf) over the ranks, for each leaf."""
        factors = {"prescale": prescale_factor, "postscale": postscale_factor}
        return _Group(Kind.ALLREDUCE, tree, name, process_set, compression, op=op, **factors).run(
            **self._rules
        )

    def reducescatter(
        self,
        tree: Any,
        *,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        compression: type[Compressor] = NoneCompressor,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Reduce, and return this rank's share of each leaf's rows. Spare rows go to the lowest ranks."""
        factors = {"prescale": prescale_factor, "postscale": postscale_factor}
        group = _Group(Kind.REDUCESCATTER, tree, name, process_set, compression, op=op, **factors)
        return group.run(**self._rules)

    def broadcast(
        self,
        tree: Any,
        root_rank: int,
        *,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Return the tree of `root_rank`, which is a global rank even with a process set."""
        return _Group(Kind.BROADCAST, tree, name, process_set, root_rank=root_rank).run(**self._rules)

    def allgather(
        self,
        tree: Any,
        *,
        name: str | None = None,
        rows: Counts | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Concatenate the ranks' leaves along their first dimension, in which they may differ.

        Under `jit`, a result's shape is fixed in advance. If the lengths differ there, `rows` lists them.
        """
        group = _Group(Kind.ALLGATHER, tree, name, process_set)
        if rows is None:
            return group.run_with_any_rows(lambda own: own, **self._rules)
        return group.run(received=group.rows("rows", rows), **self._rules)

    def alltoall(
        self,
        tree: Any,
        splits: Counts | None = None,
        *,
        name: str | None = None,
        received_splits: Counts | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Send `splits[i]` rows of each leaf to member i, or equal parts.

        With `splits`, this also returns how many rows came from each member. Under `jit`, a result's shape is
        fixed in advance, so unequal parts need `received_splits`, which lists those numbers.
        """
        group = _Group(Kind.ALLTOALL, tree, name, process_set)
        size, sent = len(group.call.ranks), () if splits is None else group.rows("splits", splits)
        outlines = [(each.dtype.name, each.shape) for each in group.arrays]
        own = None if splits is None else sent if group.call.grouped else sent[0]
        adapter.validate(Kind.ALLTOALL, group.call.grouped, outlines, name, process_set, splits=own)
        if received_splits is not None:
            received = group.rows("received_splits", received_splits)
        elif splits is None:
            return group.run_with_any_rows(lambda own: own // size, **self._rules)
        elif is_staging():
            raise ValueError(f"{group.call}: under jit, splits needs received_splits, for the result's shape")
        else:
            received = sent and group.exchange(sent)
        result = group.run(sent=sent, received=received, **self._rules)
        return result if splits is None else (result, jnp.array(received[0] if received else [0] * size))


collectives = Collectives(horovod_gradient=False)


def has_values(gradient: Any) -> bool:
    """The gradient of an integer parameter has none."""
    return bool(getattr(gradient, "dtype", None) != jax.dtypes.float0)


def broadcast_from_owners(
    arrays: list[Any], owners: Sequence[int], name: str | None, process_set: ProcessSet
) -> list[Any]:
    """The other ranks' arrays give only the shapes, and their memory."""
    group = _Group(Kind.BROADCAST, arrays, name, process_set, root_rank=process_set.ranks[0])
    return list(group.run(in_place=True, root_rank=0, owners=tuple(owners)))


def reduce_gradients(
    tree: Any, name: str | None, op: int, options: adapter.Options, owners: tuple[int, ...] = ()
) -> Any:
    """Allreduce arrays that are not needed afterwards, or reduce each that has values to its owner."""
    values = jax.tree.map(lambda each: each if has_values(each) else None, tree)
    if name is None and adapter.is_int8(options.compression):  # the rounding errors are kept by name
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(values)]
        name = adapter.request_name(f"#{adapter.checksum_of(paths):x}", "gradients")
    prescale, postscale = options.scale_factors
    how = {"op": op, "prescale": prescale, "postscale": postscale}
    group = _Group(Kind.ALLREDUCE, values, name, options.process_set, options.compression, **how)
    return jax.tree.map(
        lambda own, reduced: own if reduced is None else reduced,
        tree,
        group.run(in_place=True, owners=owners),
    )
