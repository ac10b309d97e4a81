"""The output folder: making it, and gathering what the processes left there into the report.

Each machine has a workspace under `parts/`, so that several can share one folder.
"""

from __future__ import annotations

import os
import shutil
import socket
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainsan.findings.errors import InputError
from trainsan.findings.merging import merged
from trainsan.findings.model import Finding, Json
from trainsan.report import terminal
from trainsan.report.document import STOP_STATUS, Report
from trainsan.report.exclusions import read_exclusions, write_exclusions
from trainsan.watching import flight
from trainsan.watching.options import Options
from trainsan.wording import say

DEFAULT = Path("trainsan-out")
_SUMMED = ("processes", "batches", "samples")


def prepare(options: Options) -> Options:
    """Check the options' files and make the folders. Every path becomes absolute."""
    if options.exclude is not None:
        read_exclusions(Path(options.exclude))
    try:
        out = Path(options.out).resolve() if options.out else _new_folder()
        parts = out / "parts"
        parts.mkdir(parents=True, exist_ok=True)
        _remove_earlier_runs(parts)
        workspace = tempfile.mkdtemp(prefix=f"{socket.gethostname()}-{os.getpid()}-", dir=parts)
        exclude = options.exclude and shutil.copyfile(
            options.exclude, Path(workspace, "exclude.txt")
        )
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            say("run.unwritable", path=options.out or DEFAULT, reason=reason)
        ) from error
    return replace(
        options, out=str(out), workspace=workspace, exclude=str(exclude) if exclude else None
    )


def _new_folder() -> Path:
    DEFAULT.mkdir(exist_ok=True)
    with suppress(FileExistsError), open(DEFAULT / ".gitignore", "x") as file:
        file.write("*\n")
    numbers = (path.name.removeprefix("run-") for path in DEFAULT.glob("run-*"))
    number = max((int(text) for text in numbers if text.isdecimal()), default=0)
    while True:
        number += 1
        with suppress(FileExistsError):
            (folder := DEFAULT / f"run-{number}").mkdir()
            return folder.resolve()


def _remove_earlier_runs(parts: Path) -> None:
    """A part that was finished before this run began belongs to an earlier one."""
    for part in parts.glob("*.json"):
        with suppress(InputError, OSError):
            Report.load(part)
            part.unlink()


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
        page = write_files(out, merge_folder(out))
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


def write_files(out: Path, report: Report) -> str | None:
    """Returns the path of the page, which only a run with findings has."""
    report.save(out / "report.json")
    page = out / "report.html"
    if not report.findings:
        page.unlink(missing_ok=True)  # an earlier run's
        return None
    listed = out / "exclude.txt"
    number = 1
    while listed.exists() and not _lists_same(listed, report):  # people edit these
        number += 1
        listed = out / f"exclude.{number}.txt"
    write_exclusions(listed, report.findings)
    try:
        from trainsan.report.page import write_page

        write_page(report, page)
    except Exception as error:
        terminal.tell(say("run.no_page", reason=error))
        return None
    return str(page)


def _lists_same(listed: Path, report: Report) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        fresh = Path(folder, "exclude.txt")
        return (
            not write_exclusions(fresh, report.findings)
            or fresh.read_bytes() == listed.read_bytes()
        )


def _summarise(report: Report, out: Path, page: str | None) -> None:
    warnings = [finding for finding in report.findings if finding.severity == "warning"]
    if not warnings:
        return
    counted = ", ".join(f"{finding.kind} x{finding.count}" for finding in warnings)
    samples = {(s.dataset, s.index) for finding in warnings for s in finding.samples}
    facts = {"skipped": report.watched.get("skipped_steps", 0), "steps": report.watched["steps"]}
    where = terminal.short_path(page or str(out / "report.json"))
    terminal.tell(say("run.summary", counted=counted, samples=len(samples), where=where, **facts))
