"""Threads that run tables of instructions, in one native call and without the GIL."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from prism.backends.cpu.memory import allocate, round_up
from prism.backends.cpu.native import Kernels
from prism.backends.cpu.operands import SHARED, Instruction, Worker, to_bytes

_NewLock = ctypes.PYFUNCTYPE(ctypes.c_void_p)
_UseLock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_FreeLock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class Records:
    """Keeps the bytes that kernels are pointed to alive, and in one place."""

    def __init__(self) -> None:
        self._kept: list[bytes] = []

    def add(self, record: tuple[Any, ...]) -> int:
        self._kept.append(to_bytes(record))
        return _address(ctypes.c_char_p(self._kept[-1]))


class Pool:
    """The caller of `run` is the first worker. The others spin briefly after a step, then sleep."""

    def __init__(self, kernels: Kernels, threads: int, scratch_bytes: int, length: int) -> None:
        """`length` is the most instructions in a table."""
        integer = ctypes.c_int64
        self._lead = ctypes.CFUNCTYPE(None, integer, integer)(kernels.address("pool.lead"))
        follow = ctypes.CFUNCTYPE(None, integer)(kernels.address("pool.follow"))

        scratch_bytes, cursor_stride = round_up(scratch_bytes, 4096), round_up(8 * length + 8, 128)
        self._scratch = allocate(threads * scratch_bytes)
        self._cells = allocate(SHARED.size + threads * (128 + cursor_stride)).view(np.int64)
        self._clocks = allocate(threads * cursor_stride).view(np.int64)
        self.clock = self._clocks[: length + 1]
        shared = self._cells.ctypes.data
        self._workers = [
            Worker(
                number=number,
                threads=threads,
                shared=shared,
                scratch=self._scratch.ctypes.data + number * scratch_bytes,
                cursors=shared + SHARED.size + 128 * threads,
                cursor_stride=cursor_stride,
                clock=self._clocks.ctypes.data + number * cursor_stride,
                lock=_held_lock(),
                sleeping=shared + SHARED.size + 128 * number,
                acquire=_address(ctypes.pythonapi.PyThread_acquire_lock_timed),
                release=_address(ctypes.pythonapi.PyThread_release_lock),
            )
            for number in range(threads)
        ]
        self._records = Records()
        self._address = self._records.add(tuple(self._workers))

        def work(worker: Worker) -> None:
            follow(self._records.add(worker))

        self._threads = [
            threading.Thread(target=work, args=(worker,), name="prism-worker", daemon=True)
            for worker in self._workers[1:]
        ]
        for thread in self._threads:
            thread.start()

    def run(self, table: "Table") -> bool:
        """False if the run was interrupted."""
        cells = self._cells
        cells[SHARED.table // 8], cells[SHARED.length // 8] = table.address, table.length
        cells[SHARED.stopping // 8] = 0
        self._lead(self._address, False)
        return not cells[SHARED.stopping // 8]

    def interrupt(self) -> None:
        self._cells[SHARED.stopping // 8] = 1

    def close(self) -> None:
        if self._workers:
            self._lead(self._address, True)
            for thread in self._threads:
                thread.join()
            for worker in self._workers:
                _FreeLock(("PyThread_release_lock", ctypes.pythonapi))(worker.lock)
                _FreeLock(("PyThread_free_lock", ctypes.pythonapi))(worker.lock)
            self._workers.clear()


class Table:
    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._records = Records()
        self.address, self.length = self._records.add(tuple(instructions)), len(instructions)


def _held_lock() -> int:
    lock = _NewLock(("PyThread_allocate_lock", ctypes.pythonapi))()
    _UseLock(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 1)
    return int(lock)


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0
