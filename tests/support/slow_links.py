"""One least-squares problem for every framework's tests of local steps and int8, and its results in NumPy."""

import os

import numpy as np

import engine

START = np.random.default_rng(0).standard_normal((5, 2)).astype("float32")
RATE, MOMENTUM = 0.05, 0.5  # of the inner optimizer
# A gradient whose small elements int8 rounds to zero, unless it carries the errors from step to step.
UNEVEN = np.where(np.arange(256) % 128, 1e-3, 1).astype("float32")
UNEVEN_STEPS = 40


def batch(step, rank):
    random = np.random.default_rng([step, rank])
    return random.standard_normal((6, 5), "float32"), random.standard_normal((6, 2), "float32")


def local_steps(steps, every, hosts, finish=False):
    """Each rank's weights. The loss is the mean squared error. Ranks with one letter average every step."""
    start, outer = START.astype("float64"), 0
    weights, momenta = [start] * len(hosts), [0] * len(hosts)
    for step in range(steps):
        batches = [batch(step, rank) for rank in range(len(hosts))]
        own = [2 * x.T @ (x @ each - y) / y.size for each, (x, y) in zip(weights, batches, strict=True)]
        for rank, host in enumerate(hosts):
            gradient = np.mean([each for each, other in zip(own, hosts, strict=True) if other == host], 0)
            momenta[rank] = MOMENTUM * momenta[rank] + gradient
            weights[rank] = weights[rank] - RATE * momenta[rank]
        if (step + 1) % every == 0 or (finish and step + 1 == steps):
            move = start - np.mean(weights, 0)
            outer = 0.9 * outer + move
            start = start - 0.7 * (move + 0.9 * outer)
            weights = [start] * len(hosts)
    return weights


def assert_as_reference(weights, steps, every, hosts, finish=False, atol=1e-5):
    expected = local_steps(steps, every, hosts, finish)[engine.rank()]
    np.testing.assert_allclose(weights, expected, rtol=0, atol=atol)


def assert_errors_were_carried(weights):
    """After UNEVEN_STEPS steps of SGD at rate 1 from zeros. The weights are close, and yet not exact."""
    errors = np.abs(np.asarray(weights).ravel() + UNEVEN_STEPS * UNEVEN)
    assert 1e-4 < errors[UNEVEN < 1].max() < 0.008
    assert len(set(engine.allgather_object(np.asarray(weights).tobytes()))) == 1


def move_to_hosts(job, hosts):
    """Start a job's engine again, with a letter for each rank's host, or with None on one host."""

    @job.run
    def _(rank, size):
        engine.shutdown()
        for name, value in ("ENGINE_HOST_ID", hosts and hosts[rank]), ("ENGINE_RENDEZVOUS", "127.0.0.1"):
            os.environ.update({name: value}) if hosts else os.environ.pop(name, None)
        engine.init()
