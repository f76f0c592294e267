import itertools
import tempfile

import horovod.keras as standalone
import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvk
import numpy as np
import tensorflow as tf
from choices import SCALES, differentiable_calls
from recorder import case, data, main, noise, record
from tensorflow import keras

from support import interface

SCATTERABLE = ["int32", "int64", "float16", "float32", "float64"]
REDUCIBLE = ["uint8", "int8", *SCATTERABLE]
MOVABLE = ["bool", "uint16", "int16", *REDUCIBLE]
SHAPES = [(7,), (5, 3), (4, 2, 3)]
OPS = {name: getattr(hvd, name) for name in ("Average", "Sum", "Min", "Max", "Product")}
# Under Keras 2, Horovod can wrap only these.
OPTIMIZERS = keras.optimizers if hasattr(keras, "ops") else keras.optimizers.legacy

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
SETS = {"all": hvd.global_process_set, "ends": hvd.add_process_set([0, SIZE - 1] if SIZE > 2 else [1])}
MY_SETS = [(name, each) for name, each in SETS.items() if each.included()]


def mine(shape, dtype="float32", *seed):
    return tf.constant(data(shape, dtype, RANK, shape, *seed))


def both_ways(label, function, *arguments, **options):
    def traced():
        inside = tf.nest.map_structure(
            lambda each: tf.identity(each) if tf.is_tensor(each) else each, arguments
        )
        return function(*inside, **options)

    record(f"{label} eager", function, *arguments, **options)
    record(f"{label} traced", tf.function(traced, autograph=False))


@case
def interface_table():
    def optimizer(module):
        plain = tf.compat.v1.train.GradientDescentOptimizer(1) if module is hvd else OPTIMIZERS.SGD()
        return module.DistributedOptimizer(plain)

    def tape(_):
        with tf.GradientTape() as recorded:
            return hvd.DistributedGradientTape(recorded)

    made = {"DistributedOptimizer": optimizer, "DistributedGradientTape": tape}
    faults = interface.faults(["tensorflow", "keras"], made)
    known = [each for each in faults if each.startswith("horovod.keras.allreduce: in place of average=")]
    record("keras.allreduce", list, known)
    record("faults", list, (each for each in faults if each not in known))


@case
def the_job():
    for name in ("rank_op", "size_op", "local_rank_op", "local_size_op"):
        both_ways(name, getattr(hvd, name))
    for number in (0, 1):  # Horovod crashes on an id that no set has
        both_ways(f"included {number}", hvd.process_set_included_op, number)
    both_ways("size of a set", hvd.size_op, 1)
    record("homogeneous", hvd.is_homogeneous)
    record("powers", lambda: [hvd.check_num_rank_power_of_2(each) for each in range(6)])
    record("ops", lambda: [hvd.handle_average_backwards_compatibility(op, None) for op in (None, hvd.Sum)])


@case
def allreduce():
    for (where, members), dtype, op in itertools.product(MY_SETS, REDUCIBLE, OPS):
        label, options = f"{where} {dtype} {op}", {"op": OPS[op], "process_set": members}
        for shape in [(), *SHAPES]:
            record(f"{label} {shape}", hvd.allreduce, mine(shape, dtype), **options)
        both_ways(
            f"grouped {label}", hvd.grouped_allreduce, [mine(each, dtype) for each in SHAPES], **options
        )
    record("variable", hvd.allreduce, tf.Variable(mine((3,))))
    record("array", hvd.allreduce, data((3,), "float32", RANK))
    record("empty", hvd.allreduce, mine((0, 2)))
    if SIZE == 2:
        both_ways("adasum", hvd.allreduce, mine((64,)), op=hvd.Adasum)


@case
def scale_factors():
    for (where, members), dtype, op, (pre, post) in itertools.product(
        MY_SETS, SCATTERABLE, ["Average", "Sum"], SCALES
    ):
        label = f"{where} {dtype} {op} {pre} {post}"
        options = {"op": OPS[op], "prescale_factor": pre, "postscale_factor": post, "process_set": members}
        record(f"allreduce {label}", hvd.allreduce, mine((12,), dtype), **options)
        record(f"grouped_allreduce {label}", hvd.grouped_allreduce, [mine((12,), dtype)] * 2, **options)
        record(f"reducescatter {label}", hvd.reducescatter, mine((12,), dtype), **options)


