"""The few parts of CuPy that prism calls, on the emulator, and as strict as the real ones.

Nothing runs until the stream is synchronised, so a missing wait shows. New memory holds NaN.
Even ordinary memory is read only then, as a GPU that shares the host's page tables may do.
"""

import ctypes
import mmap
import threading
import weakref
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.backends.cuda.emulator import Function

GUARD = 4096
_TYPES = {0: np.float32, 2: np.float16}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


class Gpu:
    """`module` takes the place of `cupy`. `calls` counts what was asked of it."""

    def __init__(self, memory=4 << 30, processors=4, capability=(9, 0), driver=13000):
        self.memory, self.calls = memory, Counter()
        self.allocations, self.handles = {}, set()
        self._pinned, self._streams = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
        self._current = threading.local()
        major, minor = capability
        properties = {"name": b"Emulated GPU", "multiProcessorCount": processors}
        runtime = SimpleNamespace(
            CUDARuntimeError=CUDARuntimeError,
            CUDA_R_32F=0,
            CUDA_R_16F=2,
            hostAllocMapped=2,
            memcpyHostToDevice=1,
            memcpyDefault=4,
            getDeviceProperties=lambda device: properties | {"major": major, "minor": minor},
            driverGetVersion=lambda: driver,
            memGetInfo=lambda: (self.memory - self.used, self.memory),
            malloc=self._malloc,
            free=self._free,
            memcpyAsync=self._memcpy,
            memsetAsync=self._memset,
        )
        cublas = SimpleNamespace(
            CUBLASError=type("CUBLASError", (RuntimeError,), {}),
            CUBLAS_OP_N=0,
            CUBLAS_OP_T=1,
            CUBLAS_COMPUTE_32F=68,
            CUBLAS_GEMM_DEFAULT=-1,
            create=self._create_handle,
            destroy=self.handles.remove,
            gemmEx=self._gemm,
        )
        cuda = SimpleNamespace(
            runtime=runtime,
            cublas=cublas,
            nvrtc=SimpleNamespace(getVersion=lambda: (13, 5)),
            driver=SimpleNamespace(CUDADriverError=type("CUDADriverError", (RuntimeError,), {})),
            compiler=SimpleNamespace(CompileException=type("CompileException", (Exception,), {})),
            Device=_Device,
            Stream=partial(_Stream, self),
            PinnedMemory=self._pin,
            PinnedMemoryPointer=lambda memory, offset: memory[offset:],
        )
        self.module = SimpleNamespace(cuda=cuda, RawModule=self._raw_module)

    @property
    def used(self):
        return sum(len(memory) - 2 * GUARD for memory in self.allocations.values())

    @property
    def entered(self):
        return vars(self._current).setdefault("streams", [])

    def _stream(self):
        assert self.entered, "this would run on the default stream, out of order"
        return self.entered[-1]

    def _malloc(self, size):
        self.calls["malloc"] += 1
        if self.used + size > self.memory:
            raise CUDARuntimeError(2)
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD), np.uint8)
        memory[:] = 0xFF
        self.allocations[memory.ctypes.data + GUARD] = memory
        return memory.ctypes.data + GUARD

    def _free(self, address):
        for stream in list(self._streams.values()):
            stream.drain()
        memory = self.allocations.pop(address)
        assert (memory[:GUARD] & memory[-GUARD:] == 0xFF).all(), "a kernel wrote out of bounds"

    def _pin(self, size, flags):
        memory = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        memory[:] = 0xFF
        self._pinned[memory.ctypes.data] = memory
        return memory

    def _check(self, address, size=1):
        extents = [(start, len(x) - 2 * GUARD) for start, x in self.allocations.items()]
        extents += [(start, len(x)) for start, x in self._pinned.items()]
        assert any(0 <= address - start <= length - size for start, length in extents), (
            "the device cannot reach this memory"
        )

    def _memcpy(self, target, source, size, kind, stream):
        self._check(target, size)
        stream = self._streams[stream]
        if kind == self.module.cuda.runtime.memcpyHostToDevice:
            assert stream.captured is None, "a graph would read this memory after it has gone"
        else:
            self._check(source, size)
        stream.add("memcpy", partial(ctypes.memmove, target, source, size))

    def _memset(self, address, value, size, stream):
        self._check(address, size)
        self._streams[stream].add("memset", partial(ctypes.memset, address, value, size))

    def _raw_module(self, code, options):
        return SimpleNamespace(
            get_function=lambda name: partial(self._launch, Function(code, name))
        )

    def _launch(self, function, grid, block, args, *, shared_mem):
        assert type(grid) is type(block) is tuple
        for argument in args:
            assert isinstance(argument, np.generic | np.ndarray) and argument.size == 1
            assert not argument.dtype.names, "CuPy would be slow to launch this"
            # A struct comes as plain bytes, which are a view of its fields.
            for address in filter(None, _pointers(argument.base if argument.ndim else argument)):
                self._check(address)
        values = [argument.tobytes() for argument in args]
        self._stream().add(function.name, partial(function.run, grid, block, values, shared_mem))

    def _create_handle(self):
        self.handles.add(handle := max(self.handles, default=0) + 1)
        return handle

    def _gemm(self, handle, transa, transb, m, n, k, alpha, *rest):
        a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute, _ = rest
        if self._stream().captured is not None:
            raise NotImplementedError("calling cuBLAS API during stream capture is unsupported")
        assert handle in self.handles and a_type == b_type and (c_type, compute) == (0, 68)
        left = self._columns(a, a_type, lda, *((k, m) if transa else (m, k)))
        right = self._columns(b, b_type, ldb, *((n, k) if transb else (k, n)))
        result = self._columns(c, c_type, ldc, m, n)
        alpha, beta = (ctypes.c_float.from_address(x).value for x in (alpha, beta))

        def multiply():
            x, y = left.T if transa else left, right.T if transb else right
            with np.errstate(all="ignore"):
                product = alpha * x.astype(np.float32) @ y.astype(np.float32)
            result[:] = product + beta * result if beta else product

        self._stream().add("gemm", multiply)

    def _columns(self, address, type, stride, rows, columns):
        size = np.dtype(_TYPES[type]).itemsize
        nbytes = size * (stride * (columns - 1) + rows)
        assert stride >= rows > 0 and columns > 0 and address % size == 0
        self._check(address, nbytes)
        memory = (ctypes.c_char * nbytes).from_address(address)
        return np.ndarray((rows, columns), _TYPES[type], memory, strides=(size, size * stride))


