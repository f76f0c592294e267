"""`model.fit` against one process on the joined batch. This runs on each Keras and each back end."""

import sys

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import engine.keras as hvd
from engine.keras import _private
from support.programs import output_of
from support.reference import adasum

IS_KERAS_3 = hasattr(keras, "ops")
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
RANDOM = np.random.default_rng(0)
X, Y = (RANDOM.standard_normal((4, 2, 6, width), np.float32) for width in (5, 2))  # steps, ranks, rows
layers, optimizers = keras.layers, keras.optimizers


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


CASES = {
    "adam": (lambda: optimizers.Adam(0.05, global_clipnorm=0.5), {}, {}),
    "eager": (lambda: optimizers.SGD(0.1, 0.9), {"groups": 2}, {"run_eagerly": True}),
    "accumulating": (
        lambda: optimizers.Adam(0.05),
        {"backward_passes_per_step": 2, "average_aggregated_gradients": True},
        {"steps_per_execution": 2} if ON_TENSORFLOW else {},
    ),
    "compressed": (
        lambda: optimizers.SGD(0.1),
        {"compression": hvd.Compression.fp16, "gradient_predivide_factor": 2},
        {},
    ),
}
if not IS_KERAS_3:
    CASES["legacy"] = lambda: optimizers.legacy.Adam(0.05), CASES["accumulating"][1], {}


@pytest.mark.parametrize("case", CASES)
def test_fit_equals_one_process(pair, case):
    @pair.run
    def _(rank, size):
        make, options, compiling = CASES[case]
        optimizer = hvd.DistributedOptimizer(make(), **options)
        assert isinstance(optimizer, type(make()))
        assert type(optimizer).__name__ == type(make()).__name__
        ours, reference = new_model(optimizer, seed=rank, **compiling), new_model(make(), seed=1)
        fit(ours, rank, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(1)])
        fit(reference, passes=options.get("backward_passes_per_step", 1))
        assert_same(ours, reference, 1e-3 if case == "compressed" else 1e-5)
        assert_ranks_agree(ours)
        assert ON_TENSORFLOW or "tensorflow" not in sys.modules


@pytest.mark.parametrize("wrapping", ["by compile", "outside", "accumulating"])
def test_mixed_precision_skips_a_step_on_all_ranks_and_keeps_no_nan(pair, wrapping):
    @pair.run
    def _(rank, size):
        def scaler():
            return keras.mixed_precision.LossScaleOptimizer(optimizers.SGD(0.1), initial_scale=64.0)

        passes, y = 2 if wrapping == "accumulating" else 1, Y.copy()
        y[0, 1, 0, 0] = np.nan
        options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
        keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            make = scaler if wrapping == "outside" else lambda: optimizers.SGD(0.1)
            ours, reference = new_model(hvd.DistributedOptimizer(make(), **options)), new_model(make())
        finally:
            keras.mixed_precision.set_global_policy("float32")
        start = ours.get_weights()
        fit(ours, rank, y=y / 4)
        fit(reference, passes=passes, y=y / 4)
        assert_same(ours, reference, 2e-3)
        assert_ranks_agree(ours)
        assert np.abs(start[0] - ours.get_weights()[0]).max() > 0.005
        scales = [
            number(getattr(m.optimizer, "dynamic_scale" if IS_KERAS_3 else "loss_scale"))
            for m in (ours, reference)
        ]
        assert scales[0] == scales[1] < ours.optimizer.initial_scale


def test_two_models_with_equal_names_and_layers_that_one_rank_made_before(pair):
    @pair.run
    def _(rank, size):
        for _ in range(rank * 9):
            layers.Dense(1)
        models = [
            new_model(hvd.DistributedOptimizer(optimizers.SGD(0.1)), seed, [layers.Dense(4, name="same")])
            for seed in (0, 1)
        ]
        for seed, model in enumerate(models):
            reference = new_model(optimizers.SGD(0.1), seed, [layers.Dense(4)], run_eagerly=True)
            fit(model, rank)
            fit(reference)
            assert_same(model, reference)

        first, second = (
            new_model(hvd.DistributedOptimizer(optimizers.SGD(0.1), prefix="net"), run_eagerly=True)
            for _ in "ab"
        )
        fit(first, rank)
        with pytest.raises(ValueError, match="another live optimizer or trainer with the prefix 'net'"):
            fit(second, rank)


