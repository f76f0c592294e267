"""Reducing a list of TensorFlow's gradients, eagerly or in a graph."""

from collections.abc import Sequence
from typing import Any

from engine.tensorflow import _ordering, _xla
from engine.tensorflow._agreement import assert_agreement
from engine.tensorflow._collectives import reduce_all, size_op
from engine.tensorflow._library import tf
from engine.tensorflow._operations import collective
from engine.tensorflow._values import dense, is_variable, owner_of, unwrapped
from engine.training import adapter
from engine.training.adapter import ABSENT, DENSE, SPARSE, Kind

# Eager mode has no graph, so the `tf` module serves as its key. Any long-lived object would do.
_reduced = adapter.ReducedGradients(lambda: _ordering.owning_graph() or tf)


def _bytes_of(source: Any) -> int:
    """A variable's size in bytes.

    A tensor counts as 0, because the ranks may differ in how much of its shape they know.
    """
    variable = unwrapped(source)
    return (variable.shape.num_elements() or 0) * variable.dtype.size if is_variable(variable) else 0


class TensorFlowReducer(adapter.Reducer):
    _began = -1

    def begin(self) -> None:
        """Note that new gradients are about to be computed, which cannot derive from earlier reduced ones."""
        self._began = _reduced.next_time()

    def record_reduced(self, results: Sequence[Any], sources: Sequence[Any]) -> None:
        pairs = zip(results, sources, strict=True)
        owned = [(result, owner_of(source)) for result, source in pairs if is_variable(source)]
        _reduced.record(owned, self.options.process_set, self.local_identities())

    def record_applied(self, variables: Sequence[Any]) -> None:
        _reduced.record_applied(map(owner_of, variables))

    def identity(self, variable: Any) -> int:
        return id(owner_of(variable))

    def path(self, variable: Any) -> str:
        return str(getattr(variable, "path", None) or variable.name) if is_variable(variable) else "tensor"

    def value(self, variable: Any) -> Any:
        return unwrapped(variable).read_value()

    def copy(self, tensor: Any) -> Any:
        return tf.identity(tensor)

    def assign(self, variable: Any, tensor: Any) -> Any:
        return unwrapped(variable).assign(tensor, read_value=False)

    def after(self, results: Any) -> Any:
        return _ordering.after(results)

    def _is_final(self, gradient: Any, variable: Any) -> bool | None:
        return _reduced.is_reduced(gradient, owner_of(variable), self.options.process_set, self._began)

    def _form(self, gradient: Any) -> int:
        if gradient is None:
            return ABSENT
        is_sparse = isinstance(gradient, tf.IndexedSlices) and not self.options.sparse_as_dense
        return SPARSE if is_sparse and not _xla.is_compiling() else DENSE

    def _in_form(self, gradient: Any, variable: Any, form: int) -> Any:
        variable = unwrapped(variable)
        if form == DENSE:
            return tf.zeros_like(variable) if gradient is None else dense(gradient)
        if gradient is None:
            values = tf.zeros([0, *variable.shape[1:]], variable.dtype)
            return tf.IndexedSlices(values, tf.zeros([0], tf.int64), tf.shape(variable))
        return tf.IndexedSlices(gradient.values, tf.cast(gradient.indices, tf.int64), gradient.dense_shape)

    def _divided(self, gradient: Any) -> Any:
        ranks = tf.cast(size_op(self.options.process_set.process_set_id or 0), gradient.dtype)
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(gradient.values / ranks, gradient.indices, gradient.dense_shape)
        return gradient / ranks

    def _reduce_map(self, used: adapter.UsedParameterMap, name: str) -> Any:
        process_set = self.options.process_set
        (result,) = collective(Kind.ALLREDUCE, [used.entries], False, name, process_set, True, op=adapter.Max)
        return result.numpy() if tf.executing_eagerly() else result

    def _allreduce(self, gradients: list[Any], name: str, op: int, owners: tuple[int, ...]) -> list[Any]:
        options = self.options
        how = options.compression, op, *options.scale_factors
        return reduce_all(gradients, len(gradients) > 1, name, options.process_set, True, *how, owners)

    def _reduce_entries(
        self, entries: list[adapter.Entry], op: int, role: str
    ) -> list[tuple[adapter.Entry, Any]]:
        """In a graph, each unit gets its own operation, so that it overlaps with the rest of the step."""
        if tf.executing_eagerly():
            return super()._reduce_entries(entries, op, role)
        if _xla.is_compiling():
            return self._reduce_in_xla(entries, op, role, _xla.in_order)
        self._claim(entries)
        results: list[tuple[adapter.Entry, Any]] = []
        units = self._units([entry for entry in entries if entry.gradient is not None], _bytes_of)
        used, name = self._used_map(entries, units), self._map_name(role)
        paths = [self.path(entry.variable) for entry in entries]
        agreed = assert_agreement(name, used.entries, self._reduce_map(used, name), paths)
        for unit in units:
            tensors = [
                self._in_form(each.gradient, each.variable, self._form(each.gradient)) for each in unit
            ]
            name = self.name(unit[0].key, (role + "group" * (len(unit) > 1)).strip())
            with tf.control_dependencies([agreed]):
                results += self._send(unit, tensors, name, op)
        return results
