"""`torch-disc export`: a .pt2 file as one of ours, and either as plain StableHLO for other tools."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_disc.errors import ConfigurationError

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from torch_disc.exporting.contents import Contents

ZIP_MAGIC = b"PK\x03\x04"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("export", help="write a .pt2 as a .disc, or either as plain .mlir")
    parser.add_argument("file", metavar="FILE", help="what torch_disc.export or torch.export.save wrote")
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUTPUT",
        help="a model if it ends in .disc, else MLIR (default: standard output)",
    )
    parser.add_argument("--static", action="store_true", help="fix dynamic sizes to the example's")
    parser.add_argument(
        "--weights", metavar="FOLDER", help="keep the weights as inputs, and write their bytes there"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from torch_disc.exporting import contents

    output = arguments.output
    if output and os.path.exists(output) and os.path.samefile(output, arguments.file):
        raise ConfigurationError(f"The output would overwrite {arguments.file}. Give another name.")
    with open(arguments.file, "rb") as file:
        is_program = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    wants_model = output is not None and output.lower().endswith(".disc")
    if wants_model and (arguments.static or arguments.weights is not None or not is_program):
        raise ConfigurationError(
            "A .disc is made from a .pt2, without --static or --weights. For MLIR, give another output name."
        )
    if not is_program:
        _write_mlir(contents.read(arguments.file), arguments)
        return 0

    from torch_disc.exporting import exporter, tracing
    from torch_disc.exporting.model import Model

    program = _read_program(arguments.file)
    if wants_model:
        exporter.export(program, output)
    else:
        model = Model(tracing.adopt(program))
        _write_mlir(exporter.portable_contents(model, model.whole_graph()), arguments)
    return 0


def _read_program(path: str) -> ExportedProgram:
    import torch

    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:  # its reader raises whatever it meets
        raise ConfigurationError(
            f"torch.export.load cannot read {path}: {error}\n"
            "If it needs a library's classes or ops, import that library in Python, and call "
            "torch_disc.export(torch.export.load(FILE), OUTPUT)."
        ) from error


def _write_mlir(contents: Contents, arguments: argparse.Namespace) -> None:
    from torch_disc.exporting import plain
    from torch_disc.runtime.formats import archive

    text, weights = plain.convert(contents, static=arguments.static, inline=arguments.weights is None)
    if arguments.weights is not None:
        Path(arguments.weights).mkdir(parents=True, exist_ok=True)
        for number, weight in weights.items():
            with archive.replacing(Path(arguments.weights, f"arg{number}.bin")) as file:
                file.write(archive.to_block(weight).numpy().data)
    if arguments.output is None:
        print(text, end="")
    else:
        with archive.replacing(arguments.output) as file:
            file.write(text.encode())
