"""What is kept of an optimizer that is wrapped. This runs on each Keras and each back end."""

import functools
import sys
import types

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import engine.keras as hvd
from engine.keras._optimizer import variables_of
from on_tensorflow.fitting import (
    IS_KERAS_3,
    ON_JAX,
    ON_TENSORFLOW,
    X,
    Y,
    assert_same,
    convert,
    extended_elsewhere,
    fit,
    layers,
    new_model,
    number,
    optimizers,
)
from support.programs import output_of


def test_the_copy_keeps_what_the_optimizer_had(pair):
    @pair.run
    def _(rank, size):
        class Halving(optimizers.schedules.LearningRateSchedule):
            def __call__(self, step):
                return 0.1 / 2 ** (keras.ops.cast if IS_KERAS_3 else keras.backend.cast)(step, "float32")

            def get_config(self):
                return {}

        def make():
            optimizer = optimizers.AdamW(Halving(), weight_decay=1.0)
            optimizer.exclude_from_weight_decay(var_names=["bias"])
            return optimizer

        wrapped = hvd.DistributedOptimizer(make())
        rebuilt = type(wrapped).from_config(optimizers.AdamW(0.1).get_config())
        for optimizer, plain in ((wrapped, make()), (rebuilt, optimizers.AdamW(0.1))):
            ours, reference = new_model(optimizer, run_eagerly=True), new_model(plain, run_eagerly=True)
            fit(ours, rank)
            fit(reference)
            assert_same(ours, reference)
        if IS_KERAS_3:
            assert number(hvd.DistributedOptimizer(plain).iterations) == 4
        with pytest.raises(ValueError, match="distributed already"):
            hvd.DistributedOptimizer(wrapped)
        with pytest.raises(TypeError, match="expected an optimizer"):
            hvd.DistributedOptimizer("adam")
        with pytest.raises(ValueError, match="backward_passes_per_step"):
            hvd.DistributedOptimizer(make(), backward_passes_per_step=0)


FAMILIES = {"current": optimizers} | ({} if IS_KERAS_3 else {"legacy": optimizers.legacy})
families = pytest.mark.parametrize("family", FAMILIES)


def as_float(value):
    return (keras.ops.cast if IS_KERAS_3 else keras.backend.cast)(value, "float32")


def scaled_sgd(family):
    """A class with an argument of its own, and no get_config()."""

    class Scaled(FAMILIES[family].SGD):
        def __init__(self, learning_rate=0.1, factor=1.0, **options):
            super().__init__(learning_rate, momentum=0.5, **options)
            self.factor, self.settings = factor, {"signs": (1, [1])}

        def scaled(self, gradient):
            return gradient * self.factor * self.settings["signs"][1][0]

        def apply_gradients(self, pairs, *args, **kwargs):
            return super().apply_gradients([(self.scaled(g), v) for g, v in pairs], *args, **kwargs)

        def apply(self, gradients, variables=None):  # which fit() calls on JAX and PyTorch
            return super().apply(gradients if ON_TENSORFLOW else list(map(self.scaled, gradients)), variables)

    return Scaled


class Falling(optimizers.schedules.LearningRateSchedule):
    """It has no get_config()."""

    def __init__(self, start):
        self.start = start

    def __call__(self, step):
        return self.start / (1 + as_float(step))


def assert_trains_as(ours, plain, rank, meanwhile=lambda: None):
    ours, reference = new_model(ours, run_eagerly=True), new_model(plain, run_eagerly=True)
    meanwhile()
    fit(ours, rank, x=X[:2], y=Y[:2])
    fit(reference, x=X[:2], y=Y[:2])
    assert_same(ours, reference)


