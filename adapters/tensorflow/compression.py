"""Sending floating-point tensors as 16-bit or 8-bit ones. The engine still adds them up in float32."""

from typing import Any

from engine.tensorflow._library import tf
from engine.training.adapter import CastCompressor, Compressor, Int8Compressor, NoneCompressor

__all__ = [
    "BF16Compressor",
    "Compression",
    "Compressor",
    "FP16Compressor",
    "Int8Compressor",
    "NoneCompressor",
]


class FP16Compressor(CastCompressor):
    """Sends floating-point tensors as float16. Values above 65504 become infinite."""

    dtype = tf.float16
    _cast = staticmethod(tf.cast)

    @staticmethod
    def _is_floating(tensor: Any) -> bool:
        return bool(tensor.dtype.is_floating)


class BF16Compressor(FP16Compressor):
    """Sends floating-point tensors as bfloat16, which has float32's range and 8 significant bits."""

    dtype = tf.bfloat16


class Compression:
    """The choices for a `compression` argument."""

    none, fp16, bf16 = NoneCompressor, FP16Compressor, BF16Compressor
    int8 = Int8Compressor
