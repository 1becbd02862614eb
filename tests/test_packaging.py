"""The built package, used outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = ("torch_disc", "lowering", "runtime")

USE = """
import sys
sys.path[:0] = sys.argv[1:]  # without their .pth files, so the editable install is out of reach
import torch
x = torch.arange(4.0)
compiled = torch.compile(lambda x: x * 2 + 1, backend="disc", options={"fallback": False})
assert torch.equal(compiled(x), x * 2 + 1)
assert "jax" not in sys.modules
import torch_disc
assert torch_disc.__file__.startswith(sys.argv[1])
print(torch_disc.stats().compiles, torch_disc.stats().disk_hits)
"""


def run(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_wheel_from_a_git_url_works_alone_and_fills_the_cache(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in SOURCES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *command, cwd=source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{source.as_uri()}")

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["torch_disc"]
    assert len(list(site.rglob("*.py"))) == len(list(source.rglob("*.py")))

    no_compiler = {**os.environ, "PATH": "", "CXX": "false", "TORCH_DISC_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-S", "-c", USE, site, sysconfig.get_path("purelib")]
    first, second = (run(*command, cwd=site.parent, env=no_compiler) for _ in range(2))
    assert (first.stdout, second.stdout) == ("1 0\n", "0 1\n")
    assert first.stderr == ""


def test_import_starts_nothing():
    code = "import sys, torch_disc; print([m for m in ('torch', 'jax', 'jaxlib') if m in sys.modules])"
    assert run(sys.executable, "-c", code).stdout == "[]\n"
