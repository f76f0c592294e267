"""`LocalStepsOptimizer` and `Compression.int8` on each back end of Keras 3, against NumPy."""

import keras
import numpy as np
import pytest

import engine.keras as hvd
from on_tensorflow.fitting import ON_TENSORFLOW, as_numpy, convert, optimizers
from support import slow_links
from support.slow_links import MOMENTUM, RATE, START, UNEVEN, UNEVEN_STEPS, assert_as_reference

INT8 = hvd.Compression.int8
MODES = [
    {"run_eagerly": True},
    {},
    *[pytest.param({"jit_compile": True}, marks=pytest.mark.extended)] * ON_TENSORFLOW,
]


def new_model(mode=None, scaled=False, **options):
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([START])
    inner = optimizers.SGD(RATE, MOMENTUM)
    inner = optimizers.LossScaleOptimizer(inner) if scaled else inner
    model.compile(hvd.LocalStepsOptimizer(inner, every=3, **options), "mse", **mode or {})
    return model


def fit(model, steps, **options):
    x, y = map(np.concatenate, zip(*(slow_links.batch(step, hvd.rank()) for step in steps), strict=True))
    model.fit(x, y, 6, shuffle=False, verbose=0, **options)
    return model.get_weights()[0]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_rounds_and_saved_models_follow_the_reference(pair, mode, tmp_path):
    @pair.run
    def _(rank, size):
        model, broadcast = new_model(mode), hvd.callbacks.BroadcastGlobalVariablesCallback(0)
        model.set_weights([START + rank])
        assert_as_reference(fit(model, range(4), callbacks=[broadcast]), 4, 3, "ab")
        model.save(tmp_path / f"{rank}.keras")
        model = hvd.load_model(tmp_path / f"{rank}.keras")
        assert_as_reference(fit(model, range(4, 8)), 8, 3, "ab")
        model.optimizer.finish_round()
        assert_as_reference(model.get_weights()[0], 8, 3, "ab", finish=True)


def test_loss_scaling_goes_inside_and_ranks_of_a_host_average(pair):
    @pair.run
    def _(rank, size):
        model = new_model(scaled=True, average_within_hosts=True)
        assert_as_reference(fit(model, range(5)), 5, 3, "aa")
        with pytest.raises(ValueError, match="auto_scale_loss=False"):
            optimizers.LossScaleOptimizer(model.optimizer)
        with pytest.raises(ValueError, match="distributed already"):
            hvd.DistributedOptimizer(model.optimizer)


def test_int8_between_hosts(pair, on_hosts):
    @on_hosts(pair, "ab").run
    def _(rank, size):
        weights = fit(new_model(compression=INT8), range(9))
        assert_as_reference(weights, 9, 3, "ab", atol=0.01)
        assert abs(weights - slow_links.local_steps(9, 3, "ab")[0]).max() > 1e-5
        weight, optimizer = (
            keras.Variable(np.zeros(256, "f")),
            hvd.DistributedOptimizer(optimizers.SGD(1.0), compression=INT8),
        )
        for _ in range(UNEVEN_STEPS):
            optimizer.apply([convert(UNEVEN)], [weight])
        slow_links.assert_errors_were_carried(weight.numpy())
        result = hvd.allreduce(convert(UNEVEN), compression=INT8)
        np.testing.assert_allclose(as_numpy(result), UNEVEN.round(), atol=1e-6)