@case
def sparse():
    slices = tf.IndexedSlices(mine((3, 2)), tf.constant([RANK, 4, 4]), tf.constant([6, 2]))
    for (where, members), op in itertools.product(MY_SETS, ["Average", "Sum", "Max"]):
        options = {"op": OPS[op], "process_set": members}
        record(f"{where} {op}", hvd.allreduce, slices, **options)
        record(f"grouped {where} {op}", hvd.grouped_allreduce, [slices, slices], **options)
    record("mixed group", hvd.grouped_allreduce, [mine((2,)), slices])
    record("scaled", hvd.allreduce, slices, prescale_factor=2.0)


@case
def allgather():
    for (where, members), dtype in itertools.product(MY_SETS, MOVABLE):
        group = [mine(shape, dtype) for shape in [*SHAPES, (RANK + 1, 2), (RANK, 3)]]
        for index, tensor in enumerate(group):
            record(f"{where} {dtype} {index}", hvd.allgather, tensor, process_set=members)
        both_ways(f"grouped {where} {dtype}", hvd.grouped_allgather, group, process_set=members)


@case
def broadcast():
    def assigned(function, dtype, *arguments, **options):
        variables = [tf.Variable(mine(shape, dtype), name=f"v{len(shape)}") for shape in SHAPES[:2]]
        result = function(variables, *arguments, **options)
        return variables, result and list(result)

    for (where, members), dtype in itertools.product(MY_SETS, MOVABLE):
        for root in members.ranks:
            record(
                f"{where} {dtype} from {root}", hvd.broadcast, mine((5, 3), dtype), root, process_set=members
            )
    for (where, members), dtype in itertools.product(MY_SETS, ["int64", "float32"]):
        root = members.ranks[-1]
        record(f"in place {where} {dtype}", assigned, hvd.broadcast_, dtype, root, process_set=members)
        for inplace in (False, True):
            record(
                f"variables {where} {dtype} {inplace}",
                assigned,
                hvd.broadcast_variables,
                dtype,
                root,
                members,
                inplace,
            )
    record("global variables", hvd.broadcast_global_variables, 0)


@case
def alltoall():
    for (where, members), dtype in itertools.product(MY_SETS, MOVABLE):
        splits = [(RANK + 2 * each) % 3 + 1 for each in range(members.size())]
        record(
            f"{where} {dtype} even", hvd.alltoall, mine((2 * members.size(), 3), dtype), process_set=members
        )
        both_ways(
            f"{where} {dtype}", hvd.alltoall, mine((sum(splits), 2), dtype), splits, process_set=members
        )


@case
def reducescatter():
    for (where, members), dtype, op in itertools.product(MY_SETS, SCATTERABLE, ["Average", "Sum"]):
        group, options = [mine(shape, dtype) for shape in SHAPES], {"op": OPS[op], "process_set": members}
        for index, tensor in enumerate(group):
            record(f"{where} {dtype} {op} {index}", hvd.reducescatter, tensor, **options)
        both_ways(f"grouped {where} {dtype} {op}", hvd.grouped_reducescatter, group, **options)


@case
def compression():
    options = {"op": hvd.Sum, "compression": hvd.Compression.fp16}
    for dtype in SCATTERABLE:
        record(f"compress {dtype}", lambda dtype=dtype: hvd.Compression.fp16.compress(mine((3,), dtype))[0])
        record(f"allreduce {dtype}", hvd.allreduce, mine((6,), dtype), **options)
        record(f"grouped {dtype}", hvd.grouped_allreduce, [mine((6,), dtype)] * 2, **options)
        record(f"reducescatter {dtype}", hvd.reducescatter, mine((6,), dtype), **options)


