"""What the header of an exported model says. These fields are the stored format: see docs/export.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from torch_disc.exporting import trees
from torch_disc.exporting.formulas import evaluate
from torch_disc.runtime.formats import archive
from torch_disc.runtime.formats.container import FormatError
from torch_disc.runtime.formats.encoding import from_json

KIND = "model"
ROLES = ("argument", "weight", "seed", "symbol")


@dataclass(frozen=True)
class Array:
    """A row-major tensor in the module's signature."""

    dtype: torch.dtype
    shape: tuple[str, ...]  # formulas

    def sizes(self, symbols: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(evaluate(size, symbols) for size in self.shape)


@dataclass(frozen=True)
class Input(Array):
    role: str
    name: str
    index: int = 0  # of a leaf of the call's arguments, of a weight's block, or of a symbol


@dataclass(frozen=True)
class Output(Array):
    updates: int | None = None  # the input that takes this value after the call


@dataclass(frozen=True)
class Symbol:
    """A dynamic size. `scale * it + shift` is an argument leaf's size along `axis`, or else its value."""

    name: str
    low: int | None
    high: int | None
    example: int
    leaf: int
    axis: int | None
    scale: int
    shift: int

    def place(self, path: str) -> str:
        """Where the caller's number is, given the leaf's path."""
        return path if self.axis is None else f"{path}.shape[{self.axis}]"

    def describe(self, path: str) -> str:
        text = f"({self.place(path)} - {self.shift})" if self.shift else self.place(path)
        return text if self.scale == 1 else f"({text} // {self.scale})"


@dataclass(frozen=True)
class Failure:
    """What to raise when the module's last output has this failure's 1-based number."""

    exception: str
    message: str
    where: str


@dataclass(frozen=True)
class Executable:
    """Machine code for the example's sizes."""

    block: int
    target: dict  # only ever compared, so that its fields may change


@dataclass(frozen=True)
class Manifest:
    producer: str
    device: str
    module: int  # the block that holds the portable StableHLO
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    failures: tuple[Failure, ...]
    symbols: tuple[Symbol, ...]
    conditions: tuple[str, ...]  # formulas that must be true
    positional: tuple[str, ...]  # the names of the arguments that may be given by position
    arguments: dict  # a tree for each name: see `trees`
    result: dict  # a tree
    executables: tuple[Executable, ...] = ()

    @property
    def example(self) -> dict[str, int]:
        return {symbol.name: symbol.example for symbol in self.symbols}


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    module: bytes
    weights: Mapping[int, torch.Tensor]  # by block
    binaries: Sequence[bytes]  # one for each of the manifest's executables


def _check_references(manifest: Manifest) -> None:
    """So that no call meets a part that is missing."""
    leaves = [leaf for tree in manifest.arguments.values() for leaf in trees.leaves(tree)]
    results = list(trees.leaves(manifest.result))
    arguments = [entry for entry in manifest.inputs if entry.role == "argument"]
    shapes = {entry.index: entry.shape for entry in arguments}
    sound = {
        "roles": all(entry.role in ROLES for entry in manifest.inputs),
        "arguments": [entry.index for entry in arguments]
        == [i for i, leaf in enumerate(leaves) if leaf["kind"] == "tensor"],
        "symbols": all(
            s.scale > 0
            and (leaves[s.leaf]["kind"] == "number" if s.axis is None else 0 <= s.axis < len(shapes[s.leaf]))
            for s in manifest.symbols
        )
        and all(0 <= x.index < len(manifest.symbols) for x in manifest.inputs if x.role == "symbol"),
        "updates": all(x.updates in (None, *range(len(manifest.inputs))) for x in manifest.outputs),
        "results": all(x["index"] in range(len(manifest.outputs)) for x in results if x["kind"] == "tensor"),
    }
    if faulty := [part for part, is_sound in sound.items() if not is_sound]:
        raise FormatError(f"its header has bad {' and '.join(faulty)}")


def read(path: archive.StrPath) -> Contents:
    with archive.reading(path, KIND) as (content, blocks):
        manifest = from_json(Manifest, content)
        _check_references(manifest)
        weights = {
            entry.index: archive.to_tensor(blocks[entry.index], entry.dtype, entry.sizes({}))
            for entry in manifest.inputs
            if entry.role == "weight"
        }
        binaries = [archive.to_bytes(blocks[entry.block]) for entry in manifest.executables]
        return Contents(manifest, archive.to_bytes(blocks[manifest.module]), weights, binaries)
