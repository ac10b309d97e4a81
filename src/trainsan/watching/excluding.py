"""Matching an exclusion list to the datasets that a run reads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trainsan.report.exclusions import Exclusions, read_exclusions
from trainsan.watching.session import Session
from trainsan.wording import say


def excluded_from(session: Session, label: dict[str, Any], *, possible: bool) -> frozenset[Any]:
    if session.options.exclude is None:
        return frozenset()
    if "exclusions" not in session.scratch:
        session.scratch["exclusions"] = read_exclusions(Path(session.options.exclude))
    listed = session.scratch["exclusions"]
    assert isinstance(listed, Exclusions)
    name, size = label["name"], label["size"]
    found = listed.of(name, size)
    # Indices with no dataset line belong to the first dataset that is read.
    if session.scratch.setdefault("first_dataset", (name, size)) == (name, size):
        found |= {
            i for section in listed.sections if section.dataset is None for i in section.indices
        }
    described = _described(name, size)
    if found and not possible:
        session.note(say("run.exclude.workers", dataset=described))
        return frozenset()
    if found:
        session.scratch["excluding"] = True
        session.note(say("run.exclude.applied", count=len(found), dataset=described))
        if size is not None and any(type(i) is int and not 0 <= i < size for i in found):
            session.note(say("run.exclude.beyond", dataset=described))
    elif "excluding" not in session.scratch:
        named = ", ".join(_described(s.dataset, s.size) for s in listed.sections if s.dataset)
        if named:
            session.note(say("run.exclude.other", listed=named, dataset=described))
    return found


def _described(name: str, size: int | None) -> str:
    return name if size is None else say("run.exclude.sized", name=name, size=size)
