"""A pytest plugin that notes which lowering rules run, for tests/opinfo/test_every_rule.py."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.fixture(scope="session", autouse=True)
def applied_rules():
    from torch_disc.lowering.registry import Rule

    applied, apply = set(), Rule.apply

    def noting(rule, *args):
        applied.add(rule.function)
        return apply(rule, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rule, "apply", noting)
        yield applied


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The test of coverage goes last, and means something only after all the tests of rules."""
    needed = {path for folder in ("lowering", "opinfo") for path in (TESTS / folder).rglob("test_*.py")}
    partial = config.option.keyword or not needed <= {item.path for item in items}
    for item in [item for item in items if item.path.name == "test_every_rule.py"]:
        items.remove(item)
        items.append(item)
        if partial:
            item.add_marker(pytest.mark.skip(reason="needs all of tests/lowering and tests/opinfo"))
