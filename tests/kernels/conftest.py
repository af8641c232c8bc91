import pytest

from genloop.runtime.library import choose_library, instruction_sets


@pytest.fixture(params=instruction_sets())
def library(request, monkeypatch):
    """Each build of the kernels that this processor runs. The portable one has the AVX-512 build's layouts."""
    monkeypatch.setenv("GENLOOP_ISA", request.param)
    return choose_library("native")
