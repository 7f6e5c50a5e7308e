"""A few ops to write graphs with. Tensors are F32 vectors, and every number is in bytes."""

from dataclasses import dataclass

import numpy as np

from prism.graph import Node, Op, Tensor


@dataclass(frozen=True)
class Toy(Op):
    """An op that may overwrite the sources in these slots."""

    slots: tuple[int, ...] = ()

    def overwrites(self, slot):
        return slot in self.slots


def apply(op, sources, *sizes):
    """Add a node with a result of each size, and give its results."""
    return Node(op, tuple(sources), tuple(Tensor((size // 4,)) for size in sizes)).results


def inputs(*sizes):
    return [Tensor((size // 4,), is_input=True) for size in sizes]


def weight(size):
    return Tensor((size // 4,), data=np.arange(size, dtype=np.uint8))


def view(x, size, offset=0):
    return x.view((size // 4,), offset)


# These may work in place.


def add(x, y):
    return apply(Toy(slots=(0, 1)), [x, y], x.nbytes)[0]


mul = add


def scale(x):
    return apply(Toy(slots=(0,)), [x], x.nbytes)[0]


# These never do.


def pad(x, size):
    return apply(Toy(), [x], size)[0]


def mean(x):
    return pad(x, 4)


def concat(*sources):
    return apply(Toy(), sources, sum(x.nbytes for x in sources))[0]
