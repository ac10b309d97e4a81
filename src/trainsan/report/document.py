"""`report.json`: its shape, and reading and writing it."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from trainsan.findings.errors import InputError
from trainsan.findings.model import Finding, Json
from trainsan.report.files import write_text
from trainsan.wording import say

FORMAT = 1
STOP_STATUS = 3  # the exit status when an error finding ended the run
# What reading JSON of the wrong shape can raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    # What was checked. For a run: "frameworks", "steps", "batches", "skipped_steps", "notes", ...
    watched: Json = field(default_factory=dict)
    # Equally long lists "step", "loss" and "grad_norm". None stands for unknown or not finite.
    history: Json = field(default_factory=dict)
    command: list[str] = field(default_factory=list)
    exit_status: int | None = None

    def to_json(self) -> Json:
        return {"format": FORMAT, **_strict(asdict(self))}

    def dumps(self) -> str:
        return json.dumps(self.to_json(), indent=1, allow_nan=False) + "\n"

    def save(self, path: Path) -> None:
        write_text(path, self.dumps())

    @classmethod
    def from_json(cls, stored: Json) -> Report:
        return cls(
            [Finding.from_json(item) for item in stored["findings"]],
            stored.get("watched", {}),
            stored.get("history", {}),
            stored.get("command", []),
            stored.get("exit_status"),
        )

    @classmethod
    def load(cls, path: Path) -> Report:
        try:
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
            if stored["format"] <= FORMAT:
                report = cls.from_json(stored)
                check_types(report)
                return report
        except (OSError, *MALFORMED) as error:
            reason = f"{type(error).__name__}: {error}"
            raise InputError(say("report.unreadable", path=path, reason=reason)) from error
        raise InputError(say("report.newer", path=path, found=stored["format"], known=FORMAT))


def check_types(record: object) -> None:
    """Raise TypeError unless each field of a loaded record is of its declared type."""
    for name, hint in _hints(type(record)).items():
        value = getattr(record, name)
        if not _fits(value, hint) or (name == "columns" and value and len(value) != 2):
            raise TypeError(f"{type(record).__name__}.{name} = {reprlib.repr(value)}")


_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def _fits(value: object, hint: Any) -> bool:
    if hint is Any:
        return True
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is list:
        return isinstance(value, list) and all(_fits(item, parts[0]) for item in value)
    if is_dataclass(value):
        check_types(value)
    # A later release may add a kind or an action.
    return isinstance(value, str if origin is Literal else origin or hint)


def _strict(value: Any) -> Any:
    """JSON has no NaN, and one of them must not cost the whole report."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
