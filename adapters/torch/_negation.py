"""Where PyTorch notes that a tensor is lazily negated. `is_neg()` would cost a tenth of a small call."""

import ctypes

import torch

_SEARCHED_BYTES = 192  # of a TensorImpl


def find_negation_bit() -> tuple[int, int, int] | None:
    """The offset of a tensor's pointer to its TensorImpl, and the offset and mask of the bit in there.

    It is found by setting and clearing it, so no layout is assumed. None unless very different tensors agree.
    """
    try:
        with torch.inference_mode(False), torch.device("cpu"):
            plain = torch.zeros(1)
            samples = [plain, plain.expand(3, 2), torch.nn.Parameter(torch.zeros([1] * 7, dtype=torch.half))]
        found = {_find_in(each) for each in samples}
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    return found.pop() if len(found) == 1 else None


def _find_in(tensor: torch.Tensor) -> tuple[int, int, int] | None:
    words = (ctypes.c_size_t * (torch.Tensor.__basicsize__ // 8)).from_address(id(tensor))
    pointer_at = 8 * list(words).index(tensor._cdata)
    for byte_at in range(_SEARCHED_BYTES):
        byte = ctypes.c_uint8.from_address(tensor._cdata + byte_at)
        clear = byte.value
        torch._C._set_neg(tensor, True)
        mask, is_negated = byte.value & ~clear, tensor.is_neg()
        torch._C._set_neg(tensor, False)
        if mask:
            is_the_bit = mask.bit_count() == 1 and is_negated and byte.value == clear
            return (pointer_at, byte_at, mask) if is_the_bit else None
    return None
