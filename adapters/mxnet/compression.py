"""Sending floating-point arrays as 16-bit or 8-bit ones. The engine still adds them up in float32."""

from engine.training.adapter import CastCompressor, Compressor, Int8Compressor, NoneCompressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "Int8Compressor", "NoneCompressor"]


class FP16Compressor(CastCompressor):
    """Sends floating-point tensors as float16. Values above 65504 become infinite."""

    dtype = "float16"


class Compression:
    """The choices for a `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
    int8 = Int8Compressor