@case
def deprecated_spellings():
    for average in (True, False):
        record(f"allreduce {average}", hvd.allreduce, mine((3,)), average)
        record(f"grouped {average}", hvd.grouped_allreduce, [mine((3,))], average)
        record(f"tf.keras {average}", hvk.allreduce, 1.5 + RANK, average=average)
    record("both", hvd.allreduce, mine((3,)), True, op=hvd.Sum)


@case
def objects():
    own = {"rank": RANK, "nested": [("x" * RANK, None)]}
    for where, members in MY_SETS:
        record(f"allgather {where}", hvd.allgather_object, own, process_set=members)
        record(f"broadcast {where}", hvd.broadcast_object, own, members.ranks[-1], process_set=members)


@case
def keras_collectives():
    for module in (hvk, standalone):
        name = module.__name__
        record(f"{name} number", module.allreduce, RANK + 0.5, average=None)
        record(f"{name} list", module.allreduce, [RANK, 4], average=None, op=module.Sum)
        record(f"{name} allgather", module.allgather, np.arange(RANK + 1))
        record(f"{name} broadcast", module.broadcast, RANK, SIZE - 1)
        record(f"{name} reducescatter", module.reducescatter, np.arange(5.0) * RANK)


def gradient_of(function, shapes, **options):
    inputs = [mine(shape, "float32", index) for index, shape in enumerate(shapes)]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        results = function(inputs if "grouped" in function.__name__ else inputs[0], **options)
        real = [each for each in tf.nest.flatten(results) if each.dtype.is_floating]
        weights = [
            tf.reshape(mine((99,), "float32", "weight")[: tf.size(each)], tf.shape(each)) for each in real
        ]
        loss = sum(tf.reduce_sum(each * weight) for each, weight in zip(real, weights))
    return tape.gradient(loss, inputs)


@case
def gradients():
    for where, members in MY_SETS:
        calls = differentiable_calls(hvd, members)
        for label, (stem, shapes, options) in calls.items():
            both_ways(
                f"{where} {label}", gradient_of, getattr(hvd, stem), shapes, process_set=members, **options
            )


@case
def errors():
    odd = RANK == SIZE - 1
    record("shape", hvd.allreduce, mine((2 + odd,)))
    record("dtype", hvd.allreduce, mine((2,), "int32" if odd else "float32"), op=hvd.Sum)
    record("allgather shape", hvd.allgather, mine((2, 2 + odd)))
    record("allgather dtype", hvd.allgather, mine((2,), "int32" if odd else "float32"))
    record("allgather scalar", hvd.allgather, mine(()))
    record("broadcast shape", hvd.broadcast, mine((2 + odd,)), 0)
    record("broadcast roots", hvd.broadcast, mine((2,)), RANK)
    record("alltoall shape", hvd.alltoall, mine((SIZE, 2 + odd)))
    record("alltoall uneven", hvd.alltoall, mine((SIZE + 1,)))
    record("alltoall sum", hvd.alltoall, mine((2,)), [3] * SIZE)
    record("alltoall count", hvd.alltoall, mine((SIZE + 1,)), [1] * (SIZE + 1))
    record("reducescatter shape", hvd.reducescatter, mine((4 + odd,)))
    record("reducescatter scalar", hvd.reducescatter, mine(()))
    if not SETS["ends"].included():
        record("not a member", hvd.allreduce, mine((2,)), op=hvd.Sum, process_set=SETS["ends"])
    record("still usable", hvd.allreduce, mine((2,)))


def new_model(seed=0, *more):
    layers = [keras.layers.Dense(5, "tanh", name="a"), *more, keras.layers.Dense(2, name="b")]
    model = keras.Sequential([keras.Input((4,)), *layers], name="model")
    for index, each in enumerate([*layers[0].weights, *layers[-1].weights]):
        each.assign(noise(tuple(each.shape), seed, index) / 2)
    return model


def loss_of(model, *seed):
    return tf.reduce_mean(tf.square(model(noise((6, 4), RANK, *seed), training=True)))


