"""Arguments that a loss accepts, although its value then means nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

_TOLERANCE = 0.05  # wide enough for bfloat16


def is_logits(scores: np.ndarray[Any, Any], axis: int) -> bool:
    """Whether scores that should be log-probabilities clearly are not.

    No log-probability is positive. Scores that are merely unnormalised pass: focal losses and
    frame masks scale log-probabilities on purpose.
    """
    return bool(scores.shape[axis] > 1 and scores.size and scores.max() > _TOLERANCE)


def is_probabilities(scores: np.ndarray[Any, Any], axis: int) -> bool:
    """Whether scores that should be logits have already been through a softmax."""
    if scores.shape[axis] < 2 or scores.size < 2 * scores.shape[axis]:
        return False
    return bool(scores.min() >= 0 and np.abs(scores.sum(axis) - 1).max() < 0.01)


def pairs_everything(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes of equal size, such as (N, 1) and (N,), broadcast to a larger one."""
    try:
        joint = int(np.prod(np.broadcast_shapes(first, second)))
    except ValueError:
        return False
    return int(np.prod(first)) == int(np.prod(second)) < joint and len(first) != len(second)
