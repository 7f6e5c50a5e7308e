"""Gives the address of a kernel's machine code, from memory, from the cache or by compiling it."""

import hashlib
import os
import shutil
import threading
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from prism import formats
from prism.backends.cpu.isa import InstructionSet
from prism.cache import cache_folder
from prism.errors import PrismWarning
from prism.progress import Progress, silent

_lock = threading.RLock()
_loaded: dict[str, int] = {}
_DIGEST_BYTES = hashlib.sha256().digest_size
_KEY_DIGITS, _KEPT_VERSIONS = 16, 8


class Kernels:
    """Kernels for one instruction set. Loaded code stays for the life of the process."""

    def __init__(self, isa: InstructionSet, progress: Progress = silent) -> None:
        self.isa = isa
        self.compiled = 0
        self._progress = progress

    def address(self, factory: str, *choices: Any) -> int:
        """`factory` is "module.function" in `kernels`. The choices' reprs must tell them apart."""
        description = f"{factory} {choices} {self.isa.name}"
        with _lock:
            if description not in _loaded:
                _loaded[description] = self._load(factory, choices, description)
            return _loaded[description]

    def report_done(self) -> None:
        if self.compiled:
            self._report(total=self.compiled)

    def _load(self, factory: str, choices: tuple[Any, ...], description: str) -> int:
        digest = hashlib.sha256(description.encode()).hexdigest()[:16]
        symbol = f"{factory.replace('.', '_')}_{digest}"
        path = cache_folder("kernels") / _source_key() / f"{symbol}.o"
        _mark_used(path.parent)
        code = _read(path)
        if code is None:
            self._report(total=0)
            from prism.backends.cpu.kernels.compiler import compile_kernel

            code = compile_kernel(factory, choices, self.isa, symbol)
            self.compiled += 1
            _write(path, code)
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return int(engine.get_function_address(symbol))

    def _report(self, total: int) -> None:
        self._progress("Compiling kernels for this CPU (once)", self.compiled, total)


class NoKernels(Kernels):
    """For a program that is laid out, but never run."""

    def address(self, factory: str, *choices: Any) -> int:
        return 0


def target_machine(features: tuple[str, ...] = ()) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    # Left to itself, LLVM splits a 16-bit dot product into two instructions.
    tuning = ["fast-dpwssd"] * any(feature.endswith("vnni") for feature in features)
    enabled = ",".join(f"+{feature}" for feature in (*features, *tuning))
    return target.create_target_machine("", enabled, opt=2, jit=True)


@cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())


@cache
def _source_key() -> str:
    """Covers all that machine code is made from, so that stale code never runs."""
    key = hashlib.sha256(f"{llvm.get_process_triple()} {llvmlite.__version__}".encode())
    package = Path(formats.__file__).parents[1]
    for pattern in ("backends/cpu/**/*.py", "backends/interface.py", "formats/*.py", "graph/*.py"):
        for source in sorted(package.glob(pattern)):
            key.update(source.read_bytes())
    return key.hexdigest()[:_KEY_DIGITS]


def _read(path: Path) -> bytes | None:
    """LLVM aborts on a damaged or half-written object, so each file ends with a checksum."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    _remove_old_versions(path.parents[1])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(code + hashlib.sha256(code).digest())
    except OSError as error:
        _warn_once(path.parent, error.strerror)


@cache
def _mark_used(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder)


@cache
def _remove_old_versions(parent: Path) -> None:
    """Each version of prism has a folder. Those used last stay, since installs share a cache."""
    with suppress(OSError):  # Another process may be doing the same.
        folders = sorted(parent.glob("[0-9a-f]" * _KEY_DIGITS), key=os.path.getmtime)
        for folder in folders[:-_KEPT_VERSIONS]:
            shutil.rmtree(folder, ignore_errors=True)


@cache
def _warn_once(folder: Path, reason: str) -> None:
    warnings.warn(
        f"cannot keep kernels in {folder} ({reason}), so each run will compile them again; "
        "set PRISM_CACHE to a writable folder",
        PrismWarning,
        stacklevel=2,
    )


def _forget_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_lock)