@families
def test_what_the_config_lacks_is_kept(pair, family):
    @pair.run
    def _(rank, size):
        scaled = scaled_sgd(family)
        factor = keras.Variable(1.0) if IS_KERAS_3 else keras.backend.variable(1.0)

        def changed():
            optimizer = scaled()
            optimizer.settings["signs"][1][0] = -1
            return optimizer

        def with_own_method():
            optimizer = scaled(factor=0.5)
            optimizer.scaled = types.MethodType(lambda self, gradient: gradient * self.factor / 4, optimizer)
            return optimizer

        def reading_itself():
            optimizer = scaled()
            optimizer.scaled = lambda gradient: gradient / (1 + as_float(optimizer.iterations))
            return optimizer

        for make in (
            lambda: scaled(factor=0.1),
            lambda: FAMILIES[family].SGD(Falling(0.2)),
            changed,
            with_own_method,
            reading_itself,
        ):
            given = make()
            wrapped = hvd.DistributedOptimizer(given)
            assert (wrapped is given) == (make is reading_itself)
            assert_trains_as(wrapped, make(), rank)
        wrapped = hvd.DistributedOptimizer(scaled(factor=factor))
        assert_trains_as(wrapped, scaled(factor=0.25), rank, lambda: factor.assign(0.25))

        scaler = keras.mixed_precision.LossScaleOptimizer(scaled(Falling(0.2), factor=0.1))
        assert hvd.DistributedOptimizer(scaler).inner_optimizer.factor == 0.1
        given, method = scaled(), "apply" if IS_KERAS_3 else "apply_gradients"
        setattr(given, method, getattr(given, method))
        with pytest.raises(TypeError, match=f"attribute {method} in place of its class's method"):
            hvd.DistributedOptimizer(given)


@families
def test_each_copy_goes_on_from_the_originals_state_and_leaves_it_alone(pair, family, tmp_path):
    @pair.run
    def _(rank, size):
        def values(optimizer):
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            return [each.numpy().tolist() for each in [*variables_of(optimizer), inner.learning_rate]]

        def step(optimizer, gradient):
            optimizer.apply_gradients([(convert(np.full(2, gradient, np.float32)), weight)])
            result = weight.numpy().copy()
            weight.assign(np.ones(2, np.float32))
            return result

        kinds = FAMILIES[family]
        scaler = functools.partial(keras.mixed_precision.LossScaleOptimizer, dynamic_growth_steps=2)
        weight = layers.Layer().add_weight(name="weight", shape=(2,), initializer="ones")
        scalers = [] if ON_JAX else [scaler(kinds.Adam(0.1))]  # on JAX, Keras's own works only statelessly
        for given in (kinds.Nadam(0.1), kinds.RMSprop(0.1, centered=True), *scalers):
            step(given, 3)
            before = values(given)
            copies = [hvd.DistributedOptimizer(given) for _ in range(2)]
            assert [values(each) for each in copies] == [before] * 2
            results = [step(each, 2 * rank) for each in copies]
            after = [values(each) for each in copies]
            getattr(copies[0], "inner_optimizer", copies[0]).learning_rate = 0.5
            assert values(given) == before
            assert_allclose(results, [step(given, 1)] * 2, rtol=1e-6)
            assert after == [values(given)] * 2

        model = new_model(hvd.DistributedOptimizer(kinds.Adam(0.1)), run_eagerly=True)
        fit(model, rank, x=X[:1], y=Y[:1])
        if ON_TENSORFLOW:
            import tensorflow as tf

            path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(tmp_path / str(rank))
            resumed = new_model(hvd.DistributedOptimizer(kinds.Adam(0.1)), run_eagerly=True)
            fit(resumed, rank, x=X[1:3], y=Y[1:3])
            tf.train.Checkpoint(model=resumed, optimizer=resumed.optimizer).read(path)
            assert values(resumed.optimizer) == values(model.optimizer)


@extended_elsewhere
def test_loss_scalers_are_patched_late_and_are_as_before_for_an_unwrapped_optimizer():
    program = """
import keras

Scaler = keras.mixed_precision.LossScaleOptimizer

def describe():
    inner = keras.optimizers.SGD(0.5, name="inner")
    scaler = Scaler(inner)
    config = {key: value for key, value in scaler.get_config().items() if key != "name"}
    return type(scaler), type(inner), sorted(vars(scaler)), config, scaler.inner_optimizer is inner

before = describe()
original = before[0].__init__
import engine.keras as hvd

hvd.init()
assert before[0].__init__ is original
distributed = hvd.DistributedOptimizer(keras.optimizers.SGD())
assert before[0].__init__.__wrapped__ is original
print(describe() == before, hasattr(Scaler(distributed), "register_local_var"))
"""
    assert "True True" in output_of(sys.executable, "-c", program)
