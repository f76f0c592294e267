"""`DistributedOptimizer(shard_state=True)`, for Keras 3."""