def test_local_layers_and_process_sets(pair):
    @pair.run
    def _(rank, size):
        own = layers.Dense(3 + rank)
        optimizer = hvd.PartialDistributedOptimizer(optimizers.SGD(0.1, 0.9), local_layers=[own])
        model = new_model(optimizer, rank, [own, after := layers.Dense(4)])
        for variable in after.trainable_weights:
            optimizer.register_local_var(variable)
        callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=own.weights)
        for variable in after.weights:
            callback.register_local_var(variable)
        start = after.get_weights()[1]
        fit(model, rank, callbacks=[callback])
        first, second = hvd.allgather_object(model.get_weights())
        assert [np.array_equal(*each) for each in zip(first, second, strict=True)] == [1, 1, 0, 0, 0, 0, 1, 1]
        assert not np.array_equal(start, after.get_weights()[1])

        alone = hvd.add_process_set([1])
        ours = new_model(hvd.DistributedOptimizer(optimizers.SGD(0.1), process_set=alone), run_eagerly=True)
        reference = new_model(optimizers.SGD(0.1), run_eagerly=True)
        fit(ours, rank)
        fit(reference, rank)
        assert_same(ours, reference)
        hvd.remove_process_set(alone)


@pytest.mark.parametrize("rows", [(2, 7), (0, 5)], ids=["uneven", "empty"])
def test_sync_batch_normalization_equals_one_process(pair, rows):
    @pair.run
    def _(rank, size):
        x, y = X.reshape(-1, 5)[: sum(rows)] + 3, Y.reshape(-1, 2)[: sum(rows)]
        share = slice(0, rows[0]) if rank == 0 else slice(rows[0], None)
        if not rows[0]:  # with a mask and a large mean too
            x, mask = np.stack([x, x * x], -1) + 1000, np.arange(25).reshape(5, 5) % 3 > 0
            ours, reference = (
                hvd.SyncBatchNormalization(momentum=0.5),
                layers.BatchNormalization(momentum=0.5),
            )
            result = ours(x[share], training=True, mask=convert(mask[share]))
            expected = reference(x - 1000, training=True, mask=convert(mask))
            assert_allclose(as_numpy(result), as_numpy(expected)[share], atol=1e-3)
            assert_allclose(ours.get_weights()[3], reference.get_weights()[3], atol=1e-3)
            return
        ours = new_model(hvd.DistributedOptimizer(optimizers.SGD(0.1)), 0, [hvd.SyncBatchNormalization()])
        reference = new_model(optimizers.SGD(0.1), 0, [layers.BatchNormalization()])
        weights = np.full(rows[rank], size * rows[rank] / sum(rows), np.float32)
        for _ in range(3):
            ours.train_on_batch(x[share], y[share], weights)
            reference.train_on_batch(x, y)
        assert_same(ours, reference)
        with pytest.raises(ValueError, match="cannot be fused"):
            hvd.SyncBatchNormalization(fused=True)


def convert(array):
    return keras.ops.convert_to_tensor(array) if IS_KERAS_3 else keras.backend.constant(array, array.dtype)


def as_numpy(tensor):
    return keras.ops.convert_to_numpy(tensor) if IS_KERAS_3 else tensor.numpy()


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


def test_a_model_that_is_built_by_its_first_batch_is_broadcast_after_it(pair):
    @pair.run
    def _(rank, size):
        keras.utils.set_random_seed(rank)
        model = keras.Sequential([layers.Dense(2)])
        model.compile(hvd.DistributedOptimizer(optimizers.Adam(0.1)), "mse", run_eagerly=True)
        fit(model, rank, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        assert_ranks_agree(model)
        if not ON_TENSORFLOW:  # which has no stateless_apply
            optimizer, weight = hvd.DistributedOptimizer(optimizers.SGD(1.0)), keras.Variable(0.0)
            optimizer.build([weight])
            gradients = [convert(np.float32(rank + 1))]
            assert number(optimizer.stateless_apply(optimizer.variables, gradients, [weight])[0][0]) == -1.5


def test_metrics_are_averaged_over_the_ranks_that_have_them(pair, tmp_path):
    @pair.run
    def _(rank, size):
        def add(epoch, logs):
            logs.update(
                {"text": f"rank {rank}", "vector": np.array([rank, 2.0])} | ({"extra": 3} if rank else {})
            )

        model, seen = new_model(hvd.DistributedOptimizer(optimizers.SGD(0.1))), {}
        best = hvd.callbacks.BestModelCheckpoint("loss")
        with pytest.raises(ValueError, match="filepath"):
            fit(model, rank, callbacks=[best])
        best.filepath = tmp_path / f"best{rank}.keras"
        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_end=add),
            hvd.callbacks.MetricAverageCallback(),
            keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: seen.update(logs)),
            best,
        ]
        history = fit(model, rank, callbacks=callbacks)
        assert history["loss"] == pytest.approx(
            fit(new_model(optimizers.SGD(0.1), run_eagerly=True))["loss"], 1e-5
        )
        assert (seen["extra"], seen["text"], seen["vector"].tolist()) == (3, f"rank {rank}", [0.5, 2])
        assert_same(hvd.load_model(best.filepath), model)


