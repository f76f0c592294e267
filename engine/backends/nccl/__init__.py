"""GPU tensors, through NCCL or RCCL, or staged through the host. Nothing here is linked against either."""
