"""A deadlock inside running graphs, where no thread waits in the engine itself."""

import pytest
import tensorflow as tf

import engine.tensorflow as hvd


def test_graphs_whose_names_cannot_match(pair):
    @pair.run
    def _(rank, size):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ENGINE_DEADLOCK_TIMEOUT", "1.5")
            hvd.shutdown()
            hvd.init()
        with pytest.raises(tf.errors.OpError, match=r"(?s)stalled.*only_1.*missing: rank 0"):
            tf.function(lambda: hvd.allreduce(tf.ones(2), name=f"only_{rank}"), autograph=False)()
        hvd.init()
