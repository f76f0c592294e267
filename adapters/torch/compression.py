"""Sending floating-point tensors as 16-bit or 8-bit ones. The engine still adds them up in float32."""

import torch

from engine.training.adapter import CastCompressor, Compressor, Int8Compressor, NoneCompressor

__all__ = [
    "BF16Compressor",
    "Compression",
    "Compressor",
    "FP16Compressor",
    "Int8Compressor",
    "NoneCompressor",
]


class _Cast(CastCompressor):
    _is_floating = staticmethod(torch.is_floating_point)
    _cast = staticmethod(torch.Tensor.to)


class FP16Compressor(_Cast):
    """Sends floating-point tensors as float16. Values above 65504 become infinite."""

    dtype = torch.float16


class BF16Compressor(_Cast):
    """Sends floating-point tensors as bfloat16, which has float32's range and 8 significant bits."""

    dtype = torch.bfloat16


class Compression:
    """The choices for a `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    int8 = Int8Compressor
