"""What CTC demands of its targets and lengths."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from trainsan.rules.bounds import ToHost, distinct
from trainsan.rules.violations import Violation

_FEW = 4096  # labels


@dataclass(slots=True)
class Alignment:
    """Each target must fit in its own frames. `values` is padded to (N, S), or concatenated."""

    source: Any  # the scores, of shape (frames, N, classes)
    values: Any
    frames: Any
    lengths: Any
    blank: int
    zeroes: bool  # the op gives a target that can't fit a loss of 0, not infinity
    silent: bool = True

    def check(self, to_host: ToHost) -> Violation | None:
        steps, size, classes = self.source.shape
        targets = to_host(self.values)
        frames, lengths = to_host(self.frames).ravel(), to_host(self.lengths).ravel()
        if frames.dtype.kind not in "iu" or lengths.dtype.kind not in "iu":
            return None  # the op refuses them
        if self._plainly_fits(targets, frames.tolist(), lengths.tolist()):
            return None
        if violation := _check_lengths(steps, size, targets, frames, lengths):
            return violation
        if targets.ndim == 2:
            labels = targets[np.arange(targets.shape[1]) < lengths[:, None]]
        else:
            labels = targets[: lengths.sum()]
        owner = np.repeat(np.arange(size), lengths)

        if (outside := (labels < 0) | (labels >= classes)).any():
            facts = {"low": 0, "high": classes - 1, "ignore": None, "count": int(outside.sum())}
            facts |= {"shape": [steps, size, classes], "axis": 2}
            rows = np.unique(owner[outside]).tolist()
            values = distinct(labels[outside])
            return Violation("label-out-of-range", "ctc-label", values, rows, size, facts)

        repeated = (labels[1:] == labels[:-1]) & (owner[1:] == owner[:-1])
        repeats = np.bincount(owner[1:][repeated], minlength=size)
        if rows := np.flatnonzero(lengths + repeats > frames).tolist():
            misfits = [(int(lengths[r]), int(repeats[r]), int(frames[r])) for r in rows]
            values = distinct((lengths + repeats)[rows])
            facts = {"misfits": misfits, "zeroes": self.zeroes}
            return Violation("ctc-infeasible", "ctc-frames", values, rows, size, facts)

        if (blanks := labels == self.blank).any():
            rows = np.unique(owner[blanks]).tolist()
            return Violation("loss-misuse", "ctc-blank", [self.blank], rows, size)
        return None

    def _plainly_fits(
        self, targets: np.ndarray[Any, Any], frames: list[int], lengths: list[int]
    ) -> bool:
        """The usual batch, which fits even if every label repeats. Lists are quickest for that."""
        steps, size, classes = self.source.shape
        if not 0 < size == len(frames) == len(lengths) or min(lengths + frames) < 0:
            return False
        if max(frames) > steps or any(2 * n > f + 1 for n, f in zip(lengths, frames, strict=True)):
            return False
        labels = targets.tolist() if targets.size <= _FEW else []
        if targets.ndim == 2 and len(labels) == size:
            labels = [*chain.from_iterable(map(islice, labels, lengths))]
        elif targets.ndim != 1:
            return False
        if not 0 < len(labels) == sum(lengths):
            return False
        return bool(min(labels) >= 0 and max(labels) < classes and self.blank not in labels)


def _check_lengths(
    steps: int,
    size: int,
    targets: np.ndarray[Any, Any],
    frames: np.ndarray[Any, Any],
    lengths: np.ndarray[Any, Any],
) -> Violation | None:
    def refuse(problem: str, values: list[Any], limit: int, rows: list[int]) -> Violation:
        facts = {"problem": problem, "limit": limit}
        return Violation("tensor-mismatch", "ctc-lengths", values, rows, size, facts)

    padded = targets.ndim == 2
    for count in (len(frames), len(lengths), len(targets) if padded else size):
        if count != size:
            return refuse("count", [count], size, [])
    for problem, values, limit in (
        ("frames", frames, steps),
        ("width", lengths, targets.shape[-1]),
    ):
        if (bad := (values < 0) | (values > limit)).any():
            return refuse(problem, distinct(values[bad]), limit, np.flatnonzero(bad).tolist())
    if not padded and lengths.sum() != len(targets):
        return refuse("total", [int(lengths.sum())], len(targets), [])
    return None
