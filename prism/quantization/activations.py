"""Runs calibration sequences through a graph, a stage at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prism.backends.cpu.program import CpuProgram
from prism.backends.interface import PAGE, Span, Store
from prism.gguf import release_pages
from prism.graph import Graph, Tensor
from prism.graph.stages import Stage, split
from prism.graph.tensor import I32


class Activations:
    """The values, for all tokens, of the few tensors that the rest of a graph still needs."""

    def __init__(
        self,
        graph: Graph,
        stops: Sequence[Sequence[Tensor]],
        sequences: list[list[int]],
        threads: int,
    ) -> None:
        self._stages: Iterator[tuple[Stage, set[Tensor]]] = split(graph, stops)
        self._lengths, self._threads = list(map(len, sequences)), threads
        self.starts = list(accumulate(self._lengths[:-1], initial=0))
        inputs = {
            "tokens": np.concatenate(sequences),
            "positions": np.concatenate([np.arange(length) for length in self._lengths]),
        }
        self._values: dict[Tensor, NDArray[Any]] = {
            x: inputs[x.name] for x in graph.leaves if x.is_input
        }

    def __getitem__(self, x: Tensor) -> NDArray[Any]:
        return self._values[x.root].reshape(-1, *x.shape[1:])

    def get(self, x: Tensor | None) -> NDArray[Any] | None:
        return self[x] if x and x.root in self._values else None

    def advance(self) -> None:
        """Go on to the next stop, with the weights as they are now."""
        stage, kept = next(self._stages)
        if stage.outputs:
            self._run(stage)
        self._values = {x: values for x, values in self._values.items() if x in kept}

    def _run(self, stage: Stage) -> None:
        total, longest = sum(self._lengths), max(self._lengths)
        results = {
            x: np.empty((total, *x.shape[1:]), np.int32 if x.type == I32 else np.float32)
            for x in stage.outputs
        }
        with closing(CpuProgram(stage.graph, longest, self._threads, release_pages)) as program:
            full, window = (
                [program.new_page(store) for _ in range(0, longest, PAGE)]
                for store in (Store.FULL, Store.WINDOW)
            )
            recurrent = program.new_page(Store.RECURRENT)
            for start, end in pairwise([*self.starts, total]):
                inputs = {leaf: self._values[x][start:end] for leaf, x in stage.inputs.items()}
                outputs = program.run([Span(0, end - start, full, window, recurrent)], inputs)
                for x, values in zip(stage.outputs, outputs, strict=True):
                    results[x][start:end] = values
        self._values |= results
