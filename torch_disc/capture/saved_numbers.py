"""Hands the backward each symbol that its numbers are made of.

The partitioner may save `1 - s` alone, while the backward's nodes are written in terms of `s`, and no
inversion of float arithmetic is exact.
"""

from __future__ import annotations

import itertools

import sympy
import torch
from torch import fx


def save_symbols(forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    """Saved numbers are the forward's last outputs and the backward's first inputs."""
    saved = list(itertools.takewhile(lambda node: _number(node) is not None, backward.graph.nodes))
    saved = [node for node in saved if node.op == "placeholder"]
    numbers = set(map(_number, saved))
    missing = {symbol for number in numbers if number is not None for symbol in number.free_symbols} - numbers
    if not missing:
        return
    [output] = forward.graph.find_nodes(op="output")
    for node in forward.graph.nodes:
        if (symbol := _number(node)) in missing:
            missing.remove(symbol)
            output.args = (type(output.args[0])([*output.args[0], node]),)
            with backward.graph.inserting_after(saved[-1]):
                saved.append(backward.graph.placeholder(f"saved_{symbol}"))
            saved[-1].meta["val"] = node.meta["val"]
    forward.recompile()
    backward.recompile()


def _number(node: fx.Node) -> sympy.Basic | None:
    value = node.meta.get("val")
    return value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else None
