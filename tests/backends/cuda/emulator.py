"""Builds the kernels' own sources with the host's C++ compiler, and runs them."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from prism.cache import cache_folder

COMPILER = shutil.which("c++")
_FOLDER = Path(__file__).parent
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", "-w"]
# A GPU faults on these, so the emulator must too.
_CHECKS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]


def _build(source, *flags):
    shim = _FOLDER / "shim.h"
    key = hashlib.sha256(f"{source} {shim.read_text()} {_FLAGS} {flags}".encode()).hexdigest()[:20]
    path = cache_folder("emulated") / f"{key}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        command = [COMPILER, *_FLAGS, f"-I{_FOLDER}", "-o", partial, "-xc++", "-", "-xnone", *flags]
        built = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        assert not built.returncode, built.stderr
        partial.replace(path)
    return str(path)


@cache
def _threads():
    path = _build((_FOLDER / "threads.cpp").read_text(), "-O2", "-fno-semantic-interposition")
    launch = ctypes.PyDLL(path).launch  # It keeps the GIL, since the emulator's state is global.
    launch.restype = ctypes.c_char_p
    return path, launch


@cache
def _library(source):
    kernels = re.findall(r"^KERNEL\((.+?)\) (\w+)", source, re.M)
    exports = "".join(f"EXPORT({name}, {threads})\n" for threads, name in kernels)
    text = f'#include "shim.h"\n{source}\n{exports}'
    # Without the last flag, a kernel could be mistaken for a function of the C library.
    return ctypes.CDLL(_build(text, "-Og", *_CHECKS, _threads()[0], "-Wl,-Bsymbolic"))


class Function:
    def __init__(self, source, name):
        self._source, self.name = source, name

    def run(self, grid, block, arguments, shared):
        """`arguments` are the bytes of each."""
        (x, y, z), (threads,) = (*grid, 1, 1)[:3], block
        assert min(x, y, z) > 0 and max(y, z) < 65536, grid
        library = _library(self._source)
        assert 0 < threads <= getattr(library, f"threads_{self.name}")() and threads % 32 == 0
        sizes = getattr(library, f"sizes_{self.name}")
        sizes.restype = ctypes.POINTER(ctypes.c_int)
        assert sizes()[: len(arguments) + 1] == [*map(len, arguments), 0], self.name
        pointers = (ctypes.c_char_p * len(arguments))(*arguments)
        entry = getattr(library, f"run_{self.name}")
        failure = _threads()[1](entry, pointers, x, y, z, threads, shared)
        assert not failure, f"{self.name}: {failure.decode()}"
