"""Sending values from the ranks of an elastic job to its `callbacks`."""

from engine.launch._external import notify as _notify

__all__ = ["log"]


def log(info_dict: object) -> None:
    """Outside an elastic job, this does nothing."""
    _notify(info_dict)
