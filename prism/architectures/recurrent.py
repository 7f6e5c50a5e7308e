"""What layers with a fixed-size state share: stacked projections and short convolutions.

A stacked weight is used a slice of rows at a time, so that no activation needs to be cut up.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise, starmap

from prism.architectures.blocks import Layer
from prism.errors import ModelError
from prism.graph import Tensor, ops


def project(layer: Layer, x: Tensor, name: str, *widths: int) -> list[Tensor]:
    """Several projections of x, from a weight that stacks them."""
    return [layer.linear(x, name, sum(widths), part) for part in _slices(widths)]


def convolve(layer: Layer, name: str, length: int, *parts: Tensor) -> Iterator[Tensor]:
    """A causal convolution of each part, from a weight that stacks their channels."""
    widths = [x.width for x in parts]
    taps = layer.parameters.values(f"{layer.prefix}{name}.weight", sum(widths), length)
    for x, channels in zip(parts, _slices(widths), strict=True):
        y = ops.convolve(x, ops.constant(taps[channels].T, name))
        if layer.has(f"{name}.bias"):
            bias = layer.parameters.vector(f"{layer.prefix}{name}.bias", sum(widths), channels)
            y = ops.add(y, bias)
        yield y


def state_heads(layer: Layer) -> tuple[int, int]:
    """How many heads have a state, and how many query and key heads they share."""
    inner = layer.count("ssm.inner_size")
    heads, groups = layer.count("ssm.time_step_rank"), layer.count("ssm.group_count")
    if inner % heads or heads % groups:
        raise ModelError(
            f"ssm.inner_size {inner} cannot be split into {heads} heads in {groups} groups"
        )
    return heads, groups


def step_sizes(layer: Layer, x: Tensor) -> Tensor:
    """How far each head moves in time at each token."""
    return ops.activate(ops.add(x, layer.vector("ssm_dt.bias", x.width)), ops.Activation.SOFTPLUS)


def _slices(widths: Iterable[int]) -> Iterator[slice]:
    return starmap(slice, pairwise(accumulate(widths, initial=0)))
