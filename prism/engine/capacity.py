"""How much memory a model needs, and how long a sequence its memory allows."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from prism.architectures import Decoder
from prism.backends.cpu.layout import predict
from prism.backends.interface import Needs, Room
from prism.errors import RequestError
from prism.gguf import Metadata

# Measured on Linux: Python with prism's libraries, and what a tokenizer keeps.
_RUNTIME_BYTES, _BYTES_PER_TOKEN, _BYTES_PER_MERGE = 96 << 20, 440, 200


def runtime_bytes(metadata: Metadata) -> int:
    tokens, merges = (len(metadata.texts(f"tokenizer.ggml.{x}", [])) for x in ("tokens", "merges"))
    return _RUNTIME_BYTES + _BYTES_PER_TOKEN * tokens + _BYTES_PER_MERGE * merges


@dataclass(frozen=True)
class MemoryNeeds:
    """The bytes that a process takes to run one sequence of `context` tokens on the CPU."""

    context: int
    runtime: int
    weights: int
    workspace: int
    state: int
    total: int


def predict_memory(
    decoder: Decoder, metadata: Metadata, tokens: int, threads: int, repack: bool = True
) -> MemoryNeeds:
    footprint = predict(decoder.graph, decoder.context, threads, repack)
    state = footprint.room(0).size(Needs.of(decoder.graph).pages(tokens))
    parts = runtime_bytes(metadata), footprint.weights, footprint.workspace, state
    return MemoryNeeds(tokens, *parts, sum(parts))


@dataclass(frozen=True)
class Capacity:
    rooms: list[Room]
    """The program's own list, which the engine reads too."""
    needs: Needs

    def take(self, nbytes: int, subject: str) -> None:
        """Sets some of the host's room aside for good."""
        host = self.rooms[0]
        if nbytes > (spare := host.nbytes - host.size(self.needs.pages(1))):
            raise RequestError(
                f"{subject} needs {mebibytes(nbytes)}, but the memory limit leaves "
                f"{mebibytes(spare)}"
            )
        self.rooms[0] = replace(host, nbytes=host.nbytes - nbytes, taken=host.taken + nbytes)

    def longest(self, context: int) -> int:
        """The most tokens in a sequence that has the model to itself."""
        if not self._short_of(context):
            return context
        return bisect_left(range(1, context + 1), True, key=lambda n: bool(self._short_of(n)))

    def require(self, tokens: int, subject: str) -> None:
        if room := self._short_of(tokens):
            raise RequestError(
                f"{subject} would need {mebibytes(room.size(self.needs.pages(tokens)))} for "
                f"{tokens} tokens, but the model leaves {mebibytes(max(room.nbytes, 0))} of "
                f"{room.device}, which holds {self.longest(tokens)}"
            )

    def _short_of(self, tokens: int) -> Room | None:
        pages = self.needs.pages(tokens)
        return next((room for room in self.rooms if room.size(pages) > room.nbytes), None)


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
