"""GPU tests run against a double of the driver and NCCL, or under ci/gpu-check on the real ones."""
