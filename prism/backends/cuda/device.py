"""Every call to CuPy. Memory is plain addresses, and all work goes to one stream, in order."""

from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from prism.backends.cuda.sources import Kernel
from prism.errors import PrismError
from prism.formats.fields import Bytes

OPTIONS = ("--std=c++17",)
_OLDEST = 75
_OUT_OF_MEMORY = 2
_INSTALL = (
    'install prism with pip install ".[cuda13]", or with ".[cuda12]" if nvidia-smi shows a CUDA '
    "version below 13"
)
_UNWRITABLE = "CuPy cannot keep its kernels: set CUPY_CACHE_DIR to a writable folder"
_ONE_AND_ZERO = np.array([1, 0], np.float32)


class OutOfDeviceMemory(PrismError):
    """The GPU refused an allocation."""


class Matrix(NamedTuple):
    """Rows on the device, `stride` values apart."""

    address: int
    rows: int
    stride: int


class Device:
    """The current GPU. Any thread may use it, one at a time, inside a `with` block."""

    def __init__(self) -> None:
        try:
            import cupy
        except ImportError as error:
            raise PrismError(f"GPU layers need an NVIDIA GPU and CuPy: {_INSTALL}") from error
        except OSError as error:
            raise PrismError(f"{_UNWRITABLE} ({error})") from error
        self._cupy, self._runtime = cupy, cupy.cuda.runtime
        try:
            self._device = cupy.cuda.Device()
            properties = self._runtime.getDeviceProperties(self._device.id)
        except self._runtime.CUDARuntimeError as error:
            raise PrismError(
                f"GPU layers need an NVIDIA GPU and its driver, and none answers ({error}). "
                f"Check that nvidia-smi works, and {_INSTALL}"
            ) from error
        self.name: str = properties["name"].decode()
        self.processors: int = properties["multiProcessorCount"]
        if 10 * properties["major"] + properties["minor"] < _OLDEST:
            raise PrismError(f"the {self.name} is too old: prism needs a Turing GPU or later")
        try:
            self._cublas, (libraries, _) = cupy.cuda.cublas, cupy.cuda.nvrtc.getVersion()
        except (ImportError, RuntimeError) as error:
            raise PrismError(f"GPU layers need cuBLAS and NVRTC ({error}): {_INSTALL}") from error
        # Whichever CUDA it was built for, CuPy takes the newest libraries that it finds.
        if libraries > (driver := self._runtime.driverGetVersion() // 1000):
            raise PrismError(
                f"CuPy found the libraries of CUDA {libraries}, perhaps another package's, but the "
                f'driver is for CUDA {driver}. Update it, or pip install ".[cuda{driver}]" in a '
                "new virtual environment"
            )
        self._failures = (
            self._runtime.CUDARuntimeError,
            cupy.cuda.driver.CUDADriverError,
            cupy.cuda.compiler.CompileException,
            self._cublas.CUBLASError,
        )
        self._allocated: set[int] = set()
        self._uploading: list[NDArray[Any]] = []
        self._functions: dict[Kernel, Any] = {}
        try:
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self._handle = self._cublas.create()
        except self._failures as error:
            raise PrismError(f"the {self.name} cannot start; is it full? ({error})") from error

    def __enter__(self) -> Self:
        """The current device and stream belong to a thread."""
        self._device.__enter__()
        self._stream.__enter__()
        return self

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._stream.__exit__()
        self._device.__exit__()
        if isinstance(error, self._failures):
            raise PrismError(f"the {self.name} failed: {error}") from error

    def free_bytes(self) -> int:
        return int(self._runtime.memGetInfo()[0])

    def allocate(self, nbytes: int) -> int:
        try:
            address: int = self._runtime.malloc(nbytes)
        except self._runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise OutOfDeviceMemory(
                f"the {self.name} is out of memory; another program may have taken some. "
                "Put fewer layers on it"
            ) from error
        self._allocated.add(address)
        return address

    def free(self, address: int) -> None:
        self._allocated.remove(address)
        self._runtime.free(address)

    def pinned(self, nbytes: int) -> Bytes:
        """Host memory that kernels and captured copies can reach, at the same address."""
        cuda = self._cupy.cuda
        memory = cuda.PinnedMemory(max(nbytes, 1), self._runtime.hostAllocMapped)
        return np.frombuffer(cuda.PinnedMemoryPointer(memory, 0), np.uint8, nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Between any two of the device's and pinned memory."""
        self._runtime.memcpyAsync(
            target, source, nbytes, self._runtime.memcpyDefault, self._stream.ptr
        )

    def upload(self, target: int, array: NDArray[Any]) -> None:
        """A GPU that can read ordinary memory may do so at any time until the next wait."""
        array, kind = np.ascontiguousarray(array), self._runtime.memcpyHostToDevice
        self._uploading.append(array)
        self._runtime.memcpyAsync(target, array.ctypes.data, array.nbytes, kind, self._stream.ptr)

    def clear(self, address: int, nbytes: int) -> None:
        self._runtime.memsetAsync(address, 0, nbytes, self._stream.ptr)

    def compile(self, kernel: Kernel) -> None:
        """CuPy keeps the machine code, in memory and on disk."""
        try:
            module = self._cupy.RawModule(code=kernel.source, options=OPTIONS)
            self._functions[kernel] = module.get_function(kernel.name)
        except RuntimeError as error:
            raise PrismError(f"kernels cannot be compiled ({error}): {_INSTALL}") from error
        except OSError as error:
            raise PrismError(f"{_UNWRITABLE} ({error})") from error

    def launch(
        self, kernel: Kernel, grid: tuple[int, ...], threads: int, arguments: Any, shared: int
    ) -> None:
        self._functions[kernel](grid, (threads,), arguments, shared_mem=shared)

    def multiply(self, x: Matrix, weight: Matrix, width: int, halves: bool, result: Matrix) -> None:
        """result = x @ weight.T, summed in float32. To cuBLAS, each of our rows is a column."""
        blas, single = self._cublas, self._runtime.CUDA_R_32F
        type, one = self._runtime.CUDA_R_16F if halves else single, _ONE_AND_ZERO.ctypes.data
        blas.gemmEx(
            *(self._handle, blas.CUBLAS_OP_T, blas.CUBLAS_OP_N, weight.rows, x.rows, width),
            *(one, weight.address, type, weight.stride, x.address, type, x.stride),
            *(one + 4, result.address, single, result.stride),
            *(blas.CUBLAS_COMPUTE_32F, blas.CUBLAS_GEMM_DEFAULT),
        )

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records launches and pinned copies, to replay as one. CuPy refuses to record cuBLAS."""
        self._stream.begin_capture()
        try:
            work()
        finally:
            graph = self._stream.end_capture()
        replay: Callable[[], None] = graph.launch
        return replay

    def synchronize(self) -> None:
        self._stream.synchronize()
        self._uploading.clear()

    def close(self) -> None:
        """A device that has failed can free nothing until the process ends."""
        if self._handle:
            with suppress(PrismError, *self._failures), self:
                handle, self._handle = self._handle, 0
                self.synchronize()
                self._cublas.destroy(handle)
                for address in list(self._allocated):
                    self.free(address)
