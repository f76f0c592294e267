"""Time torch.distributed on the back end "engine" in turn with the same calls on Gloo.

python benchmarks/c10d.py [--ranks 2] [--samples 15] [CASE ...]
"""

import os

from harness import ALONE, GLOO, report, start

if __name__ == "__main__":
    options = start(__doc__)
    import cases
    import torch.distributed as dist

    rank, size = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
    dist.init_process_group("gloo", os.environ["BENCHMARK_STORE"], rank=rank, world_size=size)
    ours = dist.new_group(backend="engine")
    chosen = {
        "4 B": lambda: cases.allreduce([(1,)], 100, {GLOO: 10}, ours),
        "4 B, without PyTorch": lambda: cases.group_method(ours),
        "1 MiB": lambda: cases.allreduce([(1 << 18,)], 50, {}, ours),
        "64 MiB": lambda: cases.allreduce([(1 << 24,)], 2, {GLOO: 3}, ours),
        "DDP step": lambda: cases.training_step({GLOO: 1.3}, ours),
        "DDP, small parameters": lambda: cases.training_step({}, ours, cases.small_layers_and_batch),
        "FSDP2 step": lambda: cases.sharded_step({GLOO: 1.5}, ours),
    }
    report(chosen, (GLOO, ALONE), options)
    dist.destroy_process_group()
