import pytest

import latenta
from c_api.binding import call


@pytest.fixture
def same_kernels():
    """liblatenta.so is another copy of the library, with its own choice of instruction set."""
    call("select_isa", latenta.active_isa().encode())
