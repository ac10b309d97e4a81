"""Which kind of finding an exception stands for."""

from __future__ import annotations

import re

from trainsan.findings.errors import DEAD_CONTEXT

_KINDS = {  # the first that matches
    "out-of-memory": r"out of memory|\(ResourceExhausted\)|ALLOC_FAILED|bad_alloc",
    "environment": (
        r"no kernel image|driver version is insufficient|not compiled with CUDA"
        r"|CUDA error\((35|100|209|222|803)\)|third-party dynamic library"
    ),
    "crash": DEAD_CONTEXT,
    "nonfinite-forward": r"\bnan\b|non-finite",
    "label-out-of-range": r"label(\[\S+\]| value)? should|Target \S+ is out of|Illegal input",
    "index-out-of-range": r"\(OutOfRange\)|ind(ex|ices).*out of (bounds|range)|expected >= 0 and <",
    "tensor-mismatch": (
        r"\bshapes?\b|\bsizes?\b|\bdtypes?\b|data ?type|\bdim(ension)?s?\b|channels|\brank\b"
        r"|broadcast|kernel .* not registered|type of data|type promotion|\bplace\b"
        r"|should be integer|not implemented for data"
    ),
}
_PATTERNS = {kind: re.compile(pattern, re.IGNORECASE) for kind, pattern in _KINDS.items()}
_NOT_THE_FRAMEWORKS = re.compile(r"(list|tuple|string) index out of range|.*DataLoader")
_CAUSE = re.compile(
    r"\((InvalidArgument|OutOfRange|NotFound|External|ResourceExhausted)\)|\w+Error: "
)


def classify(error: BaseException) -> str | None:
    if isinstance(error, MemoryError):
        return "out-of-memory"
    message = cause(error)
    usual = isinstance(error, (RuntimeError, IndexError, ValueError, AssertionError, OSError))
    if not (usual or _CAUSE.match(message)):
        return None
    if _NOT_THE_FRAMEWORKS.match(message) or (isinstance(error, OSError) and error.errno):
        return None
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.search(message)), None)


def cause(error: BaseException) -> str:
    """The message without the source code that errors from compiled programs begin with."""
    message = str(error)
    if 'File "' in message and (found := list(_CAUSE.finditer(message))):
        message = message[found[-1].start() :]
    return message[:2000]
