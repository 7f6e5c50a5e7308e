"""The input and the output of a job. The output is in the input's order, and is the only state."""

import codecs
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import lock_descriptor
from pydantic_core import from_json, to_json

import prism
from prism.protocol import MAX_BYTES, Json

_NOT_LINES = {codecs.BOM_UTF16_LE: "UTF-16", codecs.BOM_UTF16_BE: "UTF-16", b"\x1f\x8b": "gzipped"}


class Line(NamedTuple):
    number: int
    id: str
    """A digest of its content and of its place among the lines that are not blank."""
    data: bytes
    end: int
    """Where it ends in the file."""


@dataclass
class Tally:
    resumed: int = 0
    """Lines that an earlier run had written."""
    written: int = 0
    failed: int = 0
    """Of both kinds."""


class Job(ExitStack):
    """Opens both files, and skips the lines that the output has records of."""

    def __init__(self, source: Path, target: Path, settings: Json) -> None:
        """`settings` is all that decides the answers beside the lines. It cannot change midway."""
        super().__init__()
        self.tally, self._source, self._target = Tally(), source, target
        self._skipped = 0
        self._stamp = _digest(json.dumps(settings, sort_keys=True).encode())
        if target.exists() and not target.is_file():
            raise prism.RequestError(f"{target} is not a regular file, so a job could not resume")
        if target.exists() and target.samefile(source):
            raise prism.RequestError(f"{target} is the input; name another output file")
        with ExitStack() as files:
            lines = _lines(files.enter_context(source.open("rb")))
            self._output = files.enter_context(target.open("a+b"))
            if not lock_descriptor(self._output.fileno(), blocking=False):
                raise prism.RequestError(f"another job is writing {target}")
            following = self._skip_recorded(lines)
            self.push(files.pop_all())
        self.callback(os.fsync, self._output.fileno())
        self._size = source.stat().st_size
        self.is_complete = following is None
        self.lines = chain([following] if following else [], lines)

    def extent(self, end: int) -> tuple[int, int]:
        """This run's bytes of input up to `end`, and in all. A pipe has no size."""
        return end - self._skipped, max(self._size - self._skipped, 0)

    def encode(self, line: Line, outcome: Json) -> bytes:
        record = {"id": line.id, "line": line.number, "job": self._stamp} | outcome
        return to_json(record, inf_nan_mode="null") + b"\n"

    def write(self, record: bytes, failed: bool) -> None:
        """Past the file's buffer, which after a full disk would fail again on closing."""
        try:
            while record:
                record = record[os.write(self._output.fileno(), record) :]
        except OSError as error:
            raise prism.PrismError(
                f"cannot write {self._target}: {error.strerror}; run it again to resume"
            ) from None
        self.tally.written += 1
        self.tally.failed += failed

    def _skip_recorded(self, lines: Iterator[Line]) -> Line | None:
        """Gives the first line that has no record, after removing any start of one."""
        self._output.seek(0)
        for record in self._output:
            line = next(lines, None)
            if line is None or not _may_answer(record, line):
                raise self._refusal(f"does not come from {self._source}")
            if not record.endswith(b"\n"):
                self._output.truncate(self._output.tell() - len(record))
                return line
            try:
                fields = from_json(record)
            except ValueError:
                raise self._refusal("is damaged") from None
            if fields.get("job") != self._stamp:
                raise self._refusal("comes from another model or other options")
            self._skipped = line.end
            self.tally.resumed += 1
            self.tally.failed += fields.get("error") is not None
        return next(lines, None)

    def _refusal(self, fault: str) -> prism.RequestError:
        return prism.RequestError(
            f"line {self.tally.resumed + 1} of {self._target} {fault}; name another output file"
        )


def _may_answer(record: bytes, line: Line) -> bool:
    """Whether a record, which may be cut short, starts as this line's would."""
    opening = to_json({"id": line.id}).removesuffix(b"}")
    return opening.startswith(record[: len(opening)])


def _lines(file: BinaryIO) -> Iterator[Line]:
    """Of a line that is too long, it keeps just enough to show that."""
    number = place = end = 0
    while data := file.readline(MAX_BYTES + 1):
        if not number and (kind := _NOT_LINES.get(data[:2])):
            raise prism.RequestError(f"{file.name} is {kind}; save it as plain UTF-8 text")
        number, end, rest = number + 1, end + len(data), data
        while not rest.endswith(b"\n") and (rest := file.readline(MAX_BYTES)):
            end += len(rest)
        if len(data) <= MAX_BYTES:
            data = data.removeprefix(codecs.BOM_UTF8).strip()
        if data:
            place += 1
            yield Line(number, f"batch_req_{_digest(b'%d %b' % (place, data))}", data, end)


def _digest(data: bytes) -> str:
    """Outputs hold these, so a change here would keep them from resuming."""
    return hashlib.sha256(data).hexdigest()[:24]
