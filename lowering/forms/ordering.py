"""Finds the results that should be computed as soon as they can be.

XLA:CPU would run a backward's whole chain of input gradients first, and the weights' gradients last.
That holds every layer's gradient at once, and reads each when it has long left the cache.
"""

from __future__ import annotations

from torch_disc.lowering.ir.graph import Graph, Node, Var, leaves

# Their operands are stored anyway, so waiting for one costs no fusion.
_PRODUCTS = {"aten.mm", "aten.bmm", "aten.convolution_backward"}


def waits(graph: Graph) -> dict[Node, list[Var]]:
    """For the node before some products: the operand that goes on, then the outputs that it waits for."""
    read = {var for node in graph.nodes for var in node.inputs}
    final = set(leaves(graph.outputs, Var)) - read
    leads_on = _leading_to_products(graph)
    found = {}
    pending: list[Var] = []
    ages: dict[Var, int] = {}  # where each was computed, whatever view is taken of it
    products: set[Var] = set()  # also after a view or a cast
    for position, node in enumerate(graph.nodes):
        computed = [var for var in node.inputs if var in ages]
        goes_on = node.name in _PRODUCTS and computed and leads_on.intersection(node.outputs)
        if goes_on and products.intersection(pending):
            found[graph.nodes[position - 1]], pending = [max(computed, key=ages.__getitem__), *pending], []
        pending += [var for var in node.outputs if var in final and var.type]
        if node.name in _PRODUCTS or (len(node.inputs) == 1 and node.inputs[0] in products):
            products.update(node.outputs)
        if computed or not node.is_view:
            ages.update(dict.fromkeys(node.outputs, ages[computed[0]] if node.is_view else position))
    return found


def _leading_to_products(graph: Graph) -> set[Var]:
    found: set[Var] = set()
    for node in reversed(graph.nodes):
        if node.name in _PRODUCTS or found.intersection(node.outputs):
            found.update(node.inputs)
    return found
