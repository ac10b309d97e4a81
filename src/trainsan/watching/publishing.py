"""Gathering what the processes left in the workspace, and writing the run's files from it."""

from __future__ import annotations

import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trainsan.findings.errors import InputError
from trainsan.findings.merging import merged
from trainsan.findings.model import Finding, Json
from trainsan.report import terminal
from trainsan.report.document import STOP_STATUS, Report
from trainsan.report.exclusions import Exclusions, read_exclusions, write_exclusions
from trainsan.report.files import is_foreign, replacing
from trainsan.watching import flight
from trainsan.watching.options import Options
from trainsan.watching.workspace import refuse_foreign
from trainsan.wording import say

_SUMMED = ("processes", "batches", "samples")


class Written(NamedTuple):
    page: str | None = None
    exclusions: str | None = None


def gather(options: Options, *, failed: bool) -> Report:
    """What this machine's processes found. Pending findings count only if the run failed."""
    workspace = Path(options.workspace)
    reports = []
    for path in sorted(workspace.glob("*.json")):
        with suppress(InputError):
            reports.append(report := Report.load(path))
            for finding in map(Finding.from_json, report.watched.pop("pending", [])):
                if failed:
                    report.findings.append(replace(finding, action="stopped"))
                else:
                    _discard(finding, Path(options.out))
    report = combine(sorted(reports, key=lambda report: report.watched.pop("rank", 0)))
    records = [r.cells for r in flight.read_records(workspace) if not r.cells[flight.WORKER]]
    report.watched |= {
        "processes": len(records),
        "steps": max((cells[flight.STEP] for cells in records), default=0),
        "batches": sum(cells[flight.BATCHES] for cells in records),
        "policy": options.on_fault,
    }
    for name in ("skipped_steps", "passed_over_steps"):
        report.watched.setdefault(name, 0)
    if options.exclude:
        with suppress(InputError):  # the script may have removed the workspace
            report.watched["excluded"] = read_exclusions(Path(options.exclude)).to_json()
    if not report.watched["frameworks"]:
        report.watched["notes"].append(say("run.nothing_watched"))
    elif not report.watched["steps"] and not report.findings:
        report.watched["notes"].append(say("run.no_steps"))
    return report


def _discard(finding: Finding, out: Path) -> None:
    """The files of an exception that the script recovered from after all."""
    for path in map(Path, filter(None, (finding.bundle, finding.checkpoint))):
        if path.parent == out:
            shutil.rmtree(path, ignore_errors=True)


def combine(reports: list[Report]) -> Report:
    frameworks: Json = {}
    notes: dict[str, None] = {}
    counts: Counter[str] = Counter()
    other: Json = {}
    for report in reports:
        frameworks |= report.watched.get("frameworks", {})
        notes |= dict.fromkeys(report.watched.get("notes", []))
        for name, value in report.watched.items():
            if type(value) is int:
                counts[name] = counts[name] + value if name in _SUMMED else max(counts[name], value)
            else:
                other.setdefault(name, value)
    statuses = [report.exit_status for report in reports if report.exit_status is not None]
    return Report(
        merged([finding for report in reports for finding in report.findings]),
        {**other, "frameworks": frameworks, **counts, "notes": list(notes)},
        next((report.history for report in reports if report.history), {}),
        next((report.command for report in reports if report.command), []),
        STOP_STATUS if STOP_STATUS in statuses else max(statuses, key=abs, default=None),
    )


def publish(options: Options, report: Report) -> Report:
    """Add this machine's part, write the files that cover every part, and show what is unsaid."""
    workspace, out = Path(options.workspace), Path(options.out)
    page = None
    try:
        shutil.rmtree(workspace, ignore_errors=True)
        workspace.parent.mkdir(parents=True, exist_ok=True)  # the script may have removed it
        report.save(workspace.with_name(workspace.name + ".json"))
        page = write_files(out, merge_folder(out)).page
    except (OSError, InputError) as error:
        terminal.tell(say("run.unsaved", reason=error))
    for finding in report.findings:
        if finding.severity == "error":
            terminal.show(finding, page=page)
    _summarise(report, out, page)
    return report


def merge_folder(out: Path) -> Report:
    parts = sorted((out / "parts").glob("*.json"))
    return (
        combine([Report.load(part) for part in parts])
        if parts
        else Report.load(out / "report.json")
    )


def write_files(out: Path, report: Report, *, page_if_clean: bool = False) -> Written:
    """A file that is not trainsan's is left alone: the script may have made it meanwhile."""
    refuse_foreign(out / "report.json")
    report.save(out / "report.json")
    page = out / "report.html"
    if report.findings or page_if_clean:
        listed = _write_list(out, report)
        return Written(_write_page(page, report), listed)
    if not is_foreign(page):
        page.unlink(missing_ok=True)  # an earlier run's
    return Written()


def _write_page(page: Path, report: Report) -> str | None:
    try:
        from trainsan.report.page import write_page

        refuse_foreign(page)
        write_page(report, page)
    except Exception as error:
        terminal.tell(say("run.no_page", reason=error))
        return None
    return str(page)


def _write_list(out: Path, report: Report) -> str | None:
    """People edit these, so a list that differs gets a new name."""
    applied = Exclusions.from_json(report.watched.get("excluded", []))
    with tempfile.TemporaryDirectory() as folder:
        if not write_exclusions(fresh := Path(folder, "exclude.txt"), report.findings, applied):
            return None
        listed, number = out / "exclude.txt", 1
        while listed.exists() and listed.read_bytes() != fresh.read_bytes():
            number += 1
            listed = out / f"exclude.{number}.txt"
        with replacing(listed) as scratch:
            shutil.copyfile(fresh, scratch)
    return str(listed)


def _summarise(report: Report, out: Path, page: str | None) -> None:
    warnings = [finding for finding in report.findings if finding.severity == "warning"]
    if not warnings:
        return
    counted = ", ".join(f"{finding.kind} x{finding.count}" for finding in warnings)
    samples = {(s.dataset, s.index) for finding in warnings for s in finding.samples}
    facts = {"skipped": report.watched["skipped_steps"], "steps": report.watched["steps"]}
    where = terminal.short_path(page or str(out / "report.json"))
    terminal.tell(say("run.summary", counted=counted, samples=len(samples), where=where, **facts))
