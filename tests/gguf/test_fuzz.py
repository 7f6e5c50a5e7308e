"""A short run of the fuzzer. Its module says how to make a longer one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from prism.architectures.families import FAMILIES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")


def test_a_damaged_model_runs_or_is_refused():
    command = [sys.executable, "-m", "tests.gguf.fuzz", "0", "250"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout[-200:] + result.stderr
    outcomes = re.findall(r"^\d+ .*?: (ran|refused)", result.stdout, re.MULTILINE)
    assert len(outcomes) == 250
    assert outcomes.count("ran") > 40 < outcomes.count("refused")


def test_it_starts_from_every_family():
    from tests.gguf.fuzz import BUILDERS

    families = {build()[0]["general.architecture"] for build in BUILDERS.values()}
    assert families == set(FAMILIES)
