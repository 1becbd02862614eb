"""Checks a call of a loaded model against what it was exported for, and reads the dynamic sizes from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_disc.exporting import trees
from torch_disc.exporting.formulas import evaluate, spell_out
from torch_disc.exporting.manifest import Manifest, Symbol
from torch_disc.exporting.trees import InputError, Tree


class Leaf(NamedTuple):
    value: Any
    tree: Tree
    path: str


def bind(manifest: Manifest, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Leaf]:
    given = {**dict(zip(manifest.positional, args, strict=False)), **kwargs}
    if len(given) != len(args) + len(kwargs) or given.keys() != manifest.arguments.keys():
        raise InputError(
            f"The model was exported with the arguments ({', '.join(manifest.arguments)}), but was given "
            f"{len(args)} by position and {list(kwargs) or 'none'} by name."
        )
    return [
        Leaf(*leaf)
        for name, tree in manifest.arguments.items()
        for leaf in trees.flatten(tree, given[name], name)
    ]


def type_of(leaf: Leaf) -> Any:
    """All that `measure` reads of a leaf."""
    x = leaf.value
    if leaf.tree["kind"] == "number":
        if type(x) is not int:
            raise InputError(f"{leaf.path} is a {type(x).__name__}, but the model takes an int.")
        return x
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested:
        raise InputError(f"{leaf.path} is a {type(x).__name__}, but the model takes a dense tensor.")
    return x.dtype, x.shape, x.device


def measure(manifest: Manifest, leaves: Sequence[Leaf], device: torch.device) -> dict[str, int]:
    """The value of each symbol. The executable would misread any input that this does not let through."""
    names = {symbol.name: symbol.describe(leaves[symbol.leaf].path) for symbol in manifest.symbols}
    tensors = [(entry, leaves[entry.index]) for entry in manifest.inputs if entry.role == "argument"]

    def wrong_shape(leaf: Leaf, shape: Sequence[str]) -> InputError:
        wanted = ", ".join(spell_out(size, names) for size in shape)
        return InputError(
            f"{leaf.path} has the shape {list(leaf.value.shape)}, but the model takes [{wanted}]."
        )

    for entry, leaf in tensors:
        x = leaf.value
        if x.dtype != entry.dtype:
            raise InputError(f"{leaf.path} has the dtype {x.dtype}, but the model takes {entry.dtype}.")
        if x.device != device:
            raise InputError(f"{leaf.path} is on {x.device}, but the model was loaded on {device}.")
        if x.dim() != len(entry.shape):
            raise wrong_shape(leaf, entry.shape)

    symbols = {symbol.name: _read(symbol, leaves[symbol.leaf]) for symbol in manifest.symbols}
    for entry, leaf in tensors:
        if leaf.value.shape != entry.sizes(symbols):
            raise wrong_shape(leaf, entry.shape)
    for x, tree, path in leaves:
        if tree["kind"] == "number" and x != evaluate(tree["formula"], symbols):
            raise InputError(f"{path} is {x}, but the model takes {spell_out(tree['formula'], names)}.")
    for condition in manifest.conditions:
        if not evaluate(condition, symbols):
            sizes = ", ".join(f"{names[name]} is {value}" for name, value in symbols.items())
            raise InputError(f"The model needs {spell_out(condition, names)}, but {sizes}.")
    return symbols


def _read(symbol: Symbol, leaf: Leaf) -> int:
    size = leaf.value if symbol.axis is None else leaf.value.shape[symbol.axis]
    value, rest = divmod(size - symbol.shift, symbol.scale)
    if rest:
        allowed = f"a multiple of {symbol.scale}" + (f" plus {symbol.shift}" if symbol.shift else "")
    elif symbol.low is not None and value < symbol.low:
        allowed = f"at least {symbol.low * symbol.scale + symbol.shift}"
    elif symbol.high is not None and value > symbol.high:
        allowed = f"at most {symbol.high * symbol.scale + symbol.shift}"
    else:
        return value
    raise InputError(f"{symbol.place(leaf.path)} is {size}, but the model was exported for {allowed}.")
