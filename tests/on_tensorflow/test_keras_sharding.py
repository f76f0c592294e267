"""`DistributedOptimizer(shard_state=True)` against one process, on each back end of Keras 3."""

import functools

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import engine.keras as hvd
from on_tensorflow.fitting import (
    ON_JAX,
    ON_TENSORFLOW,
    Y,
    as_numpy,
    assert_ranks_agree,
    assert_same,
    convert,
    fit,
    layers,
    new_model,
    optimizers,
)

sharded = functools.partial(hvd.DistributedOptimizer, shard_state=True)
BROADCAST = hvd.callbacks.BroadcastGlobalVariablesCallback


def several():
    by_path = optimizers.OptimizerMap(optimizers.Adam(0.05), {".*bias": optimizers.SGD(0.1, 0.9)})
    return optimizers.MultiOptimizer(by_path)


# Each is applied to given gradients without a graph, which takes little time.
OPTIMIZERS = {
    "AdamW": lambda: optimizers.AdamW(0.05, 0.3, amsgrad=True),
    "clipped": lambda: optimizers.RMSprop(0.05, momentum=0.5, global_clipnorm=0.5),
    "Nadam": lambda: optimizers.Nadam(0.05, clipnorm=0.5),
    "Adagrad": lambda: optimizers.Adagrad(0.05),
    "Adafactor": lambda: optimizers.Adafactor(0.05),
    "Lamb": lambda: optimizers.Lamb(0.05),
    "Muon": lambda: optimizers.Muon(0.05),
    "schedule-free": lambda: optimizers.ScheduleFreeAdamW(0.05),
    "averaging": lambda: optimizers.SGD(0.1, 0.9, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3),
    "accumulating": lambda: optimizers.Adam(0.05, gradient_accumulation_steps=2, global_clipnorm=0.5),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.05, global_clipnorm=0.1), 4.0, 2),
    "several": several,
}


def assert_same_state(full, optimizer):
    assert list(full) == [str(index) for index in range(len(optimizer.variables))]
    for value, variable in zip(full.values(), optimizer.variables, strict=True):
        assert_allclose(value, as_numpy(variable), atol=1e-5, strict=True)


def apply_steps(optimizer, weights, ranks, steps=range(4), overflow=None):
    """The gradient of the last weight is infinite on rank 0 in the step `overflow`."""
    for step in steps:
        parts = [
            [np.random.default_rng([step, rank]).standard_normal(each.shape, "f") for each in weights]
            for rank in ranks
        ]
        if step == overflow and 0 in ranks:
            parts[0][-1] += np.inf
        gradients = [convert(np.mean(each, 0)) for each in zip(*parts, strict=True)]
        if not ON_JAX or overflow is None:
            optimizer.apply(gradients, weights)
            continue
        if not optimizer.built:  # on JAX, Keras's loss scaler has only a stateless step
            optimizer.build(weights)
        values = ([each.value for each in listed] for listed in (optimizer.variables, weights))
        new = optimizer.stateless_apply(next(values), gradients, next(values))
        for variable, value in zip([*weights, *optimizer.variables], [*new[0], *new[1]], strict=True):
            variable.assign(value)


# JAX compiles each operation of an eager step, which is slow.
RARER = OPTIMIZERS.keys() - {"AdamW", "clipped", "Muon"} if ON_JAX else ()


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.extended] * (each in RARER)) for each in OPTIMIZERS]
)
def test_any_optimizer_gives_the_one_process_result_and_state(pair, name):
    """With one weight, a rank owns nothing."""

    @pair.run
    def _(rank, size):
        for count in (4, 1) if name in ("Nadam", "scaled") else (4,):
            ours, reference = new_model(sharded(OPTIMIZERS[name]())), new_model(OPTIMIZERS[name]())
            for model, ranks in ((ours, [rank]), (reference, range(size))):
                overflow = 1 if name == "scaled" else None
                apply_steps(model.optimizer, model.trainable_weights[:count], ranks, overflow=overflow)
            assert_same(ours, reference)
            assert_same_state(hvd.full_state_dict(ours.optimizer), reference.optimizer)
            emptied = hvd.allgather_object([each.shape == (0,) for each in ours.optimizer.variables])
            assert not np.all(emptied, 0).any() and np.any(emptied, 1).sum() == 1 + (count > 1)


FITS = {
    "graph": ({}, {"jit_compile": False}),
    "xla": ({"backward_passes_per_step": 2, "average_aggregated_gradients": True}, {"jit_compile": "auto"}),
}


