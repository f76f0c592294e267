"""`LocalStepsOptimizer` and `Compression.int8` in JAX, against NumPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import engine.jax as hvd
from support import slow_links
from support.slow_links import MOMENTUM, RATE, START, UNEVEN, UNEVEN_STEPS, assert_as_reference

INT8 = hvd.Compression.int8


def train(steps, wrap=jax.jit, resumed=None, finish=False, **options):
    optimizer = hvd.LocalStepsOptimizer(optax.sgd(RATE, MOMENTUM), every=3, **options)

    @wrap
    def step(params, state, x, y, is_last):
        gradients = jax.grad(lambda params: jnp.mean((x @ params["w"] - y) ** 2))(params)
        updates, state = optimizer.update(gradients, state, params, finish_round=is_last)
        return optax.apply_updates(params, updates), state

    params, state = resumed or ({"w": jnp.array(START)}, optimizer.init({"w": jnp.zeros((5, 2))}))
    for number in steps:
        params, state = step(
            params, state, *slow_links.batch(number, hvd.rank()), finish and number == steps[-1]
        )
    return params, state


@pytest.mark.parametrize(
    "wrap", [lambda step: jax.jit(step, donate_argnums=(0, 1)), lambda step: step], ids=["jit", "eager"]
)
def test_rounds_and_checkpoints_follow_the_reference(trio, wrap):
    @trio.run
    def _(rank, size):
        saved = pickle.loads(pickle.dumps(train(range(4), wrap)))
        assert_as_reference(saved[0]["w"], 4, 3, "abc")
        params, state = train(range(4, 8), wrap, saved, finish=True)
        assert_as_reference(params["w"], 8, 3, "abc", finish=True)
        assert len(set(hvd.allgather_object(np.asarray(state["starts"]["w"]).tobytes()))) == 1


def test_between_hosts(trio, on_hosts):
    @on_hosts(trio, "aba").run
    def _(rank, size):
        assert_as_reference(train(range(8), average_within_hosts=True)[0]["w"], 8, 3, "aba")
        assert_as_reference(train(range(9), compression=INT8)[0]["w"], 9, 3, "abc", atol=0.01)
        optimizer, weights = hvd.DistributedOptimizer(optax.sgd(1.0), compression=INT8), jnp.zeros(256)
        update, state = jax.jit(optimizer.update), optimizer.init(weights)
        for _ in range(UNEVEN_STEPS):
            weights += update(jnp.array(UNEVEN), state)[0]
        slow_links.assert_errors_were_carried(weights)


def test_allreduce_in_int8_has_a_gradient(trio):
    @trio.run
    def _(rank, size):
        result, pull_back = jax.vjp(lambda each: hvd.allreduce(each, compression=INT8), jnp.array(UNEVEN))
        np.testing.assert_allclose(result, UNEVEN.round(), atol=1e-6)
        np.testing.assert_allclose(pull_back(jnp.ones(256))[0], 1, atol=1e-6)
        with pytest.raises(ValueError, match="int8 is for allreduce only"):
            hvd.reducescatter(jnp.ones(3), compression=INT8)
        optimizer = hvd.LocalStepsOptimizer(optax.sgd(1.0))
        with pytest.raises(ValueError, match="needs the weights"):
            optimizer.update(jnp.ones(3), optimizer.init(jnp.ones(3)))
