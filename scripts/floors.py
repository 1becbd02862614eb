"""Prints the oldest release that pyproject.toml allows of each thing that users install, for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["iree"], *extras["s3"]]:
    floor = re.match(r"([\w-]+)>=([\d.]+)", requirement)
    if floor is None:
        raise SystemExit(f"Give {requirement!r} a floor in pyproject.toml, as NAME>=VERSION.")
    print(f"{floor[1]}=={floor[2]}")
