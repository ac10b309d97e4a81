"""The fused finite check, and reading its results with one wait."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from trainsan.backends.torch import private, tensors

_SMALL = 8192  # up to this many elements, a call costs more than a copy
_WIDE = (torch.float32, torch.float64)


def on_host(items: Sequence[Any], *, norm: bool) -> float:
    try:
        return _sum_on_host(items, norm)
    except (RuntimeError, TypeError):  # sparse, complex or sharded
        return _sum_on_host([tensors.real(item) for item in items], norm)


def _sum_on_host(items: Sequence[Any], norm: bool) -> float:
    small, total = [], 0.0
    for item in items:
        if item.numel() <= _SMALL:
            small.append(item)
        else:
            total += _reduce(item.detach(), norm)
    if small:
        with torch.no_grad():
            total += _reduce(private.flatten(small), norm)
    return math.sqrt(total) if norm else total


def _reduce(item: Any, norm: bool) -> float:
    if item.dtype not in _WIDE:
        if item.is_complex():
            raise TypeError("complex")
        item = item.float()
    if not norm:
        return float(item.sum())
    flat = item if item.dim() == 1 else item.reshape(-1)
    return float(flat.dot(flat))


def on_device(items: Sequence[Any]) -> Any:
    groups: dict[Any, list[Any]] = {}
    for item in items:
        if type(item) not in tensors.PLAIN or item.is_sparse or item.is_complex():
            item = tensors.real(item)
        groups.setdefault((item.device, item.dtype), []).append(item)
    norms = []
    with torch.no_grad():
        for (_, dtype), group in groups.items():
            each = private.foreach_norm(group, 2, dtype=None if dtype in _WIDE else torch.float32)
            norms.append(torch.linalg.vector_norm(torch.stack(each)))
        return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(_stacked(norms))


def read(probes: Sequence[Any], *, together: bool) -> list[float]:
    waiting = [p for p in probes if type(p) is not float and (together or not p.is_cpu)]
    numbers = iter(_stacked(waiting).tolist() if waiting else ())
    return [
        p if type(p) is float else next(numbers) if together or not p.is_cpu else float(p)
        for p in probes
    ]


def _stacked(scalars: Sequence[Any]) -> Any:
    device = next((scalar.device for scalar in scalars if not scalar.is_cpu), scalars[0].device)
    wide = any(scalar.dtype is torch.float64 for scalar in scalars)
    dtype = torch.float64 if wide else torch.float32
    # A copy to the CPU must be blocking, or it may be read before it has arrived.
    moved = (tensors.dense(s).to(device, dtype, non_blocking=s.is_cpu).reshape(()) for s in scalars)
    return torch.stack(list(moved))
