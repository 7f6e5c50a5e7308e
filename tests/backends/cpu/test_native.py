"""The machine-code cache, and what the code itself may depend on."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import prism
from prism.backends.cpu import isa as instruction_sets
from prism.backends.cpu import panels
from prism.backends.cpu.kernels.compiler import build_module
from prism.backends.cpu.native import target_machine
from prism.formats import FORMATS
from prism.graph.fusion import INT16, input_type

# Picks a row with the smallest kernel, and says whether it had to compile.
PROGRAM = """
import ctypes, sys
import numpy as np
from prism.backends.cpu import isa, native, operands
address = native.Kernels(isa.choose()).address("rows.pick")
rows, x, y = np.array([1], np.int32), np.arange(4, dtype=np.float32), np.zeros(2, np.float32)
record = operands.to_bytes(operands.Select(rows.ctypes.data, x.ctypes.data, 2, y.ctypes.data))
ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)(address)(record, 0, 0)
print(y.tolist(), "compiled" if "numba" in sys.modules else "cached")
"""
COMPILED, CACHED = "[2.0, 3.0] compiled\n", "[2.0, 3.0] cached\n"


def start(cache, prelude="", **options):
    environment = {**os.environ, "PRISM_CACHE": str(cache)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-B", "-c", prelude + PROGRAM]
    return subprocess.Popen(command, env=environment, **pipes, **options)


def output(cache, prelude="", **options):
    return start(cache, prelude, **options).communicate()[0]


def test_cold_starts_at_once_then_a_warm_one_that_never_imports_numba(tmp_path):
    for process in [start(tmp_path) for _ in range(3)]:
        assert process.communicate()[0] in (COMPILED, CACHED)
    (stored,) = (path for path in tmp_path.rglob("*") if path.is_file())
    before = stored.stat().st_mtime_ns
    assert output(tmp_path) == CACHED
    assert [path.stat().st_mtime_ns for path in stored.parent.iterdir()] == [before]


def test_a_damaged_object_is_compiled_again(tmp_path):
    assert output(tmp_path) == COMPILED
    (stored,) = tmp_path.rglob("*.o")
    whole = stored.read_bytes()
    for damaged in (b"", whole[:200], whole[:100] + bytes([whole[100] ^ 1]) + whole[101:]):
        stored.write_bytes(damaged)
        assert output(tmp_path) == COMPILED
    assert output(tmp_path) == CACHED


def test_a_change_to_any_helper_makes_old_code_stale(tmp_path):
    shutil.copytree(Path(prism.__file__).parent, tmp_path / "prism")
    assert [output(tmp_path, cwd=tmp_path) for _ in range(2)] == [COMPILED, CACHED]
    with (tmp_path / "prism/backends/cpu/kernels/maths.py").open("a") as source:
        source.write("# changed\n")
    assert output(tmp_path, cwd=tmp_path) == COMPILED


def test_with_nowhere_to_write_it_runs_with_one_warning(tmp_path):
    (tmp_path / "file").touch()
    printed, warned = start(tmp_path / "file").communicate()
    assert printed == COMPILED
    assert warned.count("set PRISM_CACHE to a writable folder") == 1


def test_with_no_home_it_runs_with_one_warning():
    homeless = "import os, pwd; os.environ.clear(); pwd.getpwuid = {}.__getitem__\n"
    printed, warned = start("", homeless).communicate()
    assert (printed, warned.count("set PRISM_CACHE to a writable folder")) == (COMPILED, 1)


def test_a_kill_in_mid_write_then_a_full_disk_leave_nothing_behind(tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))\n"
    fatal = "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    assert output(tmp_path, full + fatal) == ""
    (stored,) = tmp_path.glob("kernels/*/*")
    assert stored.stat().st_size == 99
    printed, warned = start(tmp_path, full).communicate()
    assert (printed, warned.count("File too large")) == (COMPILED, 1)
    assert [output(tmp_path) for _ in range(2)] == [COMPILED, CACHED]
    assert list(tmp_path.glob("kernels/*/*")) == [stored]


def test_only_the_versions_that_were_used_last_are_kept(tmp_path):
    folders = [tmp_path / "kernels" / name for name in ("mine", *(f"{n:016}" for n in range(10)))]
    for age, folder in enumerate(folders):
        folder.mkdir(parents=True)
        os.utime(folder, (age, age))
    assert output(tmp_path) == COMPILED
    assert [folder for folder in folders if not folder.exists()] == folders[1:3]

    current = next(tmp_path.rglob("*.o")).parent
    os.utime(current, (0, 0))
    assert output(tmp_path) == CACHED
    assert current.stat().st_mtime > folders[-1].stat().st_mtime


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    lacking = set(instruction_sets.INSTRUCTION_SETS) - set(instruction_sets.available())
    for name in ("sse9", *(isa.name for isa in lacking)):
        monkeypatch.setenv("PRISM_ISA", name)
        with pytest.raises(prism.PrismError, match=f"'{name}', but this CPU runs only .*portable"):
            instruction_sets.choose()


def test_code_calls_no_library_and_keeps_to_its_instruction_set(isa):
    names = (
        "attention.attend pages.remember epilogue.finish matmul.lookup matmul.multiply "
        "matmul.pack pool.follow pool.lead rows.rope rows.row_op experts.choose "
        "experts.group experts.mix experts.weigh recurrence.convolve recurrence.recur"
    )
    kernels = [(name, ()) for name in names.split()]
    for type in map(FORMATS.get, ("F16", "BF16", "F8_E4M3", "Q5_0", "IQ4_NL", "PTQ1_0")):
        packed = panels.packed(type, isa.unsigned_bytes)
        kernels += [("packing.pack", (type,)), ("packing.widen", (packed,))]
        kernels.append(("tiles.multiply", (packed, input_type(type), True)))
    kernels.append(("packing.pack_shorts", (FORMATS["F16"],)))
    kernels.append(("tiles.multiply", (panels.SHORTS, INT16, False)))
    machine = target_machine(isa.features)
    registers = {16: "", 8: "zmm", 4: "[yz]mm"}[isa.lanes]
    for name, choices in kernels:
        module = build_module(name, choices, isa, "kernel", machine)
        assert not re.search(r"\bf(add|mul) .*double", str(module)), name
        assembly = machine.emit_assembly(module)
        assert not (registers and re.search(f"%{registers}", assembly)), name
        if isa.name.endswith("vnni") and name in ("tiles.multiply", "attention.attend"):
            assert "pmaddwd" not in assembly, name
        defined = set(re.findall(r"^(\S+):", assembly, re.MULTILINE))
        named = re.findall(r"(?:\$|:abs_g0_nc:|\bbl\s+|\bcallq\s+)([A-Za-z_][\w.]*)", assembly)
        assert set(named) <= defined, name
