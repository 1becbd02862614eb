"""Finds the results that should be computed as soon as they can be.

XLA:CPU would run a backward's whole chain of input gradients first, and the weights' gradients last.
That holds every layer's gradient at once, and reads each when it has long left the cache.
"""

from __future__ import annotations

from torch_disc.lowering.ir.graph import Graph, Node, Var, leaves

# Their results are stored anyway, so waiting at one costs no fusion.
_PRODUCTS = {"aten.mm", "aten.bmm", "aten.convolution_backward"}


def waits(graph: Graph) -> dict[Node, list[Var]]:
    """For some products: the result that goes on, and then the graph's outputs that it is to wait for."""
    read = {var for node in graph.nodes for var in node.inputs}
    final = set(leaves(graph.outputs, Var)) - read
    found, pending = {}, []
    for node in graph.nodes:
        pending += [var for var in node.outputs if var in final and var.type]
        onward = [var for var in node.outputs if var in read]
        if node.name in _PRODUCTS and onward and pending:
            found[node], pending = [onward[0], *pending], []
    return found
