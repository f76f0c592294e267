"""On a rank: the driver, real or not, and the handles by which tests steer the double."""

import ctypes
import functools
from contextlib import contextmanager


@functools.cache
def library():
    return ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    wide = [ctypes.c_void_p(each) if type(each) is int else each for each in arguments]
    status = getattr(library(), name)(*wide)
    assert status == 0, f"{name} returned {status}"


def made_by(name, *arguments):
    result = ctypes.c_void_p()
    call(name, ctypes.byref(result), *arguments)
    return result.value or 0


@functools.cache
def context_of(gpu):
    call("cuInit", 0)
    return made_by("cuDevicePrimaryCtxRetain", gpu)


def count(name):
    library().double_count.restype = ctypes.c_long
    return library().double_count(name.encode())


def tell(name, value=1):
    library().double_set(name.encode(), ctypes.c_long(value))


def contexts():
    return [gpu for gpu in range(8) if count(f"context on {gpu}")]


def misuses():
    if not hasattr(library(), "double_misuses"):
        return ""
    library().double_misuses.restype = ctypes.c_char_p
    return library().double_misuses().decode()


@contextmanager
def counting(*names):
    """Afterwards the dict has how much each count has grown."""
    grown = {name: -count(name) for name in names}
    yield grown
    grown.update({name: grown[name] + count(name) for name in names})


@contextmanager
def holding(stream):
    """Nothing on the stream runs meanwhile."""
    library().double_hold(ctypes.c_void_p(stream.ptr), True)
    try:
        yield
    finally:
        library().double_hold(ctypes.c_void_p(stream.ptr), False)
