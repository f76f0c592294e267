"""Sharded optimizer state: each tensor has an *owner*, the one rank that keeps its state and updates it.

A rank's *share* is the tensors that it owns. An owner is numbered within the optimizer's process set.
"""
