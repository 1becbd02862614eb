"""Imports go one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LEAVES = (
    "torch_disc.errors",
    "torch_disc.specs",
    "torch_disc.counters",
    "torch_disc.settings",
    "torch_disc.traits",
    "torch_disc.torch_private",
)


def imports(folder):
    """Each file with each module or name that it imports, at any depth."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("layer", ["lowering", "runtime"])
def test_lower_layers_import_only_themselves_and_the_leaves(layer):
    allowed = (f"torch_disc.{layer}", *LEAVES)
    assert [
        (p, name) for p, name in imports(layer) if within(name, "torch_disc") and not within(name, *allowed)
    ] == []


def test_leaves_import_only_each_other():
    own = [
        (p, name)
        for p, name in imports("torch_disc")
        if f"torch_disc.{p.stem}" in LEAVES and p.parent.name == "torch_disc"
    ]
    assert own and [(p, n) for p, n in own if within(n, "torch_disc") and not within(n, *LEAVES)] == []


def test_runtime_knows_no_fx():
    assert [
        (p, name) for p, name in imports("runtime") if within(name, "torch.fx", "torch._dynamo", "sympy")
    ] == []


def test_one_module_calls_jaxlib():
    callers = {
        path.relative_to(ROOT).as_posix()
        for folder in ("torch_disc", "lowering", "runtime")
        for path, name in imports(folder)
        if within(name, "jax", "jaxlib")
        and not within(name, "jaxlib.version")
        and not (folder == "lowering" and within(name, "jaxlib.mlir"))
    }
    assert callers == {"runtime/xla/pjrt.py", "runtime/xla/destinations.py"}