def _pointers(array):
    if array.dtype.names:
        return [x for name in array.dtype.names for x in _pointers(array[name])]
    return array.ravel().tolist() if array.dtype == np.uint64 else []


class _Device:
    id = 0

    def __enter__(self):
        return self

    def __exit__(self, *args):
        pass


class _Stream:
    def __init__(self, gpu, non_blocking):
        self._gpu, self._queue, self.captured, self.ptr = gpu, [], None, id(self)
        gpu._streams[self.ptr] = self

    def __enter__(self):
        self._gpu.entered.append(self)

    def __exit__(self, *args):
        self._gpu.entered.pop()

    def add(self, name, work):
        self._gpu.calls[name] += 1
        (self._queue if self.captured is None else self.captured).append(work)

    def drain(self):
        assert self.captured is None, "nothing may wait for a stream during its capture"
        queue, self._queue = self._queue, []
        for work in queue:
            work()

    def synchronize(self):
        self._gpu.calls["synchronize"] += 1
        self.drain()

    def begin_capture(self):
        self._gpu.calls["capture"] += 1
        self.captured = []

    def end_capture(self):
        captured, self.captured = self.captured, None

        def replay():
            for work in captured:
                work()

        return SimpleNamespace(launch=lambda: self._gpu._stream().add("graph", replay))
