"""The values of an integer input that a model has been seen to accept."""

from __future__ import annotations

from typing import Any

import numpy as np

from trainsan.rules.bounds import lie_within

_COLUMNS = 64  # up to this many, each column may index a table of its own


class Envelope:
    """A value between two accepted ones is taken as accepted: true of any monotonic index."""

    def __init__(self) -> None:
        self._low: Any = None
        self._high: Any = None
        self._common = (0, -1)  # what every column accepts

    def holds(self, values: np.ndarray[Any, Any]) -> bool:
        if not values.size:
            return True
        if self._low is None:
            return False
        if lie_within(values, *self._common):
            return True
        low, high = self._extremes(values)
        return bool((low >= self._low).all() and (high <= self._high).all())

    def admit(self, values: np.ndarray[Any, Any]) -> None:
        if values.size:
            self.widen(*self._extremes(values))

    def widen(self, low: Any, high: Any) -> None:
        self._low = low if self._low is None else np.minimum(self._low, low)
        self._high = high if self._high is None else np.maximum(self._high, high)
        self._common = (np.max(self._low).item(), np.min(self._high).item())

    def _extremes(self, values: np.ndarray[Any, Any]) -> tuple[Any, Any]:
        by_column = values.ndim == 2 and values.shape[1] <= _COLUMNS
        if by_column and (self._low is None or np.shape(self._low) == values.shape[1:]):
            return values.min(0), values.max(0)
        if np.ndim(self._low):  # the width varies, so these are sequences and not columns
            self._low, self._high = self._low.min(), self._high.max()
        return values.min(), values.max()
