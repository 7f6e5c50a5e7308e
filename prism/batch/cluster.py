"""Runs a job on Ray. Only this process touches the files, and each worker holds one model."""

import asyncio
import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import prism
from prism.batch.connection import connected
from prism.batch.files import Job, Line
from prism.batch.runner import LINES_PER_MODEL, Progress, answer_line, run, use_one_helper_thread
from prism.protocol import Json, Service, race

ATTEMPTS = 4
"""Of one line, or of one load. Beyond that, it is probably what kills the workers."""


@dataclass(frozen=True)
class Recipe:
    """How to make a `Service` in another process."""

    model: str
    keywords: Json
    name: str
    defaults: Json


class Worker:
    async def load(self, recipe: Recipe) -> None:
        use_one_helper_thread()
        model = prism.load(recipe.model, **recipe.keywords)
        self._service = Service(model, recipe.name, recipe.defaults)

    async def answer(self, line: Line) -> Json:
        return await answer_line(self._service, line)


def run_on_ray(
    job: Job, recipe: Recipe, address: str, workers: int | None, progress: Progress
) -> None:
    with connected(address) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        workers, threads, needs = share_out(nodes, workers, recipe.keywords)
        recipe = replace(recipe, keywords=recipe.keywords | {"threads": threads})
        pool = _Pool(ray, ray.remote(**needs)(Worker), recipe)

        async def main() -> None:
            keepers = (pool.keep_worker() for _ in range(workers))
            await race(run(job, pool.answer, workers * LINES_PER_MODEL, progress), *keepers)

        asyncio.run(main())


def share_out(nodes: list[Json], workers: int | None, keywords: Json) -> tuple[int, int, Json]:
    """How many workers, the threads of each, and what each asks Ray for."""
    with_gpus = [node for node in nodes if node.get("GPU") and keywords.get("gpu_layers")]
    if not (nodes := [node for node in with_gpus or nodes if node.get("CPU")]):
        raise prism.RequestError("the Ray cluster has no node with CPUs to run a worker on")
    workers = workers or len(nodes)

    def share(resource: str) -> float:
        """Ray takes a whole number, or a fraction of one."""
        even = min(node[resource] for node in nodes) / math.ceil(workers / len(nodes))
        return int(even) or math.floor(even * 1000) / 1000

    threads = keywords.get("threads") or math.ceil(share("CPU"))
    gpus = min(share("GPU"), 1) if with_gpus else 0
    return workers, threads, {"num_cpus": min(share("CPU"), threads), "num_gpus": gpus}


@dataclass
class _Member:
    actor: Any
    lost: asyncio.Event = field(default_factory=asyncio.Event)


class _Pool:
    """Ray could restart an actor itself, but its lines would wait, even if its node were gone."""

    def __init__(self, ray: Any, actors: Any, recipe: Recipe) -> None:
        self._ray, self._actors, self._recipe = ray, actors, recipe
        self._places: asyncio.Queue[_Member] = asyncio.Queue()

    async def keep_worker(self) -> NoReturn:
        failures = 0
        while failures < ATTEMPTS:
            member = _Member(self._actors.remote())
            await self._call(member, "load", self._recipe)
            failures = failures + 1 if member.lost.is_set() else 0
            for _ in range(LINES_PER_MODEL):
                self._places.put_nowait(member)
            await member.lost.wait()
            warnings.warn("a worker died, so another starts", prism.PrismWarning, stacklevel=1)
            self._ray.kill(member.actor)
        raise prism.PrismError(
            f"{ATTEMPTS} workers died while loading the model; "
            "check that every node has prism and enough memory"
        )

    async def answer(self, line: Line) -> Json:
        for _ in range(ATTEMPTS):
            while (member := await self._places.get()).lost.is_set():
                pass
            if outcome := await self._call(member, "answer", line):
                self._places.put_nowait(member)
                return outcome
        raise prism.PrismError(
            f"{ATTEMPTS} workers died while answering line {line.number}; run it again to resume"
        )

    async def _call(self, member: _Member, method: str, argument: object) -> Json | None:
        try:
            result: Json | None = await getattr(member.actor, method).remote(argument)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except self._ray.exceptions.RayError:
            member.lost.set()
            return None
        return result
