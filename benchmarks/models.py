"""The tensors of well-known models."""

import math


def resnet50_shapes() -> list[tuple[int, ...]]:
    def convolution(outputs: int, inputs: int, side: int) -> list[tuple[int, ...]]:
        return [(outputs, inputs, side, side), (outputs,), (outputs,)]  # with its batch norm

    shapes = convolution(64, 3, 7)
    inputs = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            if block == 0:
                shapes += convolution(4 * width, inputs, 1)
            inputs = 4 * width
    shapes += [(1000, 2048), (1000,)]
    assert (len(shapes), sum(map(math.prod, shapes))) == (161, 25_557_032)
    return shapes
