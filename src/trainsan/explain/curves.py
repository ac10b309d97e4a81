"""What the printed numbers say: a loss that climbed, turned NaN, or stopped being applied."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from trainsan.explain.readings import Measure, Reading
from trainsan.findings.model import Kind

_MAIN = re.compile(r"(?:(?:train\w*|total|avg|mean|running|batch|lm)[ _/.]?)?(?:loss|cost|损失值?)")
_SKIPPED = re.compile(r"skip|跳过", re.IGNORECASE)
_WINDOW = 400


@dataclass
class Turn:
    """The point at which the numbers went wrong."""

    story: str
    kind: Kind
    at: Reading
    shown: list[Reading]
    facts: dict[str, object]


class Curves:
    def __init__(self, readings: list[Reading]) -> None:
        self.readings = readings
        self._series: dict[tuple[Measure, str], list[Reading]] = defaultdict(list)
        for reading in readings:
            series = self._series[reading.measure, reading.name]
            # A progress bar prints each value many times over.
            if not (series and reading.finite and 0 != series[-1].value == reading.value):
                series.append(reading)

    def progress(self) -> list[int]:
        """For each new, finite training loss, the order of its line."""
        return sorted(r.said.order for series in self._of("loss") for r in series if r.finite)

    def has_sound_gradients(self) -> bool:
        return any(series[-1].finite for series in self._of("gradient"))

    def turn(self, *, uses_ctc: bool, ended_nonfinite: bool) -> Turn | None:
        """`ended_nonfinite` says that an error shows NaN which the numbers may not have reached."""
        loss, gradient = self._onset("loss", 1), self._onset("gradient", 1)
        stuck = self._onset("gradient", 3) or self._zeroed(gradient)
        collapse = self._collapsed_scale()
        first = min(filter(None, [loss, stuck, collapse]), key=_place, default=None)
        if uses_ctc and (infinite := self._infinite_ctc()) and not self._climb(infinite, True):
            return self._sudden("ctc-loss", "ctc-infeasible", infinite)
        if climb := self._climb(first, bool(first) or ended_nonfinite):
            return climb
        if gradient and loss and gradient.said.order < loss.said.order and self._sound_at(gradient):
            return self._sudden("nan-gradient", "nonfinite-backward", gradient)
        if loss:
            return self._sudden("nan-loss", "nonfinite-forward", loss)
        if stuck and self._zeroed(stuck):
            return self._sudden("zero-loss", "nonfinite-forward", stuck)
        if stuck:
            return self._sudden("nan-gradient", "nonfinite-backward", stuck)
        if collapse:
            return self._sudden("scale-collapse", "nonfinite-backward", collapse)
        if evaluation := self._onset("eval", 2):
            return self._sudden("nan-eval", "nonfinite-forward", evaluation)
        return None

    def _of(self, measure: Measure) -> Iterator[list[Reading]]:
        return (series for key, series in self._series.items() if key[0] == measure)

    def _onset(self, measure: Measure, at_least: int) -> Reading | None:
        """The start of a run of non-finite values from which the training never came back."""
        starts = []
        for series in self._of(measure):
            run = list(takewhile(lambda reading: not reading.finite, reversed(series)))
            passed_over = len(run) < 3 and any(_SKIPPED.search(r.said.text) for r in run)
            if len(run) >= at_least and not passed_over and not self._outlived(run):
                starts.append(run[-1])
        return min(starts, key=_place, default=None)

    def _outlived(self, run: list[Reading]) -> bool:
        """Whether the training went on: after a stray mention, or beside a NaN part of the loss."""
        if run[0].measure != "loss":
            return False
        since = _place(run[0] if _MAIN.fullmatch(run[0].name) else run[-1])
        return any(
            series[-1].finite and sum(_place(r) > since for r in series[-2:]) == 2
            for series in self._of("loss")
            if _MAIN.fullmatch(series[0].name)
        )

    def _zeroed(self, gradient: Reading | None) -> Reading | None:
        """The Transformers `Trainer` leaves NaN out of its average, and so prints a loss of 0."""
        if gradient is None:
            return None
        zeros = [s for s in self._of("loss") if len(s) > 1 and s[-1].value == s[-2].value == 0]
        return gradient if zeros else None

    def _sound_at(self, gradient: Reading) -> bool:
        return any(
            r.measure == "loss" and r.finite and r.said is gradient.said for r in self.readings
        )

    def _collapsed_scale(self) -> Reading | None:
        """A scaler backs off now and then. Here it has run out of room."""
        for series in self._of("scale"):
            last = series[-1]
            went_on = sum(order > last.said.order for order in self.progress()) > 3
            if len(series) > 2 and last.value <= (1e-3 if went_on else 1):
                return last
        return None

    def _infinite_ctc(self) -> Reading | None:
        """An impossible target gives Inf, not NaN, and may do so for one batch only."""
        bad = next((r for r in self.readings if r.measure == "loss" and not r.finite), None)
        return bad if bad and bad.value == math.inf and not _SKIPPED.search(bad.said.text) else None

    def _climb(self, end: Reading | None, overflowed: bool) -> Turn | None:
        for series in [*self._of("loss"), *(self._of("gradient") if overflowed else [])]:
            finite = [r for r in series if r.finite and (not end or _place(r) < _place(end))]
            sample = finite[:: len(finite) // _WINDOW + 1][:-1] + finite[-1:]
            for values in (finite[-_WINDOW // 8 :], finite[-_WINDOW:], sample):
                if rise := _rise(values, _least_growth(series, overflowed)):
                    last = rise[-1]
                    facts = {
                        "name": last.name,
                        "low": f"{rise[0].value:g}",
                        "high": f"{last.value:g}",
                    }
                    shown = [rise[0], rise[len(rise) // 2], last, *filter(None, [end])]
                    return Turn("climb", "divergence", end or last, shown, {**facts})
        return None

    def _sudden(self, story: str, kind: Kind, at: Reading) -> Turn:
        earlier = [r for r in self._series[at.measure, at.name] if _place(r) < _place(at)]
        facts: dict[str, object] = {"name": at.name, "value": f"{at.value:g}"}
        if before := [reading for reading in earlier if reading.finite][-2:]:
            facts["before"] = f"{before[-1].value:g}"
        return Turn(story, kind, at, [*before, at], facts)


def _place(reading: Reading) -> tuple[int, int]:
    return reading.said.order, reading.column


def _least_growth(series: list[Reading], overflowed: bool) -> float:
    """How many times its usual size a value must reach to have climbed."""
    first, last = series[0], series[-1]
    if overflowed:
        return 20 if first.measure == "gradient" else 2.5
    # With no NaN to go by, it must end far above where it began. Parts of a loss often do.
    factor = 20 if _MAIN.fullmatch(first.name) and last.value > 0 else 1e4
    return factor if abs(last.value) > factor * max(abs(first.value), 0.5) else math.inf


def _rise(series: list[Reading], growth: float) -> list[Reading]:
    """The readings from the last usual one to the end, if they grew over several steps."""
    if len(series) < 3 or -1e3 < series[-1].value < 0:
        return []
    sizes = [abs(reading.value) for reading in series]
    usual = sorted(sizes)[(len(sizes) - 1) // 4]
    raised = len(list(takewhile(lambda size: size > 1.2 * usual, reversed(sizes))))
    peak, start = max(sizes[-2:]), len(sizes) - raised
    if raised < 2 or peak < usual * growth * (4 if raised == 2 else 1):
        return []
    # Noise has been this high before, and a single jump is not a climb.
    if peak < 2 * max(sizes[max(start - 20, start // 2) : start + 1]) or sizes[-2] < 1.5 * usual:
        return []
    return series[start - 1 :]