@pytest.mark.parametrize("kind", ["current"] if IS_KERAS_3 else ["current", "legacy"])
def test_learning_rate_callbacks(pair, kind):
    @pair.run
    def _(rank, size):
        class Slope(keras.Model):
            """Its gradient is 1."""

            def __init__(self):
                super().__init__()
                self.weight = self.add_weight(name="weight", shape=(), initializer="zeros")

            def call(self, x):
                return x[:, :2] * 0 + self.weight

        model = Slope()
        family = optimizers.legacy if kind == "legacy" else optimizers
        model.compile(hvd.DistributedOptimizer(family.SGD(1.0, 0.5)), lambda y, result: result)
        callbacks = [
            hvd.callbacks.LearningRateWarmupCallback(0.8, warmup_epochs=1),
            hvd.callbacks.LearningRateScheduleCallback(0.8, 0.5, start_epoch=1, end_epoch=3),
            hvd.callbacks.LearningRateScheduleCallback(0.1, lambda epoch: epoch, 3, staircase=False),
        ]
        history = fit(model, rank, epochs=4, callbacks=callbacks)
        rates = [0.5, 0.6, 0.7, 0.8, *[0.8] * 4, *[0.4] * 4, 0.3, 0.325, 0.35, 0.375]
        assert history["lr"] == pytest.approx(rates[3::4])
        # With the correction, the whole of a step is in proportion to its own rate.
        assert number(model.weight) == pytest.approx(
            -sum(rate * (2 - 0.5**i) for i, rate in enumerate(rates)), 1e-5
        )


if not IS_KERAS_3:

    def test_fit_in_a_session_equals_one_process(pair):
        @pair.run
        def _(rank, size):
            import tensorflow as tf

            def make(optimizer, seed):
                initializer = keras.initializers.RandomNormal(seed=seed)
                model = keras.Sequential([layers.Dense(2, kernel_initializer=initializer, input_shape=(5,))])
                model.compile(optimizer, "mse")
                return model

            with tf.Graph().as_default():
                options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
                ours = make(hvd.DistributedOptimizer(optimizers.legacy.SGD(0.1, 0.9), **options), 1 + rank)
                reference = make(optimizers.legacy.SGD(0.1, 0.9), 9)
                reference.set_weights(hvd.broadcast_object(ours.get_weights()))
                fit(ours, rank, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
                fit(reference, passes=2)
                assert_same(ours, reference)
                assert hvd.allreduce(rank + 1.0) == 1.5


def test_collectives_on_plain_values(pair):
    @pair.run
    def _(rank, size):
        assert number(hvd.allreduce(rank + 1.0, name="mean")) == 1.5
        assert number(hvd.allreduce(rank + 1.0, average=False)) == number(hvd.allreduce(1.5, op=hvd.Sum)) == 3
        assert as_numpy(hvd.allgather([rank] * (rank + 1))).tolist() == [0, 1, 1]
        assert number(hvd.broadcast(rank, 1)) == hvd.broadcast_object(rank, 1) == 1
        assert as_numpy(hvd.reducescatter(np.array([2.0, 4.0], np.float32) * rank)).tolist() == [rank + 1]


def test_a_keras_without_a_private_name_is_named():
    with pytest.raises(ImportError, match=r"Keras \d.* has no Model\._gone.*install"):
        _private.find(keras.Model, "_gone")


def test_adasum_combines_the_ranks_own_steps(pair):
    @pair.run
    def _(rank, size):
        model = new_model(hvd.DistributedOptimizer(optimizers.SGD(0.1, 0.9), op=hvd.Adasum))
        fit(model, rank, x=X[:2], y=Y[:2])
        alone = new_model(optimizers.SGD(0.1, 0.9))
        for x, y in zip(X[:2, rank], Y[:2, rank], strict=True):
            starts = alone.get_weights()
            alone.train_on_batch(x, y)
            steps = [end - start for end, start in zip(alone.get_weights(), starts, strict=True)]
            both = zip(starts, *hvd.allgather_object(steps), strict=True)
            alone.set_weights([start + adasum(each) for start, *each in both])
        assert_same(model, alone)
        assert_ranks_agree(model)


def test_an_elastic_reset_undoes_steps_and_drops_half_a_window(pair):
    @pair.run
    def _(rank, size):
        optimizer = hvd.DistributedOptimizer(
            optimizers.Adam(0.1), backward_passes_per_step=2, average_aggregated_gradients=True
        )
        ours, reference = new_model(optimizer, seed=rank), new_model(optimizers.Adam(0.1))
        state, broadcast = hvd.elastic.KerasState(ours), hvd.callbacks.BroadcastGlobalVariablesCallback(0)

        @hvd.elastic.run
        def train(state, calls):
            assert not broadcast.broadcast_done
            if not next(calls):
                fit(ours, rank, x=X[:3], y=Y[:3], callbacks=[broadcast])
                state.restore()
                raise hvd.elastic.HostsUpdatedInterrupt(False)
            fit(ours, rank)

        train(state, iter(range(2)))
        fit(reference, passes=2)
        assert_same(ours, reference, atol=1e-4)
