"""The values of the `op` argument, which are Horovod's."""

from engine._errors import warn

Average, Sum, Adasum, Min, Max, Product = range(6)
# Internally, one of these may be added to an op. `_signature.pxd` reads them.
IN_INT8, WITH_ERROR_FEEDBACK = 1 << 16, 2 << 16


def op_from(op: int | None, average: bool | None) -> int:
    """The op that `op` and its deprecated form, `average`, ask for."""
    if average is None:
        return Average if op is None else op
    if isinstance(average, str):
        raise TypeError(f"average must be True or False; to name the request, write name={average!r}")
    if op is not None:
        raise ValueError("give op or average, not both; average is the deprecated one")
    warn("average is deprecated; use op=Average or op=Sum", DeprecationWarning)
    return Average if average else Sum
