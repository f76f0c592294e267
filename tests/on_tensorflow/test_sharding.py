"""Sharded state in TensorFlow's own training loops, against one process with the whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import engine.tensorflow as hvd
from on_tensorflow.fitting import IS_KERAS_3, Y, assert_same

TOKENS = np.random.default_rng(0).integers(0, 9, (4, 2, 6))  # steps, ranks, rows


def new_model():
    model = keras.Sequential([keras.Input(()), keras.layers.Embedding(9, 4), keras.layers.Dense(2)])
    model.set_weights([np.random.default_rng(1).standard_normal(each.shape) for each in model.weights])
    return model


def train(model, optimizer, rows, wrap=lambda step: step, tape=lambda tape: tape, broadcasts=False):
    @wrap
    def step(tokens, y, is_first):
        with tf.GradientTape() as recording:
            loss = tf.reduce_mean((model(tokens) - y) ** 2)
        optimizer.apply_gradients(
            zip(tape(recording).gradient(loss, model.weights), model.weights, strict=True)
        )
        if is_first and broadcasts:
            hvd.broadcast_variables([*model.variables, *optimizer.variables], 0)

    for number, (tokens, y) in enumerate(zip(TOKENS, Y, strict=True)):
        step(tf.constant(tokens[rows].ravel()), tf.constant(y[rows].reshape(-1, 2)), number == 0)
    return step


if IS_KERAS_3:

    @pytest.mark.parametrize("way", ["eager", "function", "tape"])
    def test_horovods_loop_with_a_sparse_gradient(pair, way):
        @pair.run
        def _(rank, size):
            ours, reference, plain = new_model(), new_model(), keras.optimizers.Adagrad(0.1)
            optimizer = hvd.DistributedOptimizer(keras.optimizers.Adagrad(0.1), shard_state=True)
            options = {"function": {"wrap": tf.function}, "tape": {"tape": hvd.DistributedGradientTape}}
            if way == "tape":  # Adagrad squares a row's slices one by one, so they must be the same slices
                train(reference, plain, slice(rank, rank + 1), **options[way])
            else:
                plain = hvd.DistributedOptimizer(plain)
                train(reference, plain, slice(rank, rank + 1))
            train(ours, optimizer, slice(rank, rank + 1), broadcasts=True, **options.get(way, {}))
            assert_same(ours, reference)
            for value, variable in zip(hvd.full_state_dict(optimizer).values(), plain.variables, strict=True):
                np.testing.assert_allclose(value, variable.numpy(), atol=1e-6)
            with pytest.raises(ValueError, match="give the state the optimizer itself"):
                hvd.elastic.TensorFlowState(optimizer.variables)
            hvd.elastic.TensorFlowState(ours.variables, optimizer=optimizer).commit()

    def test_a_graph_does_not_outlive_its_share(pair):
        @pair.run
        def _(rank, size):
            optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), shard_state=True)
            step = train(new_model(), optimizer, rank, tf.function)
            hvd.shutdown()
            hvd.init([1, 0])
            try:
                with pytest.raises(tf.errors.InvalidArgumentError, match=f"traced for rank {rank} of 2"):
                    step(tf.constant(TOKENS[0, 0]), tf.constant(Y[0, 0]), False)
            finally:
                hvd.shutdown()
                hvd.init()


def test_optimizers_from_before_keras_3_are_refused(pair):
    @pair.run
    def _(rank, size):
        for optimizer in [tf.compat.v1.train.AdamOptimizer(), keras.optimizers.Adam()][: 2 - IS_KERAS_3]:
            with pytest.raises(ValueError, match=r"shard_state=True cannot work with Adam.*Keras 3"):
                hvd.DistributedOptimizer(optimizer, shard_state=True)
