"""Turning ranges of a segment list into blocks of int8, and back.

Values pass through a *tile* of float32 that stays in the first-level cache.
"""

from engine.backends._quantizer cimport BLOCK_BYTES, dequantize, quantize
from engine.backends._reduction cimport Operands, apply_reduction
from engine.backends._segment_lists cimport Run, address_of_range, read_range, run_at, write_range


cdef enum:
    TILE_BLOCKS = 16
    TILE_VALUES = 2048
    FLOAT_BLOCK_BYTES = 512


cdef struct Tile:
    float[TILE_VALUES] values
    double[TILE_VALUES] stored  # room for them in any other dtype


cdef void encode(
    Blocks* blocks, int64_t first, int64_t count, const char* addends, int addend_count, char* encoded
) noexcept nogil:
    """Quantize the prescaled source, plus the addends, which are adjacent runs of `count` blocks."""
    cdef Tile tile
    cdef Run errors
    cdef int64_t done = 0, length
    cdef const float* values
    cdef const char* addend
    cdef int i
    while done < count:
        length = min(count - done, <int64_t>TILE_BLOCKS)
        errors.data = NULL
        if blocks.errors.bytes:
            errors = run_at(
                blocks.errors, (blocks.errors_start + first + done) * FLOAT_BLOCK_BYTES,
                length * FLOAT_BLOCK_BYTES,
            )
            length = errors.bytes // FLOAT_BLOCK_BYTES
        values = load(blocks, first + done, length, &tile, addend_count > 0)
        for i in range(addend_count):
            addend = addends + (i * count + done) * BLOCK_BYTES
            dequantize(blocks.quantizer, addend, tile.values, length, True)
        quantize(blocks.quantizer, values, <float*>errors.data, encoded + done * BLOCK_BYTES, length)
        done += length


cdef void decode(Blocks* blocks, int64_t first, int64_t count, const char* encoded) noexcept nogil:
    """Write the blocks' postscaled values to the target."""
    cdef Tile tile
    cdef int64_t done = 0, length
    while done < count:
        length = min(count - done, <int64_t>TILE_BLOCKS)
        dequantize(blocks.quantizer, encoded + done * BLOCK_BYTES, tile.values, length, False)
        store(blocks, first + done, length, &tile)
        done += length


cdef void round_inputs(Operation* op) noexcept nogil:
    """Turn an allreduce in int8 into an exact one, in place, of what this rank would have sent."""
    cdef Blocks blocks = Blocks(op.quantizer, op.reduction, &op.sends[0], &op.receives[0], 0, &op.errors, 0)
    cdef int64_t count = op.longest // block_bytes(&op.reduction), first = 0, length
    cdef char[2 * TILE_VALUES] encoded
    blocks.reduction.prescale = blocks.reduction.postscale = blocks.reduction.divisor = 1
    while first < count:
        length = min(count - first, <int64_t>TILE_BLOCKS)
        encode(&blocks, first, length, NULL, 0, encoded)
        decode(&blocks, first, length, encoded)
        first += length
    op.sends[0] = op.receives[0]
    op.quantizer = NULL


cdef const float* load(Blocks* blocks, int64_t first, int64_t count, Tile* tile, bint copies) noexcept nogil:
    """Return the prescaled values. Unless it `copies` them to the tile, they may be the source's own."""
    cdef const Reduction* reduction = &blocks.reduction
    cdef int64_t size = block_bytes(reduction), offset = (blocks.start + first) * size, i
    cdef const char* stored = address_of_range(blocks.source, offset, count * size)
    if stored == NULL or reduction.dtype == FLOAT64:
        stored = <char*>tile.stored
        read_range(blocks.source, offset, count * size, <char*>tile.stored)
    if reduction.dtype == FLOAT64:
        for i in range(count * BLOCK_VALUES):
            tile.values[i] = <float>(tile.stored[i] * reduction.prescale)
        return tile.values
    if reduction.dtype != FLOAT32:
        reduction.widen(stored, <char*>tile.values, count * BLOCK_VALUES)
        stored = <char*>tile.values
    if reduction.prescale == 1 and not copies:
        return <const float*>stored
    scale(reduction[0], True, stored, <char*>tile.values, count * FLOAT_BLOCK_BYTES)
    return tile.values


cdef void store(Blocks* blocks, int64_t first, int64_t count, Tile* tile) noexcept nogil:
    cdef const Reduction* reduction = &blocks.reduction
    cdef int64_t size = block_bytes(reduction), i
    cdef char* stored = <char*>tile.stored
    if reduction.dtype == FLOAT64:
        for i in range(count * BLOCK_VALUES):
            tile.stored[i] = tile.values[i]
    else:
        stored = <char*>tile.values
    if reduction.postscale != 1 or reduction.divisor != 1:
        scale(reduction[0], False, stored, stored, count * max(size, <int64_t>FLOAT_BLOCK_BYTES))
    if size < FLOAT_BLOCK_BYTES:
        stored = <char*>tile.stored
        reduction.narrow(<char*>tile.values, stored, count * BLOCK_VALUES)
    write_range(blocks.target, (blocks.start + first) * size, count * size, stored)


cdef void scale(
    Reduction reduction, bint before, const char* source, char* target, int64_t bytes
) noexcept nogil:
    """Apply the factor that comes before the sum, or those after it. A half type has been widened."""
    if before:
        reduction.postscale = reduction.divisor = 1
    else:
        reduction.prescale = 1
    if reduction.dtype != FLOAT64:
        reduction.kernel, reduction.dtype = reduction.partial_kernel, FLOAT32
    apply_reduction(reduction, Operands(target, &source, 1, bytes, NULL, NULL))
