"""Saving and loading models. This runs on each Keras and each back end."""

import sys

import keras
import numpy as np
from numpy.testing import assert_allclose

import engine.keras as hvd
from on_tensorflow.fitting import (
    IS_KERAS_3,
    ON_TENSORFLOW,
    X,
    Y,
    assert_same,
    extended_elsewhere,
    fit,
    layers,
    new_model,
    number,
    optimizers,
)
from support.programs import output_of
from support.ranks import TESTS

PLAIN_PROGRAM = """
import sys
sys.modules["engine"] = None
import keras, numpy
folder = sys.argv[1]
x, expected = numpy.load(folder + "/data.npz").values()
for name in ("model.keras", "model.h5"):
    model = keras.models.load_model(f"{folder}/{name}", compile=name.endswith("keras"))
    numpy.testing.assert_allclose(model.predict_on_batch(x), expected, atol=1e-6)
    if name.endswith("keras"):
        assert type(model.optimizer) is type(keras.optimizers.Adam())
        assert model.optimizer.iterations.numpy() == 4
        model.train_on_batch(x, expected)
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
    exported = tf.saved_model.load(folder + "/exported")
    numpy.testing.assert_allclose(exported.serve(x), expected, atol=1e-6)
    if not hasattr(keras, "ops"):
        numpy.testing.assert_allclose(keras.models.load_model(folder + "/saved")(x), expected, atol=1e-6)
print("loaded")
"""


@extended_elsewhere
def test_a_saved_model_resumes_here_and_loads_without_the_engine(pair, tmp_path):
    @pair.run
    def _(rank, size):
        def start():
            middle = [
                hvd.SyncBatchNormalization(name="named"),
                layers.BatchNormalization(),
                hvd.SyncBatchNormalization(),
            ]
            return new_model(hvd.DistributedOptimizer(optimizers.Adam(0.01)), 0, middle)

        def synchronized(model):
            return [isinstance(each, hvd.SyncBatchNormalization) for each in model.layers[1:4]]

        uninterrupted = start()
        fit(uninterrupted, rank)
        if rank == 0:
            uninterrupted.save(tmp_path / "model.keras")
            uninterrupted.save(tmp_path / "model.h5")
            np.savez(tmp_path / "data.npz", X[0, 0], uninterrupted.predict_on_batch(X[0, 0]))
            if ON_TENSORFLOW:
                uninterrupted.export(str(tmp_path / "exported"))
            if not IS_KERAS_3:
                uninterrupted.save(tmp_path / "saved")
        hvd.barrier()
        resumed = hvd.load_model(tmp_path / "model.keras") if rank == 0 else start()
        assert synchronized(resumed) == [True, False, True]
        fit(resumed, rank, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        fit(uninterrupted, rank)
        for ours, expected in zip(resumed.trainable_weights, uninterrupted.trainable_weights, strict=True):
            assert_allclose(ours.numpy(), expected.numpy(), rtol=0, atol=1e-6)
        assert number(resumed.optimizer.iterations) == 8
        loaded = hvd.load_model(
            tmp_path / "model.h5", custom_objects={"mse": keras.losses.MeanSquaredError()}
        )
        assert synchronized(loaded) == [False, False, True]
        assert hasattr(loaded.optimizer, "register_local_var")

    assert "loaded" in output_of(sys.executable, "-c", PLAIN_PROGRAM, tmp_path)


def test_a_model_that_version_1_saved_resumes(pair):
    """Commit a0075ae wrote the samples at 2 ranks, with Keras 2.15 and 3.16 on TensorFlow.

    It saved `new_model(hvd.DistributedOptimizer(Adam(0.01)), 0, [hvd.SyncBatchNormalization()])`
    after one `fit`.
    """

    @pair.run
    def _(rank, size):
        ours = hvd.load_model(TESTS / f"stored/v1/keras_{3 if IS_KERAS_3 else 2}.keras")
        assert isinstance(ours.layers[1], hvd.SyncBatchNormalization)
        ours.run_eagerly = True
        reference = new_model(optimizers.Adam(0.01), 0, [layers.BatchNormalization()], run_eagerly=True)
        fit(reference)
        assert_same(ours, reference)
        fit(ours, rank, x=X[:2], y=Y[:2])
        fit(reference, x=X[:2], y=Y[:2])
        assert_same(ours, reference)
        assert number(ours.optimizer.iterations) == 6
