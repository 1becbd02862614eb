from rule_coverage import name_of

from torch_disc.lowering.tables import rules
from torch_disc.runtime.accelerators.cpu import XLA_TRAITS


def test_the_slice_and_the_rule_tests_reach_every_rule(unapplied):
    built_in = [rule for rule in rules().values() if rule.function.__module__.startswith("torch_disc.")]
    if "overwrites_inputs" not in XLA_TRAITS:  # this jaxlib never writes rows in place
        built_in = [rule for rule in built_in if not rule.function.__module__.endswith(".undoable_writes")]
    assert unapplied(map(name_of, built_in)) == []
