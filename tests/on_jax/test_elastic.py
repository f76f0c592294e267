"""Elastic JAX. As a program, this is the training that the test kills a rank of."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest

import engine.jax as hvd
from on_jax.test_optimizer import X, Y, assert_close, new_parameters, new_step
from support.elastic import Faults, replacing_rank_0, say


def main():
    faults = Faults()
    hvd.init()
    optimizer, params = hvd.DistributedOptimizer(optax.adam(0.01)), new_parameters(hvd.rank())
    sharded = hvd.DistributedOptimizer(optax.adam(0.01), shard_state=True)
    twin = params, sharded.init(params)
    state = hvd.elastic.JaxState(params=params, moments=optimizer.init(params), twin=twin, sizes=[])
    update = new_step(optimizer, wrap=lambda step: step)

    def step(params, moments):  # it holds the rank and the size, and so must be traced again after a reset
        rows = slice(hvd.rank(), None, hvd.size())
        return *update(params, moments, X[0, rows], Y[0, rows]), hvd.allgather(jnp.ones(1))

    step, twin_step = jax.jit(step, donate_argnums=(0, 1)), new_step(sharded)

    @hvd.elastic.run
    def train(state):
        while faults.go_on(len(state.sizes)):
            for _ in range(2):
                faults.at("step", len(state.sizes))
                state.twin = twin_step(*state.twin, *(each[0, hvd.rank() :: hvd.size()] for each in (X, Y)))
                state.params, state.moments, everyone = step(state.params, state.moments)
                state.sizes.append(len(everyone))
            state.commit()

    train(state)
    assert_close(hvd.full_state_dict(state.twin), (state.params, state.moments))
    say(params=jax.tree.map(lambda each: each.tolist(), state.params), sizes=state.sizes)


@pytest.mark.timeout(240)
def test_training_goes_on_alone_and_with_a_newcomer_as_in_one_process(tmp_path):
    veteran, newcomer = replacing_rank_0(tmp_path, __file__, step=5, steps=10)
    assert veteran == newcomer
    assert veteran["sizes"][:5] == [2] * 4 + [1]
    assert [size for size, _ in itertools.groupby(veteran["sizes"])] == [2, 1, 2]
    optimizer, params = optax.adam(0.01), new_parameters()
    moments, step = optimizer.init(params), new_step(optimizer)
    for _ in veteran["sizes"]:
        params, moments = step(params, moments, X[0], Y[0])
    assert_close(
        params, {"dense": {key: jnp.array(each) for key, each in veteran["params"]["dense"].items()}}, 1e-4
    )


if __name__ == "__main__":
    main()
