"""Classify scikit-learn's handwritten digits with a training loop of one's own, in a tf.function.

engine run -np 2 python examples/tensorflow_loop.py
"""

import tensorflow as tf
from sklearn.datasets import load_digits

import engine.tensorflow as hvd

hvd.init()
pixels, labels = load_digits(return_X_y=True)
data = tf.data.Dataset.from_tensor_slices((pixels.astype("float32") / 16, labels))
data = data.shuffle(len(labels), seed=0, reshuffle_each_iteration=False)
held_out = len(labels) // 5
test = data.take(held_out).shard(hvd.size(), hvd.rank()).batch(held_out)
train = data.skip(held_out).shard(hvd.size(), hvd.rank()).cache().shuffle(1000, seed=1).repeat().batch(32)

tf.keras.utils.set_random_seed(hvd.rank())
layers = tf.keras.layers
model = tf.keras.Sequential([tf.keras.Input((64,)), layers.Dense(128, "relu"), layers.Dense(10)])
optimizer = tf.keras.optimizers.Adam(0.005)
hvd.broadcast_variables(model.weights, root_rank=0)


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True)))
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return hvd.allreduce(loss, name="loss")


for step, batch in enumerate(train.take(400), 1):
    loss = train_step(*batch)
    if step % 100 == 0 and hvd.rank() == 0:
        print(f"Step {step}: loss {loss:.3f}")

x, y = test.get_single_element()
are_right = hvd.allgather(tf.argmax(model(x), axis=1) == y).numpy()  # the ranks' shares differ in length
lowest, highest = (hvd.grouped_allreduce(model.weights, op=op) for op in (hvd.Min, hvd.Max))
if hvd.rank() == 0:
    are_equal = all(tf.reduce_all(low == high) for low, high in zip(lowest, highest, strict=True))
    print(f"Test accuracy {are_right.mean():.1%}, with {'equal' if are_equal else 'DIFFERENT'} weights")
