"""Runs a program's cases on every rank, and writes what came of each step as JSON.

The programs import only `horovod`, and run on its Python 3.9 too. Their data comes from NumPy's frozen
generator, so it is the same for every version of every framework.
"""

import faulthandler
import json
import sys
import warnings
import zlib
from pathlib import Path

import numpy as np

VERSION = 1
_STEP_SECONDS = 60
_cases = []
_outcomes = {}
# Of the classes that an exception is an instance of, those that programs catch.
_CAUGHT = """ValueError TypeError AssertionError NotImplementedError AttributeError HorovodInternalError
    RuntimeError FailedPreconditionError InvalidArgumentError UnknownError""".split()  # noqa: SIM905
_RAISED_BY_US = ("average", "num_groups", "synchronize")


def case(function):
    _cases.append(function)
    return function


def data(shape, dtype, *seed):
    """Small multiples of 1/4, which every dtype holds, and adds up, exactly."""
    generator = np.random.RandomState(zlib.crc32(repr(seed).encode()))
    whole = generator.randint(0 if dtype.startswith("u") else -4, 5, shape)
    return np.asarray(whole / 4 if dtype.startswith("float") else whole).astype(dtype)


def noise(shape, *seed):
    return np.random.RandomState(zlib.crc32(repr(seed).encode())).standard_normal(shape).astype("float32")


def record(label, step, *arguments, **options):
    """Its result or the kinds of its exception, and the kinds of its warnings."""
    assert label not in _outcomes[_cases[0].__name__], label
    print(f"{_cases[0].__name__}: {label}\n", end="", flush=True)
    faulthandler.dump_traceback_later(_STEP_SECONDS, exit=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome = {"result": plain(step(*arguments, **options))}
        except Exception as error:
            kinds = [
                each.__name__.replace("EngineError", "HorovodInternalError") for each in type(error).__mro__
            ]
            outcome = {
                "raises": [each for each in kinds if each in _CAUGHT] or kinds[:1],
                "text": str(error)[:300],
            }
    heard = [each for each in caught if any(word in str(each.message) for word in _RAISED_BY_US)]
    outcome["warnings"] = sorted({each.category.__name__ for each in heard})
    _outcomes[_cases[0].__name__][label] = outcome


def plain(value):
    """With the types that a program could tell apart."""
    if type(value).__name__ == "IndexedSlices":
        dense = np.zeros(np.asarray(value.dense_shape), value.dtype.as_numpy_dtype)
        np.add.at(dense, np.asarray(value.indices), np.asarray(value.values))
        return {"slices": plain(dense)}
    if getattr(value, "is_sparse", False):
        return {"sparse": plain(value.to_dense())}
    if isinstance(value, dict):
        return {"dict": {str(key): plain(item) for key, item in value.items()}}
    if isinstance(value, (list, tuple)):
        return {"list" if isinstance(value, list) else "tuple": [plain(item) for item in value]}
    if hasattr(value, "dtype"):
        kind = "array" if isinstance(value, (np.ndarray, np.generic)) else "tensor"
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
        return {kind: array.dtype.name, "shape": list(array.shape), "values": array.ravel().tolist()}
    if value is None or isinstance(value, (bool, int, float, str)):
        return {type(value).__name__: value}
    return {"object": type(value).__name__}


def main(rank):
    """The arguments are a folder, and the cases to run if not all."""
    _cases[:] = [each for each in _cases if each.__name__ in (sys.argv[2:] or [each.__name__])]
    while _cases:
        _outcomes[_cases[0].__name__] = {}
        _cases[0]()
        _cases.pop(0)
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps({"version": VERSION, "cases": _outcomes}))
