"""A program's inputs and outputs, as arrays in the host's memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prism.formats.fields import Floats
from prism.graph import Binding, Graph, Tensor, ops
from prism.graph.tensor import I32, Rows

Counts = dict[Rows, int]
"""How many rows of each kind a step has."""


class Ports:
    def __init__(self, plain: Graph, planned: Graph, binding: Binding) -> None:
        self._outputs, self._limits = planned.outputs, _index_limits(plain)
        self._views: dict[Tensor, NDArray[Any]] = {
            x: binding[x].view(np.int32 if x.type == I32 else np.float32).reshape(x.shape)
            for x in (*planned.leaves, *planned.outputs)
            if x.data is None
        }

    def write(self, inputs: Mapping[Tensor, NDArray[Any]]) -> Counts:
        counts = dict.fromkeys(Rows, 0) | {x.rows: len(values) for x, values in inputs.items()}
        for x, values in inputs.items():
            self._views[x][: counts[x.rows]] = values
            limit = self._limits.get(x)
            if limit and len(values) and not 0 <= values.min() <= values.max() < limit:
                raise ValueError(f"{x} must be from 0 to {limit - 1}")
        return counts

    def read(self, counts: Counts) -> list[Floats]:
        return [self._views[x][: counts[x.rows]] for x in self._outputs]


def _index_limits(graph: Graph) -> dict[Tensor, int]:
    limits: dict[Tensor, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Lookup | ops.Select):
            indices, table = node.sources
            limits[indices] = min(table.shape[0], limits.get(indices, table.shape[0]))
    return limits
