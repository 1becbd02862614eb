from unittest import mock

import pytest


@pytest.fixture
def restored_rules():
    """Undo whatever the test registers."""
    from torch_disc.lowering import decompositions, registry

    with mock.patch.dict(registry.rules()), mock.patch.dict(decompositions._OWN):
        yield
