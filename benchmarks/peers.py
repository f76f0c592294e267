"""Time engine.torch in turn with MPI and torch.distributed, in one job, and print the ratios.

    python benchmarks/peers.py [--ranks 2] [--samples 15] [CASE ...]

The script starts itself under mpirun, so all contenders run in the same processes, on the same tensors.
The MPI is the one that this Python has.
"""

import os

from harness import ALONE, GLOO, report, start

if __name__ == "__main__":
    options = start(__doc__)
    import torch.distributed as dist
    from cases import CASES

    import engine.torch as hvd

    hvd.init()
    dist.init_process_group("gloo", os.environ["BENCHMARK_STORE"], rank=hvd.rank(), world_size=hvd.size())
    report(CASES, (options.mpi, GLOO, ALONE), options)
    dist.destroy_process_group()
