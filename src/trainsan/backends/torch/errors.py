"""Which kind of finding an exception stands for."""

from __future__ import annotations

import re

from trainsan.findings.errors import DEAD_CONTEXT

_KINDS = {  # the first that matches
    "out-of-memory": "out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|bad_alloc",
    "environment": (
        "no kernel image|driver on your system is too old|driver version is insufficient"
        "|Found no NVIDIA driver|not compiled with CUDA|unsupported toolchain"
        "|cuDNN version incompat"
    ),
    "crash": DEAD_CONTEXT,
    "nonfinite-forward": r"\bnan\b|non-finite",
    "label-out-of-range": r"Target \S+ is out of bounds|be between 0 and 1|target out of range",
    "index-out-of-range": "ind(ex|ices).*out of (bounds|range)|Class values must",
    "tensor-mismatch": (
        r"\bshapes?\b|\bsizes?\b|\bdtypes?\b|scalar type|\bdevices?\b|\bdim(ension)?s?\b|channels"
        r"|Input type|not implemented for '|batch_size|\b\dD\b|can't be cast|broadcast"
    ),
}
_PATTERNS = {kind: re.compile(pattern, re.IGNORECASE) for kind, pattern in _KINDS.items()}


def classify(error: BaseException) -> str | None:
    if isinstance(error, MemoryError):
        return "out-of-memory"
    if not isinstance(error, (RuntimeError, IndexError, ValueError, AssertionError)):
        return None
    message = str(error)[:2000]
    if re.match(r"(list|tuple|string) index out of range|DataLoader worker", message):
        return None
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.search(message)), None)
