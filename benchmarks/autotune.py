"""Time a tuned process set in turn with one that has the defaults, on ResNet-50's gradients.

python benchmarks/autotune.py [--ranks 2] [--samples 15]
"""

import os
from unittest import mock

from harness import OURS, Case, report, start

DEFAULTS = "defaults"

if __name__ == "__main__":
    options = start(__doc__)
    import torch
    import torch.distributed as dist
    from models import resnet50_shapes

    rank, size = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
    dist.init_process_group("gloo", os.environ["BENCHMARK_STORE"], rank=rank, world_size=size)
    groups = {DEFAULTS: dist.new_group(backend="engine")}
    with mock.patch.dict(os.environ, ENGINE_AUTOTUNE="1"):
        groups[OURS] = dist.new_group(backend="engine")
    tensors = [torch.empty(shape) for shape in resnet50_shapes()]

    def prepare() -> None:
        for tensor in tensors:
            tensor.fill_(rank + 1)

    def check(contender: str) -> None:
        if any(tensor.min() != size * (size + 1) / 2 or tensor.max() != tensor.min() for tensor in tensors):
            raise AssertionError(f"{contender} gave a wrong sum")

    steps = {
        name: lambda group=group: group.allreduce_coalesced(tensors).wait() for name, group in groups.items()
    }
    for _ in range(260):  # until it has settled
        prepare()
        steps[OURS]()
    report({"ResNet-50": lambda: Case(steps, 1, prepare, check, goals={DEFAULTS: 0.97})}, [DEFAULTS], options)
    dist.destroy_process_group()
