"""`engine.mxnet.elastic`. Run as a program, this is the training that the first test kills a rank of."""

import functools
import itertools

import mxnet as mx
import numpy as np
import pytest

import engine.mxnet as hvd
from support.elastic import Faults, replacing_rank_0, say

X, Y = np.random.default_rng(0).standard_normal((2, 5, 4, 3), np.float32)
array = mx.nd.array if mx.__version__ < "2" else mx.np.array


def new_parts(seed, trainer):
    net = mx.gluon.nn.Sequential()
    net.add(mx.gluon.nn.Dense(3, activation="tanh", in_units=3), mx.gluon.nn.Dense(3, in_units=3))
    net.initialize()
    random = np.random.default_rng(seed)
    for each in net.collect_params().values():
        each.set_data(array(random.standard_normal(each.shape, np.float32)))
    schedule = mx.lr_scheduler.FactorScheduler(2, 0.9)
    return net, trainer(net.collect_params(), "adam", {"learning_rate": 0.05, "lr_scheduler": schedule})


def take_step(net, trainer, step, share=slice(None)):
    with mx.autograd.record():
        loss = ((net(array(X[step % 5, share])) - array(Y[step % 5, share])) ** 2).mean()
    loss.backward()
    trainer.step(1)


def weights_of(net):
    return np.concatenate([each.data().asnumpy().ravel() for each in net.collect_params().values()]).tolist()


def main():
    faults = Faults()
    hvd.init()
    net, trainer = new_parts(hvd.rank(), hvd.DistributedTrainer)
    twin, sharded = new_parts(hvd.rank(), functools.partial(hvd.DistributedTrainer, shard_state=True))

    @hvd.elastic.run
    def train(state):
        hvd.broadcast_parameters(net.collect_params())  # its names are counted
        while faults.go_on(len(state.sizes)):
            faults.at("step", len(state.sizes))
            for parts in ((twin, sharded), (net, trainer)):
                take_step(*parts, len(state.sizes), slice(hvd.rank(), None, hvd.size()))
            state.sizes.append(hvd.size())
            state.commit()

    train(state := hvd.elastic.GluonState(net, trainer, twin=twin, sharded=sharded, sizes=[]))
    assert weights_of(twin) == weights_of(net)
    say(weights=weights_of(net), sizes=state.sizes)


def test_training_goes_on_alone_and_with_a_newcomer_as_in_one_process(tmp_path):
    veteran, newcomer = replacing_rank_0(tmp_path, __file__, step=3)
    assert veteran == newcomer
    assert [size for size, _ in itertools.groupby(veteran["sizes"])] == [2, 1, 2]
    net, trainer = new_parts(0, mx.gluon.Trainer)
    for step in range(len(veteran["sizes"])):
        take_step(net, trainer, step)
    np.testing.assert_allclose(veteran["weights"], weights_of(net), atol=1e-4)


def test_a_block_with_deferred_shapes_is_refused():
    net = mx.gluon.nn.Dense(3)
    net.initialize()
    with pytest.raises(ValueError, match="has no value yet"):
        hvd.elastic.GluonState(net)


if __name__ == "__main__":
    main()
