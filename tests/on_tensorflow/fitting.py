"""A small model, and fitting it on a rank's share of the data or on all of it."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import engine.keras as hvd

IS_KERAS_3 = hasattr(keras, "ops")
ON_JAX, ON_TENSORFLOW, ON_TORCH = (keras.backend.backend() == each for each in ("jax", "tensorflow", "torch"))
RANDOM = np.random.default_rng(0)
X, Y = (RANDOM.standard_normal((4, 2, 6, width), np.float32) for width in (5, 2))  # steps, ranks, rows
layers, optimizers = keras.layers, keras.optimizers
# For a test that starts processes of its own, and so is too slow to repeat on each back end in `make test`.
extended_elsewhere = (lambda test: test) if ON_TENSORFLOW else pytest.mark.extended


def new_model(optimizer, seed=0, middle=(), **options):
    model = keras.Sequential([keras.Input((5,)), layers.Dense(4, "tanh"), *middle, layers.Dense(2)])
    random = np.random.default_rng(seed)
    for variable in model.trainable_weights:
        variable.assign(random.standard_normal(variable.shape, np.float32) / 2)
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, rank=None, passes=1, x=X, y=Y, **options):
    """On this rank's share, or else on the joined batches."""
    share = slice(None) if rank is None else slice(rank, rank + 1)
    x, y = x[:, share], y[:, share]
    rows = passes * x[0, ..., 0].size
    return model.fit(x.reshape(-1, 5), y.reshape(-1, 2), rows, shuffle=False, verbose=0, **options).history


def assert_same(ours, expected, atol=1e-5):
    for each, other in zip(ours.get_weights(), expected.get_weights(), strict=True):
        assert np.isfinite(each).all()
        assert_allclose(each, other, rtol=0, atol=atol)


def assert_ranks_agree(model):
    own = [each.tobytes() for each in model.get_weights()]
    assert hvd.allgather_object(own) == [own, own]


def number(value):
    return float(keras.ops.convert_to_numpy(value) if IS_KERAS_3 else value.numpy())


def convert(array):
    return keras.ops.convert_to_tensor(array) if IS_KERAS_3 else keras.backend.constant(array, array.dtype)


def as_numpy(tensor):
    return keras.ops.convert_to_numpy(tensor) if IS_KERAS_3 else tensor.numpy()


def gradients_of(losses, layer):
    """Of the mean of `losses()`, for the layer's trainable weights."""
    if ON_JAX:
        import jax

        def mean(values):
            with keras.StatelessScope(list(zip(layer.trainable_weights, values, strict=True))):
                return losses().mean()

        return jax.grad(mean)([each.value for each in layer.trainable_weights])
    if ON_TORCH:
        import torch

        return torch.autograd.grad(losses().mean(), [each.value for each in layer.trainable_weights])
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(losses())
    return tape.gradient(loss, layer.trainable_weights)
