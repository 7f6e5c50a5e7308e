"""The one decode loop: the jobs of a model, advanced a step at a time. No thread appears here."""

from time import perf_counter
from typing import Generic

import numpy as np

from prism.architectures import Decoder
from prism.backends.interface import Interrupted, Needs, P, Program, Span
from prism.engine.jobs import Embedding, detached
from prism.engine.ledger import NoRoom
from prism.engine.prefixes import common_length
from prism.engine.roster import Roster
from prism.engine.scheduler import Limits, Share, plan_step
from prism.engine.speculation import Speculation
from prism.formats.fields import Floats


class Batch(Generic[P]):
    """Owns its decoder and its program. An error ends the jobs that it concerns, and no others."""

    def __init__(self, decoder: Decoder, program: Program[P]) -> None:
        self._decoder, self._program = decoder, program
        self._needs = Needs.of(decoder.graph)
        self.roster = Roster(program, self._needs)
        outputs = decoder.output_rows.shape[0] if decoder.output_rows else 0
        self._limits = Limits(
            decoder.tokens.shape[0], outputs, decoder.is_encoder, self._needs.recurrent
        )
        self._speculation = Speculation(self._limits)

    @property
    def idle(self) -> bool:
        return not (self.roster.running or self.roster.waiting)

    def step(self) -> None:
        shares = self._speculation.extend(plan_step(self.roster.update(), self._limits))
        start = perf_counter()
        if shares and (spans := self._spans(shares)) and (results := self._run(shares, spans)):
            self._speculation.record(shares, perf_counter() - start)
            self._deliver(shares, results)

    def interrupt(self, force: bool = False) -> None:
        """Cut the step short, if no job still wants it. Any thread may call this."""
        running = self.roster.running.copy()
        if force or (running and all(job.cancelled for job in running)):
            self._program.interrupt()

    def close(self, error: BaseException) -> None:
        self.roster.close(error)
        self._program.close()
        self._decoder.close()

    def _spans(self, shares: list[Share]) -> list[Span[P]] | None:
        """When memory runs short, the latest job to arrive makes way."""
        running, spans = self.roster.running, []
        for job, tokens, _, draft in shares:
            try:
                spans.append(running[job].span(tokens + len(draft), bool(draft)))
            except Exception as error:
                if isinstance(error, NoRoom) and len(running) > 1:
                    self.roster.send_back(next(reversed(running)))
                else:
                    job.finish(detached(error))
                return None
        return spans

    def _run(self, shares: list[Share], spans: list[Span[P]]) -> list[Floats] | None:
        """A step that fails or is interrupted counts for nothing."""
        ids, output_rows = list[int](), list[int]()
        for job, tokens, outputs, draft in shares:
            ids += [*job.tokens[job.computed : job.computed + tokens], *draft]
            output_rows += range(len(ids) - outputs - len(draft), len(ids))
        decoder = self._decoder
        inputs = {decoder.tokens: ids}
        if decoder.output_rows:
            inputs[decoder.output_rows] = output_rows
        if decoder.positions:
            inputs[decoder.positions] = [x.start + i for x in spans for i in range(x.count)]
        candidates = [share.job.candidates for share in shares if share.outputs]
        best = max(candidates, default=0) if all(candidates) else 0
        try:
            return self._program.run(
                spans, {x: np.array(inputs[x], np.int32) for x in inputs}, best
            )
        except Exception as error:
            for job, *_ in reversed(shares):
                if not isinstance(error, Interrupted):
                    job.finish(error)
                if self._needs.recurrent:  # Its state was being changed in place.
                    self.roster.send_back(job, spoilt=True)
            return None

    def _deliver(self, shares: list[Share], results: list[Floats]) -> None:
        logits, states = results[0], results[-1]
        for job, tokens, outputs, draft in shares:
            end, wanted = job.computed + tokens, outputs + len(draft)
            try:
                if isinstance(job, Embedding):
                    job.accept(states[:tokens], job.computed)
                elif outputs:
                    job.accept(logits[:wanted], end - outputs, draft)
            except Exception as error:
                job.finish(detached(error))
            right = common_length(job.tokens[end : end + len(draft)], list(draft))
            self.roster.advance(job, tokens + right, of=tokens + len(draft))
            logits, states = logits[wanted:], states[tokens + len(draft) :]
