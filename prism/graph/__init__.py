"""Compute graphs, and the allocator that plans their memory."""

from prism.graph.allocator import Allocator, Context
from prism.graph.plan import Binding, Buffer, Placement, Plan
from prism.graph.space import BufferType
from prism.graph.tensor import Graph, GraphError, Node, Op, Tensor

__all__ = [
    "Allocator",
    "Binding",
    "Buffer",
    "BufferType",
    "Context",
    "Graph",
    "GraphError",
    "Node",
    "Op",
    "Placement",
    "Plan",
    "Tensor",
]
