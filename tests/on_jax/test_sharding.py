"""`DistributedOptimizer(shard_state=True)` on three ranks, against one process with the whole batch."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import engine.jax as hvd
from on_jax.test_optimizer import X, Y, assert_close, clipped, new_parameters, new_step, sgd, train
from support.ranks import Job

sharded = functools.partial(hvd.DistributedOptimizer, shard_state=True)
FROZEN = {"dense": {"kernel": "trained", "bias": "frozen"}}
TRANSFORMATIONS = {
    "adamw": lambda: optax.adamw(optax.cosine_decay_schedule(0.1, 6)),
    "clipped": clipped,
    "adafactor": lambda: optax.adafactor(0.1, min_dim_size_to_factor=2),
    "lamb": lambda: optax.lamb(0.1),
    "skipping": lambda: optax.apply_if_finite(optax.novograd(0.1), 3),
    "masked": lambda: optax.multi_transform({"trained": sgd(), "frozen": optax.set_to_zero()}, FROZEN),
}
if hasattr(optax.contrib, "muon"):
    TRANSFORMATIONS["muon"] = lambda: optax.contrib.muon(0.1)


def steps(optimizer, params, state, numbers, rank=0, size=1, **options):
    step = new_step(optimizer, **options)
    for number in numbers:
        params, state = step(params, state, X[number, rank::size], Y[number, rank::size])
    return params, state


def from_the_start(optimizer, numbers, *place, **options):
    return steps(optimizer, new_parameters(), optimizer.init(new_parameters()), numbers, *place, **options)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_any_transformation_gives_the_one_process_result_and_state(trio, name):
    """There are two parameters, so one rank owns none."""
    expected = jax.device_get(from_the_start(TRANSFORMATIONS[name](), range(4)))

    @trio.run
    def _(rank, size):
        params, state = from_the_start(sharded(TRANSFORMATIONS[name]()), range(4), rank, size)
        assert_close((params, hvd.full_state_dict(state)), expected, 1e-4)
        assert rank < 2 or all(each.shape not in [(4, 2), (2,)] for each in jax.tree.leaves(state))


def test_eagerly_in_a_process_set_and_with_several_passes(trio):
    @trio.run
    def _(rank, size):
        members = hvd.add_process_set([0, 2])
        optimizer = sharded(sgd(), process_set=members, prefix="p")
        place = (members.rank(), 2) if members.included() else (0, 1)
        assert_close(train(optimizer, *place, steps=2, wrap=lambda step: step), train(sgd(), steps=2))
        hvd.remove_process_set(members)

        optimizer = sharded(sgd(), backward_passes_per_step=2, average_aggregated_gradients=True)
        params, state = from_the_start(optimizer, range(4), rank, size)
        expected, plain = from_the_start(optax.MultiSteps(sgd(), 2), range(4))
        assert_close((params, hvd.full_state_dict(state)), (expected, plain.inner_opt_state))
        with pytest.raises(ValueError, match="more passes are to come"):
            hvd.full_state_dict(steps(optimizer, params, state, [4], rank, size)[1])


def test_state_is_spread_evenly_and_only_a_global_norm_needs_all_gradients_everywhere(trio):
    @trio.run
    def _(rank, size):
        params = [{"b1": jnp.ones(9), "w": jnp.ones((9, 20))} for _ in range(6)]
        for make, to_owners in [(optax.inject_hyperparams(optax.adam), True), (lambda _: clipped(), False)]:
            optimizer = sharded(make(0.1))
            state, full = optimizer.init(params), make(0.1).init(params)
            own, whole = (sum(leaf.size for leaf in jax.tree.leaves(each)) for each in (state, full))
            assert own <= 1.1 * whole / size
            calls = [
                each.params.get("call")
                for each in jax.make_jaxpr(optimizer.update)(params, state, params).eqns
            ]
            assert [bool(call.owners) for call in calls if call] == [to_owners, True]
        state = sharded(optax.inject_hyperparams(optax.sgd)(0.1)).init(params)
        state.hyperparams["learning_rate"] = jnp.float32(rank)
        assert hvd.broadcast_parameters(state, 2).hyperparams["learning_rate"] == 2


def test_what_cannot_work_is_refused_by_name(trio):
    @trio.run
    def _(rank, size):
        params = new_parameters()
        for transformation, name in [
            (optax.scale_by_lbfgs(), "ScaleByLBFGSState"),
            (optax.MultiSteps(clipped(), 2), "MultiStepsState"),
        ]:
            optimizer = sharded(transformation)
            with pytest.raises(ValueError, match=f"shard_state=True cannot work with {name}"):
                optimizer.update(params, optimizer.init(params), params)
        state = sharded(optax.contrib.schedule_free(optax.sgd(0.1), 0.1)).init(params)
        with pytest.raises(ValueError, match=r"broadcast the parameters before init\(\)"):
            hvd.broadcast_parameters(state, 0)


def test_a_ranks_own_state_never_loads(trio):
    @trio.run
    def _(rank, size):
        optimizer, params = sharded(plain := optax.adam(0.1)), new_parameters()
        state = optimizer.init(params)
        rank_0s = pickle.loads(hvd.broadcast_object(pickle.dumps(state)))
        for load in (lambda: hvd.load_state_dict(state, rank_0s), lambda: plain.update(params, rank_0s)):
            with pytest.raises(ValueError, match=r"share of rank 0 of 3; call full_state_dict\(\)"):
                load()
        if rank:
            with pytest.raises(RuntimeError, match=r"load the result of full_state_dict\(\)"):
                optimizer.update(params, rank_0s)
        with pytest.raises(TypeError, match="load_state_dict"):
            optimizer.update(params, plain.init(params))
        with pytest.raises(ValueError, match="not this optimizer's"):
            hvd.load_state_dict(state, sgd().init(params))
        with pytest.raises(hvd.MismatchError, match="only some ranks have loaded"):
            hvd.broadcast_parameters(state if rank else hvd.load_state_dict(state, plain.init(params)), 0)


def resume(saved, numbers, rank, size):
    optimizer, params = sharded(optax.adam(0.1)), new_parameters()
    state = params, optimizer.init(params)
    state = state if saved is None else hvd.load_state_dict(state, pickle.loads(saved))
    # Every number of ranks divides these rows.
    step = new_step(optimizer)
    for number in numbers:
        state = step(*state, *(np.tile(each[number], (2, 1))[rank::size] for each in (X, Y)))
    return pickle.dumps(jax.device_get(hvd.full_state_dict(state, root_rank=0)))


@pytest.mark.parametrize("sizes", [(3, 3), pytest.param((4, 3, 8, 1), marks=pytest.mark.extended)])
def test_saving_and_resuming_at_any_number_of_ranks(trio, sizes):
    def on(size, *arguments):
        with Job(size) as other:
            first, *rest = (trio if size == 3 else other).run(functools.partial(resume, *arguments))
        assert all(pickle.loads(each) is None for each in rest)
        return first

    saved, plain = on(sizes[0], None, range(2)), optax.adam(0.1)
    expected = from_the_start(plain, range(4))
    assert_close(steps(plain, *pickle.loads(saved), range(2, 4)), expected)
    for size in sizes[1:]:
        assert_close(pickle.loads(on(size, saved, range(2, 4))), expected)
