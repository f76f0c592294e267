"""`Compression.int8` in TensorFlow's tapes and graphs."""

import pytest
import tensorflow as tf

import engine.tensorflow as hvd
from engine.tensorflow import _xla
from support.slow_links import UNEVEN, UNEVEN_STEPS, assert_errors_were_carried


@pytest.mark.parametrize("mode", ["eager", "function", *["xla"] * _xla.is_supported()])
def test_tapes_carry_the_errors_from_step_to_step(pair, on_hosts, mode):
    @on_hosts(pair, "ab").run
    def _(rank, size):
        weight = tf.Variable(tf.zeros(256))

        def step():
            with hvd.DistributedGradientTape(tf.GradientTape(), compression=hvd.Compression.int8) as tape:
                loss = tf.reduce_sum(weight * UNEVEN)
            weight.assign_sub(tape.gradient(loss, weight))

        step = step if mode == "eager" else tf.function(step, autograph=False, jit_compile=mode == "xla")
        for _ in range(UNEVEN_STEPS):
            step()
        assert_errors_were_carried(weight.numpy())
