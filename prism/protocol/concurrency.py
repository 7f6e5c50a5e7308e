"""Runs work side by side. When one part fails or the caller leaves, all of it stops."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Unlike a task group, it raises the first error as it is."""
    tasks = [asyncio.ensure_future(x) for x in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        _abandon(tasks)


async def race(*work: Awaitable[T]) -> T:
    """The result or the error of whichever ends first, or is listed first if several do."""
    tasks = [asyncio.ensure_future(x) for x in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        _abandon(tasks)


async def merge(
    streams: Sequence[AsyncIterator[T]], pause: Callable[[], float]
) -> AsyncGenerator[list[tuple[int, T]], None]:
    """Bursts of items, each with the number of its stream. The first and last skip the pause."""
    items: list[tuple[int, T]] = []
    arrived = asyncio.Event()

    async def pump(number: int, stream: AsyncIterator[T]) -> None:
        async for item in stream:
            items.append((number, item))
            arrived.set()

    pumps = asyncio.create_task(together(pump(*x) for x in enumerate(streams)))
    pumps.add_done_callback(lambda _: arrived.set())
    try:
        while items or not pumps.done():
            await arrived.wait()
            arrived.clear()
            burst, items[:] = items[:], []
            yield burst
            await asyncio.wait([pumps], timeout=pause())
        await pumps
    finally:
        _abandon([pumps])


def _abandon(tasks: Iterable[asyncio.Future[T]]) -> None:
    """Cancelling a task that has failed also keeps asyncio from logging its error."""
    for task in tasks:
        task.cancel()
