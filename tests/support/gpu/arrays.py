"""GPU arrays over the bare driver. They have what the engine uses of CuPy, and stand in for it."""

import ctypes
import os
import threading
from types import SimpleNamespace

import numpy as np

from support.gpu.driver import call, context_of, made_by

_DEVICE_TYPE = 10 if os.environ.get("TESTS_ON_GPU") == "rocm" else 2
_thread = threading.local()
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Device:
    def __init__(self, gpu=None):
        self.id = int(os.environ["TESTS_GPU"]) if gpu is None else gpu

    def use(self):
        if made_by("cuCtxGetCurrent") != context_of(self.id):
            call("cuCtxSetCurrent", context_of(self.id))

    def __enter__(self):
        self._outer = getattr(_thread, "device", None)
        _thread.device = self
        self.use()

    def __exit__(self, *_):
        _thread.device = self._outer
        (self._outer or self).use()


class Stream:
    def __init__(self, ptr=None):
        if ptr is None:
            Device().use()
        self.ptr = made_by("cuStreamCreateWithPriority", 1, 0) if ptr is None else ptr

    def __enter__(self):
        self._outer, _thread.stream = get_current_stream(), self
        return self

    def __exit__(self, *_):
        _thread.stream = self._outer


def get_current_stream(gpu=None):
    return getattr(_thread, "stream", None) or Stream(0)


cuda = SimpleNamespace(get_current_stream=get_current_stream)


class ndarray:
    """As with a caching allocator, its memory may be used again at once on the stream that allocated it."""

    def __init__(self, shape, dtype, strides=None):
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.strides = np.empty(shape, dtype).strides if strides is None else strides
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        self._before = -sum(reach for reach in reaches if reach < 0)
        self._bytes = sum(map(abs, reaches)) + self.dtype.itemsize if all(self.shape) else 0
        self.device, self._stream = getattr(_thread, "device", None) or Device(), get_current_stream()
        self.device.use()
        self._memory = made_by("cuMemAllocAsync", max(self._bytes, 1), self._stream.ptr)
        self.address = self._memory + self._before * bool(self._bytes)

    def __del__(self):
        outer = made_by("cuCtxGetCurrent")
        self.device.use()
        call("cuMemFreeAsync", self._memory, self._stream.ptr)
        if outer != context_of(self.device.id):
            call("cuCtxSetCurrent", outer)

    def set(self, host):
        """From an array with the same strides, or a number, in the order of the current stream."""
        host = np.full(self.shape, host, self.dtype) if isinstance(host, int | float) else host
        self._copy("cuMemcpyHtoDAsync_v2", self._memory, host.ctypes.data - self._before)

    def get(self, out=None):
        """This waits for the current stream."""
        if out is None:
            memory = np.empty(self._bytes + 1, np.uint8)
            out = np.ndarray(self.shape, self.dtype, memory, self.address - self._memory, self.strides)
        self._copy("cuMemcpyDtoHAsync_v2", out.ctypes.data - self._before, self._memory)
        call("cuStreamSynchronize", get_current_stream().ptr)
        return out

    def _copy(self, function, target, source):
        self.device.use()
        if self._bytes:
            call(function, target, source, self._bytes, get_current_stream().ptr)

    def __dlpack_device__(self):
        return _DEVICE_TYPE, self.device.id

    def __dlpack__(self, stream=None):
        """NumPy's capsule for the address, with the device and any bfloat16 put right."""
        is_bfloat = self.dtype.name == "bfloat16"
        interface = {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "data": (self.address, False),
        }
        interface["typestr"] = "<u2" if is_bfloat else self.dtype.str
        capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).__dlpack__()
        tensor = _capsule_pointer(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        if is_bfloat:
            ctypes.c_uint8.from_address(tensor + 20).value = 4
        return capsule


empty = ndarray


def asarray(host):
    host = np.asarray(host)
    array = ndarray(host.shape, host.dtype, host.strides)
    array.set(host)
    return array


def full(shape, value, dtype="float32"):
    return asarray(np.full(shape, value, dtype))
