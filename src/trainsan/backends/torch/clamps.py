"""The guards' work on the device. Nothing here waits for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from trainsan.rules.bounds import Range
from trainsan.rules.ctc import Alignment


def clamp(demand: Range | Alignment) -> tuple[list[tuple[Any, Any]], Any]:
    values = demand.values
    if isinstance(demand, Alignment):
        safe = values.clamp(0, demand.source.shape[2] - 1)
        return [(values, safe)], _counted(demand, safe != values).any()
    if demand.lenient:
        return [], ((values < demand.low) | (values > demand.high)).any()
    if demand.probability:
        outside = values.detach().clamp(0, demand.high) != values
        # Not the nearest legal value: a row of weights that are all 0 is refused as well.
        return [(values, values.detach().masked_fill(outside, 0.5))], outside.any()
    # An index that was expanded to its source's shape would take twice the source's memory.
    stored = values
    if 0 in (strides := values.stride()):
        stored = values[tuple(slice(None if stride else 1) for stride in strides)]
    limits = torch.iinfo(values.dtype)
    safe = stored.clamp(max(demand.low, limits.min), min(demand.high, limits.max))
    if demand.ignore is not None:
        safe = torch.where(stored == demand.ignore, stored, safe)
    flag = (safe != stored).any()
    return [(values, safe if stored is values else safe.expand(values.shape))], flag


def poisoned(output: Any, seed: Any, flags: Sequence[Any]) -> Any:
    bad = torch.stack([torch.as_tensor(flag).to(output.device).bool() for flag in flags]).any()
    return torch.where(bad, torch.nan, torch.ones_like(output) if seed is None else seed)


def suspect(demand: Alignment, result: Any) -> Any:
    """The kernel's own result is infinite for a target that can't fit, even if it is to be zeroed.

    cuDNN's kernel gives 0 for it.
    """
    losses = result[0].detach()
    blanks = (
        _counted(demand, demand.values == demand.blank).any().to(losses.device, non_blocking=True)
    )
    return (losses.isinf() | (losses == 0)).any() | blanks


def _counted(demand: Alignment, marks: Any) -> Any:
    """Padding past a target's length may hold anything."""
    lengths = torch.as_tensor(demand.lengths).reshape(-1, 1)
    if marks.dim() != 2 or len(lengths) != len(marks):
        return marks
    places = torch.arange(marks.shape[1], device=marks.device)
    return marks & (places < lengths.to(marks.device, non_blocking=lengths.is_cpu))
