"""`LocalStepsOptimizer` and `Compression.int8` in MXNet, against NumPy."""

import pickle

import mxnet as mx
import numpy as np

import engine.mxnet as hvd
from on_mxnet.networks import array
from support import slow_links
from support.slow_links import MOMENTUM, RATE, START, UNEVEN, UNEVEN_STEPS, assert_as_reference

INT8 = hvd.Compression.int8


def dense(weights):
    net = mx.gluon.nn.Dense(len(weights), use_bias=False, in_units=weights.shape[1])
    net.initialize()
    net.weight.set_data(array(weights))
    return net


def new_parts(weights=START, **options):
    net, inner = dense(weights.T), mx.optimizer.SGD(learning_rate=RATE, momentum=MOMENTUM)
    return net, hvd.LocalStepsOptimizer(inner, net.collect_params(), every=3, **options)


def train(net, trainer, steps):
    for step in steps:
        x, y = map(array, slow_links.batch(step, hvd.rank()))
        with mx.autograd.record():
            loss = ((net(x) - y) ** 2).mean()
        loss.backward()
        trainer.step(1)
    return net.weight.data().asnumpy().T


def test_rounds_checkpoints_and_commits_follow_the_reference(trio, tmp_path):
    @trio.run
    def _(rank, size):
        net, trainer = new_parts()
        assert_as_reference(weights := train(net, trainer, range(4)), 4, 3, "abc")
        trainer.save_states(str(tmp_path / str(rank)))
        net, trainer = new_parts(weights)
        trainer.load_states(str(tmp_path / str(rank)))
        state = hvd.elastic.GluonState(net, trainer)
        train(net, trainer, range(20, 24))
        state.restore()
        assert_as_reference(train(net, trainer, range(4, 8)), 8, 3, "abc")
        trainer.finish_round()
        assert_as_reference(train(net, trainer, []), 8, 3, "abc", finish=True)


def test_between_hosts(trio, on_hosts):
    @on_hosts(trio, "aba").run
    def _(rank, size):
        assert_as_reference(train(*new_parts(average_within_hosts=True), range(8)), 8, 3, "aba")
        assert_as_reference(train(*new_parts(compression=INT8), range(9)), 9, 3, "abc", atol=0.01)
        net = dense(np.zeros((1, 256)))
        trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", {"learning_rate": 1}, INT8)
        optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(learning_rate=1), compression=INT8)
        updater, weight = (
            mx.optimizer.get_updater(pickle.loads(pickle.dumps(optimizer))),
            array(np.zeros(256)),
        )
        for _ in range(UNEVEN_STEPS):
            with mx.autograd.record():
                loss = net(array(UNEVEN[None]))
            loss.backward()
            trainer.step(1)
            updater(0, array(UNEVEN), weight)
        for each in net.weight.data(), weight:
            slow_links.assert_errors_were_carried(each.asnumpy())
        result = hvd.allreduce(array(UNEVEN), compression=INT8)
        np.testing.assert_allclose(result.asnumpy(), UNEVEN.round(), atol=1e-6)
