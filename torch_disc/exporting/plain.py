"""An exported model as MLIR text that needs nothing of ours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from torch_disc.exporting import programs
from torch_disc.exporting.contents import Contents
from torch_disc.exporting.manifest import Manifest
from torch_disc.lowering import portable

_ROLES = {
    "argument": "the argument {}",
    "weight": "the weight {}",
    "seed": "random bits, new for each call",
    "symbol": "the value of the size {}",
}


def convert(contents: Contents, static: bool, inline: bool) -> tuple[str, dict[int, torch.Tensor]]:
    """The text, and the weights that are still its inputs, by position. Those that change always are."""
    manifest, module = contents.manifest, contents.bytes(contents.manifest.module)
    if static:
        module = programs.serialize(
            programs.specialize(manifest, module, manifest.example, torch.device("cpu")).stablehlo
        )
    by_block = contents.weights()
    weights = {i: by_block[x.index] for i, x in enumerate(manifest.inputs) if x.role == "weight"}
    changing = {output.updates for output in manifest.outputs}
    constants = {i: _bits(weight) for i, weight in weights.items() if inline and i not in changing}
    unused = {i for i, x in enumerate(manifest.inputs) if static and x.role == "symbol"}
    kept = [i for i in range(len(manifest.inputs)) if i not in constants and i not in unused]
    legend = "".join(f"// {ascii(line)[1:-1]}\n" for line in _legend(manifest, kept))
    text = legend + portable.standalone(module, constants, unused)
    return text, {number: weights[i] for number, i in enumerate(kept) if i in weights}


def _bits(weight: torch.Tensor) -> np.ndarray:
    return (weight.view(torch.uint16) if weight.dtype == torch.bfloat16 else weight).numpy()


def _legend(manifest: Manifest, kept: Sequence[int]) -> Iterator[str]:
    for number, position in enumerate(kept):
        entry = manifest.inputs[position]
        yield f"%arg{number}: {_ROLES[entry.role].format(entry.name)}"
    for number, output in enumerate(manifest.outputs):
        updated = None if output.updates is None else kept.index(output.updates)
        yield f"result {number}: " + ("a returned tensor" if updated is None else f"the new %arg{updated}")
    if manifest.failures:
        yield f"result {len(manifest.outputs)}: 0, or the number of the check that failed"
    for number, failure in enumerate(manifest.failures, start=1):
        yield f"  check {number}: {failure.message} ({failure.where})"
