from torch_disc.lowering.tables import rules


def test_the_slice_and_the_rule_tests_reach_every_rule(applied_rules):
    built_in = {
        op: rule for op, rule in rules().items() if rule.function.__module__.startswith("torch_disc.")
    }
    assert sorted(str(op) for op, rule in built_in.items() if rule.function not in applied_rules) == []
