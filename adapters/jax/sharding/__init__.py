"""`DistributedOptimizer(shard_state=True)`."""
