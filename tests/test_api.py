"""docs/api.md is made from the docstrings of the public names. Run this file to write it again."""

import enum
import inspect
from pathlib import Path

import torch_disc
from torch_disc import hlo, vendor

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
HEAD = """# API reference

Compiling needs none of these names: [usage](usage.md) has the options. Whatever is not listed here is
private. This page is made from the docstrings, by `python -P tests/test_api.py`."""


def public():
    return {name: getattr(torch_disc, name) for name in sorted(torch_disc.__all__, key=str.lower)}


def signature(function):
    """Names and defaults. The annotations name private types."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def summary(value):
    return " ".join(inspect.cleandoc(value.__doc__ or "").partition("\n\n")[0].split())


def entry(name, value):
    is_plain_class = inspect.isclass(value) and issubclass(value, BaseException | enum.Enum)
    call = f"class {name}({', '.join(base.__name__ for base in value.__bases__)})" if is_plain_class else None
    parts = [
        f"### `{name}`",
        f"```text\n{call or name + signature(value)}\n```",
        inspect.cleandoc(value.__doc__),
    ]
    if isinstance(value, enum.EnumType):
        parts.append("Members: " + ", ".join(f"`{member.name}`" for member in value) + ".")
    elif inspect.isclass(value):
        methods = {key: f for key, f in vars(value).items() if inspect.isfunction(f) and key[0] != "_"}
        parts.append("\n".join(f"- `{key}{signature(f)}` {summary(f)}".strip() for key, f in methods.items()))
    return "\n\n".join(filter(None, parts))


def listing(module):
    members = ((name, getattr(module, name)) for name in module.__all__)
    rows = (
        f"- `{name}{'' if inspect.isclass(x) else signature(x)}` {summary(x)}".strip() for name, x in members
    )
    return "\n\n".join([f"## `{module.__name__}`", summary(module), "\n".join(rows)])


def page():
    functions = [entry(*item) for item in public().items() if not inspect.isclass(item[1])]
    classes = [entry(*item) for item in public().items() if inspect.isclass(item[1])]
    sections = [HEAD, "## Functions", *functions, "## Classes", *classes, listing(hlo), listing(vendor)]
    return "\n\n".join(sections) + "\n"


def test_every_public_name_has_a_docstring():
    assert [name for name, value in public().items() if not value.__doc__] == []


def test_the_reference_is_up_to_date():
    assert PAGE.read_text() == page(), "Run `python -P tests/test_api.py`."


if __name__ == "__main__":
    PAGE.write_text(page())
