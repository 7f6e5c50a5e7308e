"""How threads walk a table of instructions.

Each thread starts on its own share of an instruction's items, so it reads one long stream of
weights, and then takes what is left of the others' shares. A barrier waits for work to be done,
not for threads to arrive, so a thread that is slow, asleep or descheduled holds nobody up.

`epoch` is odd while a step is open, and negative once the pool has closed.
"""

from collections.abc import Callable

from prism.backends.cpu.kernels.atomics import atomic_add, atomic_load, atomic_swap
from prism.backends.cpu.kernels.bridge import (
    call,
    inlined,
    load_integer,
    read,
    record_bytes,
    store_integer,
)
from prism.backends.cpu.kernels.simd import note_time, pause
from prism.backends.cpu.operands import SHARED, Instruction, Worker

INSTRUCTION_BYTES, WORKER_BYTES = record_bytes(Instruction), record_bytes(Worker)
# A pause takes 10 to 40 ns. The longer spin covers Python's work between two decode steps.
SPINS_IN_A_STEP, SPINS_BETWEEN_STEPS = 6_000, 20_000
NAP_MICROSECONDS, FOREVER = 30, -1


@inlined
def _idle(worker: Worker, spins: int) -> int:
    if spins < SPINS_IN_A_STEP:
        pause()
    else:
        # The thread holds its own lock, so this is a portable sleep that needs no GIL.
        call(worker.acquire, worker.lock, NAP_MICROSECONDS, 0)
    return spins + 1


@inlined
def _await_items(worker: Worker, items: int) -> None:
    spins = 0
    while atomic_load(worker.shared + SHARED.done) < items:
        if atomic_load(worker.shared + SHARED.stopping):
            break
        spins = _idle(worker, spins)


@inlined
def _walk(worker: Worker) -> None:
    """Other threads may still be running the last items when this returns."""
    table, earlier = load_integer(worker.shared + SHARED.table), 0
    for index in range(load_integer(worker.shared + SHARED.length)):
        instruction = read(Instruction, table + index * INSTRUCTION_BYTES)
        if instruction.barrier:
            _await_items(worker, earlier)
        note_time(worker.clock + 8 * index)
        runs = (load_integer(instruction.units) + instruction.per_item - 1) // instruction.per_item
        items = runs * instruction.parts
        earlier += items
        share, owner = (items + worker.threads - 1) // worker.threads, worker.number
        for _ in range(worker.threads):
            first, finished = owner * share, 0
            size = min(share, items - first)
            cursor = worker.cursors + owner * worker.cursor_stride + 8 * index
            while size > 0 and atomic_load(cursor) < size:
                if atomic_load(worker.shared + SHARED.stopping):
                    return
                claimed = atomic_add(cursor, 1)
                if claimed < size:
                    call(instruction.kernel, instruction.operands, first + claimed, worker.scratch)
                    finished += 1
            if finished:
                atomic_add(worker.shared + SHARED.done, finished)
            owner = owner + 1 if owner + 1 < worker.threads else 0


def lead() -> Callable[[int, int], None]:
    def kernel(workers: int, closing: int) -> None:
        """Runs one step as worker 0, or sends the other workers home."""
        worker = read(Worker, workers)
        for number in range(worker.threads):
            cursors = worker.cursors + number * worker.cursor_stride
            for index in range(load_integer(worker.shared + SHARED.length)):
                store_integer(cursors + 8 * index, 0)
        atomic_swap(worker.shared + SHARED.done, 0)
        epoch = worker.shared + SHARED.epoch
        atomic_swap(epoch, -1 if closing else atomic_load(epoch) + 1)
        for number in range(1, worker.threads):
            other = read(Worker, workers + number * WORKER_BYTES)
            if atomic_load(other.sleeping) and atomic_swap(other.sleeping, 0):
                call(worker.release, other.lock)
        if closing:
            return
        _walk(worker)
        # Every item is claimed now, so the step is over once the others have left it.
        atomic_add(epoch, 1)
        spins = 0
        while atomic_load(worker.shared + SHARED.active):
            spins = _idle(worker, spins)
        note_time(worker.clock + 8 * load_integer(worker.shared + SHARED.length))

    return kernel


def follow() -> Callable[[int], None]:
    def kernel(address: int) -> None:
        """Joins each step, until the pool closes."""
        worker = read(Worker, address)
        cell, seen, spins = worker.shared + SHARED.epoch, 0, 0
        while seen >= 0:
            epoch = atomic_load(cell)
            if epoch != seen:
                seen, spins = epoch, 0
                if epoch > 0 and epoch % 2:
                    atomic_add(worker.shared + SHARED.active, 1)
                    if atomic_load(cell) == epoch:
                        _walk(worker)
                    atomic_add(worker.shared + SHARED.active, -1)
            elif spins < SPINS_BETWEEN_STEPS:
                pause()
                spins += 1
            else:
                # Whoever takes the flag down decides: the leader releases the lock exactly once.
                atomic_swap(worker.sleeping, 1)
                if atomic_load(cell) == seen or not atomic_swap(worker.sleeping, 0):
                    call(worker.acquire, worker.lock, FOREVER, 0)

    return kernel
