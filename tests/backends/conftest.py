import os
import sys

import pytest

from prism.backends.cpu import isa as instruction_sets
from tests.backends import harness
from tests.backends.cuda import emulator, stand_in

ISAS = {isa.name: isa for isa in instruction_sets.available()}


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    """Runs a test on each instruction set that this CPU has."""
    monkeypatch.setenv("PRISM_ISA", request.param)
    return ISAS[request.param]


@pytest.fixture(params=[*ISAS, "cuda"])
def backend(request, monkeypatch):
    """Runs a test on each instruction set, and on the GPU."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
        monkeypatch.setattr(harness, "on_gpu", True)
    else:
        monkeypatch.setenv("PRISM_ISA", request.param)


@pytest.fixture
def gpu(request):
    """The emulated GPU, unless scripts/test-gpu asks for the real one."""
    if not os.environ.get("PRISM_TEST_GPU"):
        request.getfixturevalue("emulated")


@pytest.fixture
def emulated(monkeypatch):
    if os.environ.get("PRISM_TEST_GPU"):
        pytest.skip("this test looks inside the emulator")
    if not emulator.COMPILER:
        pytest.skip("there is no C++ compiler")
    gpu = stand_in.Gpu()
    monkeypatch.setitem(sys.modules, "cupy", gpu.module)
    return gpu
