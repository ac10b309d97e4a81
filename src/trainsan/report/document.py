"""`report.json`: its shape, and reading and writing it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainsan.findings.errors import InputError
from trainsan.findings.model import Finding, Json
from trainsan.report.files import write_text
from trainsan.wording import say

FORMAT = 1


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
        return {"format": FORMAT, **asdict(self)}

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
                return cls.from_json(stored)
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            reason = f"{type(error).__name__}: {error}"
            raise InputError(say("report.unreadable", path=path, reason=reason)) from error
        raise InputError(say("report.newer", path=path, found=stored["format"], known=FORMAT))
