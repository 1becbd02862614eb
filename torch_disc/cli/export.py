"""`torch-disc export`: the plain StableHLO of an exported model, for other tools."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from torch_disc.errors import ConfigurationError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("export", help="write an exported model as plain .mlir")
    parser.add_argument("file", metavar="FILE", help="a file that torch_disc.export wrote")
    parser.add_argument("-o", "--output", metavar="MLIR", help="default: standard output")
    parser.add_argument("--static", action="store_true", help="fix dynamic sizes to the example's")
    parser.add_argument(
        "--weights", metavar="FOLDER", help="keep the weights as inputs, and write their bytes there"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from torch_disc.exporting import manifest, plain
    from torch_disc.runtime.formats import archive

    if (
        arguments.output
        and os.path.exists(arguments.output)
        and os.path.samefile(arguments.output, arguments.file)
    ):
        raise ConfigurationError(f"The output would overwrite {arguments.file}. Give another name.")
    contents = manifest.read(arguments.file)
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
    return 0
