from contextlib import closing

import pytest

from tests.internode.namespaces import CannotMakeHosts, TwoHosts


@pytest.fixture
def hosts():
    try:
        made = TwoHosts()
    except CannotMakeHosts as reason:
        pytest.skip(f"network and process namespaces cannot be made here: {reason}")
    with closing(made):
        yield made
