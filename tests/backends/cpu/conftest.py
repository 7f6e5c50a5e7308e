import pytest

from prism.backends.cpu import isa as instruction_sets


@pytest.fixture(params=instruction_sets.available(), ids=lambda isa: isa.name)
def isa(request, monkeypatch):
    """Runs a test on each instruction set that this CPU has."""
    monkeypatch.setenv("PRISM_ISA", request.param.name)
    return request.param