@pytest.mark.parametrize("way", FITS)
def test_fit_with_mixed_precision_clipping_and_a_constraint(pair, way):
    @pair.run
    def _(rank, size):
        def new(optimizer, seed, **compiling):
            middle = [layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(0.5))]
            return new_model(optimizers.LossScaleOptimizer(optimizer, 8.0), seed, middle, **compiling)

        options, compiling = FITS[way]
        if way == "xla" and ON_TENSORFLOW:
            compiling = {"jit_compile": True}
        elif not ON_TENSORFLOW:
            compiling = {}
        make = functools.partial(optimizers.AdamW, 0.05, global_clipnorm=0.5)
        ours, reference = new(sharded(make(), **options), rank, **compiling), new(make(), 1)
        y = Y.copy()
        y[1, 0, 0] = np.inf
        fit(ours, rank, y=y, callbacks=[BROADCAST(1)])
        fit(reference, passes=options.get("backward_passes_per_step", 1), y=y)
        assert_same(ours, reference)
        assert_ranks_agree(ours)
        assert_same_state(hvd.full_state_dict(ours.optimizer), reference.optimizer)


def test_a_saved_model_is_complete_after_full_state_dict_and_otherwise_does_not_load(pair, tmp_path):
    @pair.run
    def _(rank, size):
        ours, reference = new_model(sharded(optimizers.Adam(0.05))), new_model(optimizers.Adam(0.05))
        apply_steps(ours.optimizer, ours.trainable_weights, [rank])
        apply_steps(reference.optimizer, reference.trainable_weights, range(size))
        share, whole = tmp_path / f"share {rank}.keras", tmp_path / "whole.keras"
        with pytest.warns(UserWarning, match="only this rank's share"):
            ours.save(share)
        for load in (keras.models.load_model, hvd.load_model, ours.load_weights):
            with pytest.raises(
                ValueError, match=rf"share of rank {rank} of 2; call full_state|call_full_state_dict"
            ):
                load(share)
        assert_same(keras.models.load_model(share, compile=False), reference)
        with pytest.raises(ValueError, match=r"call full_state_dict\(\)"):
            ours.optimizer.set_weights(list(map(as_numpy, ours.optimizer.variables)))

        if hvd.full_state_dict(ours.optimizer, root_rank=0) is not None:
            ours.save(whole)
        hvd.barrier()
        assert_same_state(hvd.full_state_dict(keras.models.load_model(whole).optimizer), reference.optimizer)
        # As in Horovod's programs, only rank 0 loads.
        resumed = (
            new_model(sharded(optimizers.Adam(0.05)), 7) if rank else hvd.load_model(whole, shard_state=True)
        )
        fit(resumed, rank, callbacks=[BROADCAST(0)])
        fit(reference)
        assert_same(resumed, reference)


def test_loading_a_full_state_and_rolling_back_a_commit(pair):
    @pair.run
    def _(rank, size):
        ours, reference = new_model(sharded(optimizers.Adam(0.05))), new_model(optimizers.Adam(0.05))
        apply_steps(reference.optimizer, reference.trainable_weights, range(size), range(2))
        full = hvd.full_state_dict(reference.optimizer)
        with pytest.raises(ValueError, match="build the optimizer"):
            ours.optimizer.load_state_dict(full)
        state = hvd.elastic.KerasState(ours)
        if rank == 0:
            ours.set_weights(reference.get_weights())
            ours.optimizer.load_state_dict(full)
        state.sync()
        apply_steps(ours.optimizer, ours.trainable_weights, [rank], [2])
        state.commit()
        apply_steps(ours.optimizer, ours.trainable_weights, [rank], [9])
        state.restore()
        apply_steps(ours.optimizer, ours.trainable_weights, [rank], [3])
        hvd.broadcast_variables(ours.optimizer.variables, 0)
        apply_steps(reference.optimizer, reference.trainable_weights, range(size), [2, 3])
        assert_same(ours, reference)
        assert_same_state(hvd.full_state_dict(ours.optimizer), reference.optimizer)


def test_local_layers_and_what_cannot_work(pair):
    class Flat(optimizers.SGD):
        def build(self, weights):
            super().build(weights)
            self.add_variable((9,), name="all momentum")

    class Fused(optimizers.SGD):
        def _backend_update_step(self, *arguments):
            pass

    @pair.run
    def _(rank, size):
        models = []
        for shard_state in (False, True):
            local = layers.Dense(3)
            optimizer = hvd.PartialDistributedOptimizer(
                optimizers.Adam(0.05), local_layers=local, shard_state=shard_state
            )
            models.append(model := new_model(optimizer, middle=[local]))
            apply_steps(optimizer, model.trainable_weights, [rank])
        assert_same(*models)
        with pytest.raises(ValueError, match="before the optimizer is built"):
            optimizer.register_local_var(model.weights[0])
        with pytest.raises(ValueError, match="cannot work with Flat, because its variable 'all momentum'"):
            sharded(Flat()).build(model.weights)
        with pytest.raises(ValueError, match="cannot work with Fused"):
            sharded(Fused())
