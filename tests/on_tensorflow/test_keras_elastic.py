"""Elastic fit(), on each Keras and each back end. As a program, this is the training that loses a rank."""

import itertools

import keras
import numpy as np
import pytest

import engine.keras as hvd
from on_tensorflow.conftest import VARIABLES
from on_tensorflow.fitting import IS_KERAS_3, X, Y, extended_elsewhere, new_model
from support.elastic import Faults, replacing_rank_0, say

STEPS = 4  # in an epoch
ROWS = X[0].reshape(-1, 5), Y[0].reshape(-1, 2)  # every step has these, over all ranks


def batches(rank=0, size=1):
    while True:
        yield tuple(each[rank::size] for each in ROWS)


def main():
    faults = Faults()
    hvd.init()
    middle = [keras.layers.GaussianNoise(0.0, seed=1), hvd.SyncBatchNormalization()]  # the first has a seed
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.01), shard_state=faults.plan["shard_state"])
    model = new_model(optimizer, hvd.rank(), middle)
    state = hvd.elastic.KerasState(model, sizes=[])

    class Script(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            faults.at("step", len(state.sizes))
            state.sizes.append(hvd.size())

        def on_epoch_end(self, epoch, logs=None):
            assert (len(state.sizes), state.batch) == (STEPS * state.epoch, 0)
            model.stop_training = not faults.go_on(len(state.sizes))

    callbacks = [
        hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        Script(),
    ]

    @hvd.elastic.run
    def train(state):
        data = batches(hvd.rank(), hvd.size())
        model.fit(data, epochs=1000 - state.epoch, steps_per_epoch=STEPS, callbacks=callbacks, verbose=0)

    train(state)
    say(weights=[each.tolist() for each in model.get_weights()], sizes=state.sizes)


@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    "shard_state", [False, pytest.param(True, marks=pytest.mark.extended)][: 1 + IS_KERAS_3]
)
@extended_elsewhere
def test_fit_goes_on_alone_and_with_a_newcomer_as_in_one_process(tmp_path, shard_state):
    plan = {"step": 7, "steps": 12, "shard_state": shard_state}
    veteran, newcomer = replacing_rank_0(tmp_path, __file__, variables=VARIABLES, **plan)
    assert veteran == newcomer
    assert veteran["sizes"][:7] == [2] * 6 + [1]
    assert [size for size, _ in itertools.groupby(veteran["sizes"])] == [2, 1, 2]
    reference = new_model(keras.optimizers.Adam(0.01), 0, [keras.layers.BatchNormalization()])
    reference.fit(batches(), steps_per_epoch=len(veteran["sizes"]), shuffle=False, verbose=0)
    for ours, expected in zip(veteran["weights"], reference.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-3)


if __name__ == "__main__":
    main()
