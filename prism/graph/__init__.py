"""Compute graphs, and the allocator that plans their memory."""

from prism.graph.tensor import Graph, GraphError, Node, Op, Tensor

__all__ = ["Graph", "GraphError", "Node", "Op", "Tensor"]