@case
def tapes():
    model = new_model()
    weights = model.trainable_weights

    def through(wrap, local=(), unused=(), **options):
        with tf.GradientTape() as tape:
            loss = loss_of(model)
        tape = wrap(tape, **options)
        for each in local:
            tape.register_local_source(each)
        return tape.gradient(loss, [*weights, *unused])

    def apart():
        with tf.GradientTape() as tape:
            loss = loss_of(model)
        tape = hvd.PartialDistributedGradientTape(tape, local_layers=model.layers[0])
        return [
            [gradient for _, gradient in part] for part in tape.get_local_and_global_gradients(loss, weights)
        ]

    def embedded(**options):
        table = tf.Variable(noise((8, 3)))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(tf.gather(table, [RANK, 5, 5])))
        return hvd.DistributedGradientTape(tape, **options).gradient(loss, [table])

    plain, partial = hvd.DistributedGradientTape, hvd.PartialDistributedGradientTape
    both_ways("plain", through, plain)
    both_ways("sum", through, plain, op=hvd.Sum)
    both_ways("predivide", through, plain, gradient_predivide_factor=4.0)
    both_ways("groups", through, plain, groups=2)
    both_ways("num_groups", through, plain, num_groups=2)
    both_ways("listed groups", through, plain, groups=[weights[:2], weights[2:]])
    both_ways("unused", through, plain, unused=[tf.Variable(1.0)])
    both_ways("local", through, plain, local=weights[:1])
    both_ways("local unscaled", through, plain, local=weights[:1], scale_local_gradients=False)
    both_ways("partial", through, partial, local_layers=[model.layers[1]])
    record(
        "fp16",
        lambda: [tf.cast(each, tf.float16) for each in through(plain, compression=hvd.Compression.fp16)],
    )
    record("apart", apart)
    record("sparse", embedded)
    record("sparse as dense", embedded, sparse_as_dense=True)
    record("predivide with sum", through, plain, op=hvd.Sum, gradient_predivide_factor=2.0)
    record("bad groups", through, plain, groups=-1)
    record("bad local layers", through, partial, local_layers=[5])
    if SIZE == 2:
        record("adasum", through, plain, op=hvd.Adasum)
    for where, members in SETS.items():
        record(f"set {where}", through, plain, process_set=members)


@case
def sessions():
    def train(**options):
        with tf.Graph().as_default():
            weight = tf.compat.v1.get_variable("weight", initializer=noise((4, 2), RANK))
            given = tf.compat.v1.placeholder(tf.float32, (6, 4))
            optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.MomentumOptimizer(0.1, 0.9), **options)
            steps = tf.compat.v1.train.get_or_create_global_step()
            step = optimizer.minimize(tf.reduce_mean(tf.square(given @ weight)), steps)
            hooks = [hvd.BroadcastGlobalVariablesHook(SIZE - 1)]
            with tf.compat.v1.train.MonitoredTrainingSession(hooks=hooks) as session:
                for each in range(4):
                    session.run(step, {given: noise((6, 4), RANK, each)})
                return session.run([weight, steps]), optimizer.get_slot_names()

    record("plain", train)
    record("sum", train, op=hvd.Sum)
    record("passes", train, backward_passes_per_step=2)
    record("averaged passes", train, backward_passes_per_step=2, average_aggregated_gradients=True)
    if SIZE == 2:
        record("adasum", train, op=hvd.Adasum)


def fit(model, callbacks=(), epochs=2):
    inputs, targets = noise((16, 4), RANK), noise((16, 2), RANK, "targets")
    return model.fit(inputs, targets, 4, epochs, 0, list(callbacks), shuffle=False).history


def compiled(optimizer, seed=0, *more):
    model = new_model(seed, *more)
    model.compile(optimizer, "mse")
    return model


def sgd(momentum=0.9):
    return OPTIMIZERS.SGD(0.1, momentum)


