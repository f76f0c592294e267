"""Sending tensors in a smaller dtype."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy

from engine.core.calls._reduce_ops import IN_INT8, WITH_ERROR_FEEDBACK, op_from


class Compressor:
    """The base class for custom compression. The engine reduces the compressed tensors."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Returns the tensor to send, and whatever `decompress` needs to know."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Leaves tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class CastCompressor(Compressor):
    """Sends floating-point tensors as `dtype`. A subclass says how its framework tests and casts them."""

    dtype: Any

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        return (cls._cast(tensor, cls.dtype), tensor.dtype) if cls._is_floating(tensor) else (tensor, None)

    @classmethod
    def decompress(cls, tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else cls._cast(tensor, ctx)

    @staticmethod
    def _is_floating(tensor: Any, /) -> bool:
        return bool(numpy.dtype(tensor.dtype).kind == "f")

    @staticmethod
    def _cast(tensor: Any, dtype: Any, /) -> Any:
        return tensor.astype(dtype, copy=False)


class FP16Compressor(CastCompressor):
    """Sends NumPy's floating-point arrays as float16."""

    dtype = numpy.float16

    @staticmethod
    def _is_floating(tensor: Any, /) -> bool:
        return isinstance(tensor, numpy.ndarray) and tensor.dtype.kind == "f"


class Int8Compressor(NoneCompressor):
    """Sends floating-point tensors as int8, in blocks with a scale each.

    The engine converts them as it sends and adds them, so `compress` leaves a tensor as it is.
    """

    _added_to_op = IN_INT8


class Int8WithErrorFeedback(Int8Compressor):
    """What an optimizer makes of `Int8Compressor`. It needs named requests, and is exact on one host."""

    _added_to_op = WITH_ERROR_FEEDBACK


class Compression:
    """The choices for a `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
    int8 = Int8Compressor


def is_int8(compression: type[Compressor]) -> bool:
    return hasattr(compression, "_added_to_op")


def op_with(compression: type[Compressor], op: int | None, average: bool | None = None) -> int:
    """The op to give the core, which also says whether to quantize. The core refuses what is no op."""
    op = op_from(op, average)
    is_number = hasattr(op, "__index__") and not isinstance(op, bool)
    return int(op) + getattr(compression, "_added_to_op", 0) if is_number else op


def with_compression(
    compression: type[Compressor], tensors: Iterable[Any], reduce: Callable[[list[Any]], Sequence[Any]]
) -> list[Any]:
    """Compress the tensors, give them to `reduce`, and decompress its results."""
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = reduce([sent for sent, _ in pairs])
    return [compression.decompress(each, context) for each, (_, context) in zip(results, pairs, strict=True)]
