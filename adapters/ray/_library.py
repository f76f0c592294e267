"""Importing Ray."""

try:
    import ray
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ModuleNotFoundError("engine.ray needs Ray: pip install ray", name="ray") from None

__all__ = ["ray"]
