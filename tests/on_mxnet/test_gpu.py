"""MXNet's arrays over the GPU back end, on the double. Those of cpu(n) are passed off as GPU n's."""

import mxnet as mx
import pytest

import engine.mxnet as hvd
from engine.mxnet import _native
from support.gpu import driver
from support.gpu.ranks import GpuJob

CPU = 1


def test_collectives_on_the_arrays_own_gpu():
    def check(rank, size):
        _native.take_for_gpu(CPU)
        own = mx.nd.full((2, 3), rank + 1, mx.cpu(rank + 2))
        for _ in range(3):  # each waits for the last, in MXNet's engine
            hvd.allreduce_(own, op=hvd.Sum, name="sum")
            own += 1
        assert own.asnumpy().tolist() == [[19] * 3] * 2
        gathered = hvd.allgather(own[: rank + 1] * rank)
        assert (gathered.context, gathered.asnumpy()[:, 0].tolist()) == (own.context, [0, 19, 19])
        assert hvd.reducescatter(own).asnumpy().tolist() == [[19] * 3]
        with pytest.raises(mx.MXNetError, match="rank 0 has the CPU, rank 1 has a GPU"):
            hvd.broadcast_(own if rank else own.copyto(mx.cpu_pinned()), 0).wait_to_read()
        assert (driver.contexts(), driver.count("ncclAllReduce")) == ([rank + 2], 3)

    with GpuJob(2) as job:
        job.run(check)
