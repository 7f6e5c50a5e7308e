"""Random weights in any tensor type, for tests and benchmarks."""

import numpy as np


def random_weights(format, shape, rng, spread=1.0):
    """Raw bytes [..., row bytes] of finite weights whose size is about `spread`.

    Blocks are random bytes, so every bit pattern gets used. Those whose values are of another
    size are thrown away, and a large tensor repeats the rest in random order.
    """
    count = int(np.prod(shape)) // format.weights
    kept = np.empty((0, format.size), np.uint8)
    while len(kept) < min(count, 64):
        blocks = rng.integers(0, 256, (max(2048, 65536 // format.weights), format.size), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(format.decode(blocks)).max(axis=1)
        kept = np.concatenate([kept, blocks[(spread / 2 < largest) & (largest < 3 * spread)]])
    return kept[rng.integers(0, len(kept), count)].reshape(*shape[:-1], -1)
