"""What each guarded kernel demands of its arguments. A new guarded op is one row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from trainsan.backends.torch.tensors import to_host
from trainsan.rules.bounds import (
    Range,
    class_of,
    index_into,
    probability,
    sampling_weights,
    soft_target,
)
from trainsan.rules.ctc import Alignment
from trainsan.rules.violations import Violation

Demands = list[Range | Alignment]
Rule = Callable[..., Demands]  # takes the kernel's positional arguments


def _along(source: Any, dim: int, index: Any, *_: Any) -> Demands:
    return [index_into(source, dim, index)]


def _along_wrapping(source: Any, dim: int, index: Any, *_: Any) -> Demands:
    return [index_into(source, dim, index, wraps=True)]


def _flat(source: Any, index: Any, *_: Any) -> Demands:
    return [Range("index-out-of-range", index, -source.numel(), source.numel() - 1)]


def _subscript(source: Any, indices: list[Any], *_: Any) -> Demands:
    demands: Demands = []
    axis = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            demands.append(index_into(source, axis, index, wraps=True))
        axis += index.dim() if is_mask else 1
    return demands


def _table(weight: Any, ids: Any, *_: Any) -> Demands:
    return [index_into(weight, 0, ids)]


def _one_hot(ids: Any, classes: int = -1) -> Demands:
    return [Range("index-out-of-range", ids, 0, classes - 1 if classes > 0 else 2**62)]


def _nll(scores: Any, target: Any, _weight: Any, _reduction: int, ignore: int, *_: Any) -> Demands:
    return [class_of(scores, min(scores.dim() - 1, 1), target, ignore)]


def _margin(scores: Any, target: Any, *_: Any) -> Demands:
    return [class_of(scores, -1, target)]


def _multilabel_margin(scores: Any, target: Any, *_: Any) -> Demands:
    return [class_of(scores, -1, target, -1)]


def _bce(chances: Any, target: Any, *_: Any) -> Demands:
    return [probability(target), probability(chances)]


def _bce_on_logits(
    _logits: Any, target: Any, weight: Any = None, _positive: Any = None, reduction: int = 1
) -> Demands:
    """With weights or no reduction, the script may well mask targets such as -1 out."""
    return [soft_target(target)] if weight is None and reduction else []


def _weights(chances: Any, *_: Any) -> Demands:
    high = torch.finfo(chances.dtype).max if chances.is_floating_point() else 1
    return [sampling_weights(chances, high)]


def _ctc(
    scores: Any, targets: Any, frames: Any, lengths: Any, blank: int = 0, *flags: bool
) -> Demands:
    return [Alignment(scores, targets, frames, lengths, blank, zeroes=bool(flags and flags[-1]))]


def _rows(at: int) -> Rule:
    """An embedding's backward kernel has the ids second, and the table's size at `at`."""
    return lambda *args: [Range("index-out-of-range", args[1], 0, args[at] - 1)]


def _after_gradient(rule: Rule) -> Rule:
    return lambda _gradient, *args: rule(*args)


def _variants(name: str, overloads: str = "default") -> list[str]:
    return [f"{name}{end}.{overload}" for end in ("", "_") for overload in overloads.split()]


# The name that users write, the rule, and the kernels.
_FORWARD: list[tuple[str, Rule, list[str]]] = [
    ("gather", _along, ["gather.default"]),
    ("scatter", _along, _variants("scatter", "src value reduce value_reduce")),
    ("scatter_add", _along, _variants("scatter_add")),
    ("scatter_reduce", _along, _variants("scatter_reduce", "two")),
    ("index_select", _along, ["index_select.default"]),
    ("index_add", _along, _variants("index_add")),
    ("index_copy", _along, _variants("index_copy")),
    ("index_reduce", _along, _variants("index_reduce")),
    ("index_fill", _along_wrapping, _variants("index_fill", "int_Scalar int_Tensor")),
    ("take", _flat, ["take.default"]),
    ("put", _flat, ["put_.default"]),
    ("index", _subscript, ["index.Tensor"]),
    ("index_put", _subscript, [*_variants("index_put"), "_index_put_impl_.default"]),
    ("embedding", _table, ["embedding.default", "embedding_renorm_.default"]),
    ("embedding_bag", _table, ["_embedding_bag.default", "_embedding_bag_forward_only.default"]),
    ("one_hot", _one_hot, ["one_hot.default"]),
    ("nll_loss", _nll, ["nll_loss_forward.default", "nll_loss2d_forward.default"]),
    ("multi_margin_loss", _margin, ["multi_margin_loss.default"]),
    ("multilabel_margin_loss", _multilabel_margin, ["multilabel_margin_loss_forward.default"]),
    ("binary_cross_entropy", _bce, ["binary_cross_entropy.default"]),
    (
        "binary_cross_entropy_with_logits",
        _bce_on_logits,
        ["binary_cross_entropy_with_logits.default"],
    ),
    ("multinomial", _weights, ["multinomial.default"]),
    ("ctc_loss", _ctc, ["_ctc_loss.default", "_ctc_loss.Tensor"]),
    ("ctc_loss", _ctc, ["_cudnn_ctc_loss.default", "_cudnn_ctc_loss.Tensor"]),
]
FORWARD = {f"aten.{k}": (name, rule) for name, rule, kernels in _FORWARD for k in kernels}
SILENT = ("ctc_loss", "binary_cross_entropy_with_logits")  # these accept bad values on the host

# Autograd saves the index as it was before the guard clamped it, so these need clamping too.
# The backward of the other guarded ops is made of kernels from the table above.
BACKWARD: dict[str, Rule] = {
    "aten.embedding_dense_backward.default": _rows(2),
    "aten._embedding_bag_backward.default": _rows(6),
    "aten._embedding_bag_dense_backward.default": _rows(5),
    "aten._embedding_bag_per_sample_weights_backward.default": _after_gradient(_table),
    "aten.nll_loss_backward.default": _after_gradient(_nll),
    "aten.nll_loss2d_backward.default": _after_gradient(_nll),
    "aten.multi_margin_loss_backward.default": _after_gradient(_margin),
    "aten.multilabel_margin_loss_backward.default": _after_gradient(_multilabel_margin),
    "aten._ctc_loss_backward.default": _after_gradient(lambda *args: _ctc(*args[:4])),
    "aten._ctc_loss_backward.Tensor": _after_gradient(lambda *args: _ctc(*args[:4])),
}


def demands(rule: Rule, args: tuple[Any, ...]) -> Demands:
    """A rule's demands; none for arguments whose shapes the kernel itself will refuse."""
    try:
        found = rule(*args)
    except IndexError:
        return []
    return [
        demand
        for demand in found
        if (demand.source.dim() == 3 if isinstance(demand, Alignment) else demand.values.numel())
    ]


def inspect(kernel: str, args: tuple[Any, ...]) -> Violation | None:
    """Check a kernel's arguments exactly, without running it."""
    if kernel not in FORWARD:
        return None
    checks = (demand.check(to_host) for demand in demands(FORWARD[kernel][1], args))
    return next(filter(None, checks), None)
