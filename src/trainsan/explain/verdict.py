"""Picks the first real failure out of a log's events, numbers and set-up."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace

from trainsan.explain import telling
from trainsan.explain.curves import Curves, Turn
from trainsan.explain.events import READER, UNKNOWN, Event, is_wrapper, read_events
from trainsan.explain.lines import Line
from trainsan.explain.machine import read_setup
from trainsan.explain.origin import refined
from trainsan.explain.readings import read_numbers
from trainsan.explain.signatures.entry import Role
from trainsan.explain.tracebacks import read_stacks
from trainsan.findings.environment import misfit_finding
from trainsan.findings.model import Finding

_HANDLED = re.compile(
    r"skip|retry|trying|recover|fall(?:ing|s)? ?back|continu|ignor|resum|restart"
    r"|instead|halv|(?:reduc|lower)\w* (?:the )?(?:micro.?)?batch|跳过|重试",
    re.IGNORECASE,
)
_FINISHED = re.compile(
    r"train(?:ing)? (?:is )?(?:complete|finish|done|ended)|finished training|train_runtime"
    r"|`Trainer.fit` stopped|exit code 0\b|exits successfully|^(?:all )?done[.!]?$|训练(?:结束|完成)",
    re.IGNORECASE,
)
_CTC = re.compile(r"(?<![a-z])(?:warp)?ctc", re.IGNORECASE)
_LOADED = re.compile(
    r"(?:load|resum|restor)\w{0,3} .{0,60}(?:checkpoint|ckpt|\.pth?\b|\.pdpar)", re.I
)
_GARBAGE = 2**24  # no one has this many classes or rows


def judge(lines: list[Line]) -> list[Finding]:
    return _Case(lines).findings()


class _Case:
    def __init__(self, lines: list[Line]) -> None:
        self._lines = lines
        self._events = read_events(lines, read_stacks(lines))
        self._curves = Curves(read_numbers(lines))
        self._progress = self._curves.progress()
        self._setup, self._setup_lines = read_setup(lines)
        self._finished = max(self._where(_FINISHED), default=-1)
        self._handled = self._where(_HANDLED)
        self._live = [event for event in self._events if not self._survived(event)]

    def findings(self) -> list[Finding]:
        failure = self._failure()
        failure = failure and refined(failure, self._events, self._lines)
        found = [self._misfit(failure) or self._numbers(failure) or self._told(failure)]
        warnings = {e.signature: e for e in reversed(self._having("warning", self._events))}
        for event in reversed(warnings.values()):
            if not (event.signature.kind == "sample-substituted" and self._is_reader(failure)):
                found.append(telling.of_event(event, self._events))
        return sorted(filter(None, found), key=lambda finding: finding.severity != "error")

    def _where(self, pattern: re.Pattern[str]) -> list[int]:
        return [
            line.order for line in self._lines if not line.is_code and pattern.search(line.text)
        ]

    @staticmethod
    def _having(role: Role, events: Iterable[Event]) -> list[Event]:
        return [event for event in events if event.signature.role == role]

    @staticmethod
    def _is_reader(failure: Event | None) -> bool:
        return failure is not None and failure.signature is READER

    def _steps_after(self, order: int) -> int:
        return len(self._progress) - bisect_right(self._progress, order)

    def _survived(self, event: Event) -> bool:
        """Whether the run got over it.

        Losses below a traceback prove little: standard output is buffered, and often comes last.
        """
        steps = self._steps_after(event.order)
        finished = self._finished > event.order
        if event.signature.role == "omen":
            return finished or steps > 0
        if event.signature.on_device and event.signature.role == "cause":
            return False
        start = event.calls[0].said.order if event.calls else event.order
        next_word = bisect_right(self._handled, start - 4)
        handled = any(at <= event.order + 4 for at in self._handled[next_word : next_word + 1])
        if event.uncaught or event.signature.on_device:
            return (handled and steps > 0) or (finished and steps > 0) or steps > 50
        return finished or steps >= (1 if handled else 3)

    def _failure(self) -> Event | None:
        causes = self._having("cause", self._live)
        known = [event for event in causes if event.signature is not UNKNOWN]
        if known and known[0].signature is READER:
            return self._readers_own(known)
        unknown = [event for event in causes if not is_wrapper(event)]
        omens, leads, echoes = (self._having(r, self._live) for r in ("omen", "lead", "echo"))
        if not known and unknown and self._is_behind_queue(unknown[0], echoes):
            return replace(unknown[0], signature=READER)
        if leads and unknown and leads[0].order < unknown[0].order:
            unknown = []  # raised while handling the lead
        if leads and not leads[0].signature.on_device:
            omens = []
        # "Error: ..." is also how Paddle ends the report of a signal.
        ranked = [*known, *unknown, *omens, *leads, *self._loader_first(echoes), *causes]
        return ranked[0] if ranked else None

    @staticmethod
    def _loader_first(echoes: list[Event]) -> list[Event]:
        return sorted(echoes, key=lambda event: event.signature.story in ("peer-lost", "died"))

    @staticmethod
    def _is_behind_queue(event: Event, echoes: list[Event]) -> bool:
        return any(echo.signature.story == "queue-killed" for echo in echoes) and bool(event.raised)

    def _readers_own(self, known: list[Event]) -> Event:
        """The exception in the dataset, rather than the loader's copy of it or a bare `Empty`."""
        first = known[0]
        if not is_wrapper(first):
            return first
        rest = [e for e in self._live if e.order > first.order and e.said.rank == first.said.rank]
        inner = next((e for e in rest if e.raised and not is_wrapper(e)), None)
        if inner is None or inner.signature.role == "echo":
            return next(iter(self._having("lead", self._live)), inner or first)
        return replace(inner, signature=READER) if inner.signature is UNKNOWN else inner

    def _told(self, failure: Event | None) -> Finding | None:
        if failure is None:
            return None
        finding = telling.of_event(failure, self._events)
        if finding.kind == "environment":
            telling.add_setup(finding, self._setup, self._setup_lines)
        return finding

    def _misfit(self, failure: Event | None) -> Finding | None:
        """A build that doesn't fit explains whatever the device then does, or fails to do."""
        finding = misfit_finding(self._setup)
        if finding is None:
            return None
        if failure is None:
            if self._progress or self._finished >= 0 or finding.severity != "error":
                return None
        elif not self._may_follow_misfit(failure):
            return None
        shown = failure is not None and failure.signature.kind == "environment"
        certain = finding.severity == "error" and failure is not None and not self._setup.card
        finding.confidence = "high" if shown or certain else "medium"
        return telling.of_misfit(finding, self._setup_lines, failure)

    def _may_follow_misfit(self, failure: Event) -> bool:
        signature = failure.signature
        if signature.kind == "environment":
            return True
        if abs(float(failure.facts.get("value", 0))) >= _GARBAGE and signature.kind != "stall":
            return True
        if len(self._progress) - self._steps_after(failure.order) >= 3:
            return False  # the kernels did run
        # These verdicts rest on numbers that the device computed.
        computed = signature.kind.startswith("nonfinite") or signature.story == "label"
        return computed or signature.story in ("signal", "library-memory") or signature.on_device

    def _numbers(self, failure: Event | None) -> Finding | None:
        """The loss's own story, where it comes before the failure and says more."""
        numeric = failure is not None and (
            failure.signature.kind.startswith("nonfinite") or failure.signature.story == "bce-input"
        )
        turn = self._curves.turn(uses_ctc=bool(self._where(_CTC)), ended_nonfinite=numeric)
        if turn is None or (failure and not self._outranks(turn, failure, numeric)):
            return None
        if turn.story == "nan-loss" and "before" not in turn.facts:
            loaded = [order for order in self._where(_LOADED) if order < turn.at.said.order]
            if loaded:
                turn = replace(turn, story="nan-resumed", kind="nonfinite-state")
        return telling.of_turn(turn, failure, self._events)

    @staticmethod
    def _outranks(turn: Turn, failure: Event, numeric: bool) -> bool:
        signature = failure.signature
        if turn.story == "nan-eval" or (turn.story == "ctc-loss" and signature.op == "ctc_loss"):
            return False
        if turn.kind in ("divergence", "ctc-infeasible") and numeric:
            return True
        if turn.at.said.order > failure.order:
            return signature.story == "nan-loss"
        names_origin = signature.story in ("bad-op", "nan-input", "nan-state", "ctc", "forward-nan")
        if names_origin or (signature.story == "nan-weights" and turn.story == "nan-loss"):
            # Unless the loss was NaN well before: a check may then trip anywhere.
            return (
                signature.story == "nan-input" and "before" in turn.facts and not failure.uncaught
            )
        return not (signature.kind == turn.kind and signature.confidence != "low")