@case
def keras_optimizers():
    def train(make, wrap=hvk.DistributedOptimizer, **options):
        model = compiled(wrap(make(), **options))
        fit(model)
        return type(model.optimizer).__name__, model.get_weights()

    def partly():
        model = new_model()
        model.compile(standalone.PartialDistributedOptimizer(sgd(), local_layers=[model.layers[0]]), "mse")
        fit(model)
        return model.get_weights()

    def resumed():
        model = compiled(hvk.DistributedOptimizer(sgd()))
        fit(model)
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/model.{'keras' if hasattr(keras, 'ops') else 'h5'}"
            model.save(path)
            model = hvk.load_model(path, legacy_opts=True)
        fit(model)
        return model.get_weights()

    def counted():
        model = compiled(hvk.DistributedOptimizer(sgd(), backward_passes_per_step=2))
        fit(model)
        return int(model.optimizer.iterations.numpy())

    record("sgd", train, sgd)
    record("adam", train, lambda: OPTIMIZERS.Adam(0.01))
    record("standalone", train, sgd, standalone.DistributedOptimizer)
    record("of horovod.tensorflow", train, sgd, hvd.DistributedOptimizer)
    record("sum", train, sgd, op=hvd.Sum)
    record("predivide", train, sgd, gradient_predivide_factor=4.0)
    record("groups", train, sgd, groups=2)
    record("passes", train, sgd, backward_passes_per_step=2)
    record("averaged passes", train, sgd, backward_passes_per_step=2, average_aggregated_gradients=True)
    record("iterations", counted)
    record("partial", partly)
    record("resumed", resumed)
    record("min", train, sgd, op=hvd.Min)
    record("not an optimizer", hvd.DistributedOptimizer, "sgd")


@case
def batch_normalization():
    def train():
        model = compiled(hvk.DistributedOptimizer(sgd()), 0, hvd.SyncBatchNormalization(name="norm"))
        fit(model)
        return model.get_weights()

    record("equal batches", train)
    record("fused", hvd.SyncBatchNormalization, fused=True)


@case
def callbacks():
    def scheduled(callback, momentum=0.0):
        model, rates = compiled(hvk.DistributedOptimizer(sgd(momentum))), []
        note = keras.callbacks.LambdaCallback(
            on_batch_end=lambda batch, logs: rates.append(float(model.optimizer.learning_rate.numpy()))
        )
        history = fit(model, [callback, note], 4)
        return rates, [float(each) for each in history["lr"]], model.get_weights()

    def averaged():
        model = compiled(hvk.DistributedOptimizer(sgd()))
        return [float(each) for each in fit(model, [hvk.callbacks.MetricAverageCallback()])["loss"]]

    def broadcast(seed):
        model = compiled(hvk.DistributedOptimizer(sgd()), seed)
        fit(model, [hvk.callbacks.BroadcastGlobalVariablesCallback(SIZE - 1)])
        return model.get_weights()

    schedule, warmup = hvk.callbacks.LearningRateScheduleCallback, hvk.callbacks.LearningRateWarmupCallback
    record("warmup", scheduled, warmup(0.1, 2))
    record("warmup of given steps", scheduled, warmup(0.1, 3, steps_per_epoch=8))
    record("decay", scheduled, schedule(0.1, 0.5, 1, 3))
    record("smooth decay", scheduled, schedule(0.1, 0.5, staircase=False))
    record("function", scheduled, schedule(0.1, lambda epoch: 1 / (1 + epoch), start_epoch=1))
    record("momentum uncorrected", scheduled, schedule(0.1, 0.5, momentum_correction=False), 0.9)
    record("momentum corrected", scheduled, schedule(0.1, 0.5), 0.9)
    record("momentum corrected in warmup", scheduled, warmup(0.1, 2), 0.9)
    record("no rate", schedule, None, 0.5)
    record("metrics", averaged)
    record("broadcast from equal weights", broadcast, 0)
    record("broadcast from unequal weights", broadcast, RANK)
    best = hvk.callbacks.BestModelCheckpoint("loss")
    record("best", lambda: (best.filepath, best.save_best_only, best.monitor))


@case
def join():
    """Once only: TensorFlow folds Horovod's eager join into a constant."""
    for op in OPS if RANK else ():
        record(op, hvd.allreduce, mine((6,)), op=OPS[op])
    for step in range(RANK):
        record(f"step {step}", hvd.allreduce, mine((3,), "int64", step), op=hvd.Sum)
    if RANK == SIZE - 1:
        record("allgather", hvd.allgather, mine((2,)))
    record("last", hvd.join)


main(RANK)
