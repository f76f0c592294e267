"""What engine.keras needs of a back end, on JAX. The other back ends' files have the same names."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras

from engine.jax import _collectives
from engine.jax._collectives import Collectives, reduce_gradients
from engine.jax._collectives import collectives as _exact
from engine.jax._library import jax, jnp
from engine.jax._primitives import check, is_staging
from engine.jax._replicas import check_replicas
from engine.jax._session import outside_jit
from engine.jax.compression import Compression
from engine.training import adapter
from engine.training.adapter import Adasum, EagerReducer, Max, Options, ProcessSet, Sum

__all__ = ["Compression", "collectives"]

T = TypeVar("T")
State = tuple[list[Any], list[Any]]  # the values of the trainable variables, and those of the optimizer's


class _HorovodCollectives(Collectives):
    def allreduce(
        self, tree: Any, average: bool | None = None, *, op: int | None = None, **options: Any
    ) -> Any:
        return super().allreduce(tree, op=adapter.op_from(op, average), **options)


collectives: Any = _HorovodCollectives(horovod_gradient=True)


python_entry_point = outside_jit
outside_graph = jax.ensure_compile_time_eval


def entry_point(function: T) -> T:
    return function


def executing_eagerly() -> bool:
    return not is_staging()


def is_exporting() -> bool:
    return False  # an export traces only inference


def evaluated(result: Any) -> Any:
    return result


def as_tensor(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value)


def broadcast_global_variables(root_rank: int) -> None:
    raise RuntimeError("JAX has no global variables; use broadcast_variables(model.weights, root_rank)")


@outside_jit
def broadcast_variables(variables: Sequence[Any], root_rank: int, process_set: ProcessSet) -> None:
    variables = adapter.after_broadcasting_shares(variables, root_rank, process_set)
    values = _exact.broadcast([each.value for each in variables], root_rank, process_set=process_set)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def broadcast_from_owners(
    variables: list[Any], owners: tuple[int, ...], name: str, process_set: ProcessSet
) -> None:
    values = _collectives.broadcast_from_owners([each.value for each in variables], owners, name, process_set)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def sum_over_ranks(tensor: Any, name: str, process_set: ProcessSet) -> Any:
    return _exact.allreduce(tensor, name=name, op=Sum, process_set=process_set)


def is_sparse(gradient: Any) -> bool:
    return False  # it is made dense before it is reduced


def before_first_step(model: Any, action: Callable[[], None]) -> None:
    """Do nothing, because fit() builds the whole model before any callback runs."""


def scaler(variables: Sequence[Any]) -> Callable[[float], None]:
    """A function that multiplies the variables by a factor."""

    def scale(factor: float) -> None:
        for each in variables:
            each.assign(each.value * factor)

    return scale


def moments(inputs: Any, axes: list[int], mask: Any, process_set: ProcessSet) -> tuple[Any, Any]:
    """The mean and variance over `axes` and over the ranks. JAX usually has no float64 to add squares in."""
    mask = jnp.broadcast_to(True if mask is None else mask.astype(bool)[..., None], inputs.shape)

    def total(values: Any) -> Any:
        return jnp.where(mask, values, 0).sum(axes, keepdims=True)

    count = total(jnp.ones_like(inputs))
    mean = total(inputs) / jnp.maximum(count, 1)
    own = jnp.stack([count, mean, total(jnp.square(inputs - mean)) / jnp.maximum(count, 1)])
    # An allgather would do, but only an allreduce goes on without the ranks that have joined.
    table = jnp.zeros((process_set.size(), *own.shape), own.dtype).at[process_set.rank()].set(own)
    counts, means, variances = _exact.allreduce(table, op=Sum, process_set=process_set).swapaxes(0, 1)
    return adapter.pooled_moments(jnp.where(counts.any(0), counts, 1), means, variances)[1:]


class OptimizerReducer(EagerReducer):
    def __init__(self, options: Options) -> None:
        super().__init__(collectives, options)
        # The number of passes and the sums of `apply_stateless`. As the optimizer's own variables, they would
        # be saved with it, and the file would no longer load without the engine.
        self._references: tuple[Any, list[Any]] | None = None

    def restart(self) -> None:
        super().restart()
        if self._references is not None:
            self._references = None
            jax.clear_caches()  # the compiled steps hold them

    def apply(self, gradients: Sequence[Any], variables: Sequence[Any], apply: Callable[..., Any]) -> Any:
        if self.options.passes > 1 and is_staging():
            raise ValueError("under jit, backward_passes_per_step needs stateless_apply in place of apply")
        return super().apply(gradients, variables, apply)

    def apply_stateless(
        self, gradients: list[Any], variables: list[Any], state: State, apply: Callable[[list[Any]], State]
    ) -> State:
        """Return the state after a backward pass. `apply` computes it from the gradients of a whole step."""
        if self.options.passes == 1:
            return self._step(gradients, variables, state[0], apply)
        passes, references = self._references or self._new_references(variables)
        made, count = passes[...] + 1, self.options.passes
        sums = [reference[...] + each for reference, each in zip(references, gradients, strict=True)]
        passes[...] = made % count
        for reference, total in zip(references, sums, strict=True):
            reference[...] = jnp.where(made == count, 0, total)

        def step() -> State:
            totals = [each / count for each in sums] if self.options.average_passes else sums
            return self._step(totals, variables, state[0], apply)

        def wait() -> State:
            return list(map(as_tensor, state[0])), list(map(as_tensor, state[1]))

        result: State = (
            jax.lax.cond(made == count, step, wait) if is_staging() else (step if made == count else wait)()
        )
        return result

    def _new_references(self, variables: list[Any]) -> tuple[Any, list[Any]]:
        if not hasattr(jax, "new_ref"):
            raise ValueError(
                f"backward_passes_per_step needs jax.new_ref, which JAX {jax.__version__} lacks; upgrade it, "
                "or give the optimizer gradient_accumulation_steps"
            )
        with jax.ensure_compile_time_eval():
            sums = [jax.new_ref(self.zeros(each)) for each in variables]
            self._references = jax.new_ref(jnp.zeros((), jnp.int32)), sums
        return self._references

    def _step(
        self,
        gradients: list[Any],
        variables: list[Any],
        values: list[Any],
        apply: Callable[[list[Any]], State],
    ) -> State:
        identities = set(map(id, self.shared(variables)))
        shared = [index for index, each in enumerate(variables) if id(each) in identities]
        if self.options.op != Adasum:
            after, own = map(list, apply(self.reduce(gradients, variables)))
        else:
            after, own = map(list, apply(gradients))
            starts = [as_tensor(values[index]) for index in shared]
            changes = [after[index] - start for index, start in zip(shared, starts, strict=True)]
            combined = self.reduce(changes, [variables[index] for index in shared])
            for index, start, change in zip(shared, starts, combined, strict=True):
                after[index] = start + change
        if adapter.replica_check_interval():
            self._check_values([variables[index] for index in shared], [after[index] for index in shared])
        return after, own

    def _check_replicas(self, variables: Sequence[Any]) -> None:
        self._check_values(variables, [each.value for each in variables])

    def _check_values(self, variables: Sequence[Any], values: list[Any]) -> None:
        check_replicas(self.label, self.options.process_set, list(map(self.path, variables)), values, "after")

    def value(self, variable: Any) -> Any:
        return variable.value

    def copy(self, tensor: Any) -> Any:
        return tensor  # it is immutable

    def dense(self, gradient: Any) -> Any:
        return keras.ops.convert_to_tensor(gradient, sparse=False)

    def zeros(self, variable: Any) -> Any:
        return jnp.zeros(variable.shape, variable.dtype)

    def host_array(self, variable: Any) -> Any:
        return variable.numpy()

    def _reduce_entries(self, entries: list[adapter.Entry], op: int, role: str) -> list[Any]:
        if is_staging():
            return self._reduce_in_xla(entries, op, role, check)
        return super()._reduce_entries(entries, op, role)

    def _reduce_map(self, used: adapter.UsedParameterMap, name: str) -> Any:
        """This goes through XLA too, so that it meets the map of a rank that has compiled its step."""
        return jax.device_get(
            _exact.allreduce(used.entries, name=name, op=Max, process_set=self.options.process_set)
        )

    def _allreduce(self, gradients: list[Any], name: str, op: int, owners: tuple[int, ...]) -> list[Any]:
        return list(reduce_gradients(gradients, name, op, self.options, owners))
