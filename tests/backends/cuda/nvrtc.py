"""NVIDIA's run-time compiler, straight from its wheel. It needs neither CuPy nor a driver."""

import ctypes
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from prism.backends.cuda.device import OPTIONS

_wheels = find_spec("nvidia")
_folders = _wheels.submodule_search_locations if _wheels else []
LIBRARY = next((x for folder in _folders for x in Path(folder).glob("*/lib/libnvrtc.so.*")), None)


class Usage(NamedTuple):
    registers: int
    local_bytes: int
    """Of spilled registers, and of arrays that could not stay in registers."""


@cache
def _library():
    for builtins in LIBRARY.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)
    return ctypes.CDLL(LIBRARY)


def compile_for(architecture, source):
    """What each kernel uses. A warning is an error."""
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    assert not nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"k.cu", 0, None, None
    )
    from_cupy = "-ftz=true", "--device-as-default-execution-space", f"-arch={architecture}"
    # Warning 177 is of constants that a variant does not use.
    options = [*OPTIONS, *from_cupy, "-Xptxas=-v", "-diag-suppress=177"]
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    failed = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, buffer := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    log = buffer.value.decode()
    assert not failed and "warning" not in log, log
    pattern = r"entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers"
    return {
        name: Usage(int(used), int(stack)) for name, stack, used in re.findall(pattern, log, re.S)
    }
