"""A pytest plugin that notes which lowering rules run, for tests/opinfo/test_every_rule.py.

Under xdist, each worker adds a line to a file of its own after each test, and that one test reads them all.
"""

import json
import time
from pathlib import Path

import pytest

TESTS = Path(__file__).parent

_applied = set()
_shared = set()


def name_of(rule):
    """The same in every process: the first of the ops that share its function."""
    from torch_disc.lowering.tables import rules

    return min((str(op) for op, other in rules().items() if other.function is rule.function), default="")


@pytest.fixture(scope="session", autouse=True)
def noting_rules():
    from torch_disc.lowering.registry import Rule

    seen, apply = set(), Rule.apply

    def noting(rule, *args):
        if rule.function not in seen:
            seen.add(rule.function)
            _applied.add(name_of(rule))
        return apply(rule, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rule, "apply", noting)
        yield


def _own_notes(config):
    """It lies beside the other workers'. None without xdist."""
    return Path(config.option.basetemp).with_suffix(".rules") if hasattr(config, "workerinput") else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    result = yield
    if path := _own_notes(item.config):
        new = _applied - _shared
        _shared.update(new)
        with path.open("a") as notes:
            print(json.dumps(sorted(new)), file=notes)
    return result


@pytest.fixture
def unapplied(request):
    """Gives those of some names that no test has applied, once the other workers have run theirs."""

    def find(names):
        missing, own = set(names) - _applied, _own_notes(request.config)
        while own and missing:
            lines = [
                line for path in own.parent.glob("*.rules") for line in path.read_text().split("\n")[:-1]
            ]
            missing -= {name for line in lines for name in json.loads(line)}
            if len(lines) >= len(request.session.items) - 1:
                break
            time.sleep(0.5)
        return sorted(missing)

    return find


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
