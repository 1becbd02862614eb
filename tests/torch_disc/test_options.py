import pytest

import torch_disc
from torch_disc.options import Options


def test_a_mode_may_be_given_among_the_options():
    options = Options.parse(None, {"mode": "max-autotune", "blocking": True})
    assert (options.mode, options.blocking) == ("max-autotune", True)
    with pytest.raises(torch_disc.ConfigurationError, match="Unknown mode 'fastest'"):
        Options.parse(None, {"mode": "fastest"})


def test_any_accelerators_compiler_may_be_named(monkeypatch):
    compilers = torch_disc.get_accelerator("cpu").compilers
    monkeypatch.setitem(compilers, "beads", compilers["xla"])
    assert Options.parse(None, {"compiler": "beads"}).compiler == "beads"
    with pytest.raises(torch_disc.ConfigurationError, match="xla, iree, beads"):
        Options.parse(None, {"compiler": "bead"})
