"""Starting the script for a scan, and starting it again past a sample that ends it."""

from __future__ import annotations

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from trainsan.findings.merging import merged
from trainsan.findings.model import Finding
from trainsan.launch.supervisor import supervise
from trainsan.report import terminal
from trainsan.report.document import Report
from trainsan.scan.journal import Crash, Journal, Orders, add_samples
from trainsan.scan.summary import summarise
from trainsan.watching.options import Options
from trainsan.wording import say

_MOST_STARTS = 25
_MOST_BLIND_STARTS = 3  # with no sample shown to be sound, every batch may well end the script
_EAGER = {"TORCHDYNAMO_DISABLE": "1"}  # no guard sees into a compiled kernel


def scan(command: list[str], options: Options) -> Report:
    """`options` have been prepared."""
    os.environ.update(_EAGER)
    with tempfile.TemporaryDirectory(prefix="trainsan-scan-") as folder:
        options = replace(
            options, scan=folder, on_fault="skip", skip_budget=sys.maxsize, stall_after=0
        )
        starts = _Starts()
        while True:
            starts.orders.save(Path(folder))
            report = supervise(command, options)
            journals = Journal.collect(Path(folder))
            if (reason := starts.after(report, journals)) is None:
                break
            terminal.tell(reason)
            for path in Path(options.workspace).iterdir():
                if str(path) != options.exclude:
                    path.unlink()
    failed = not any(journal.ended for journal in journals) and report.exit_status
    report.findings = merged(starts.findings + report.findings)
    return summarise(report, journals, failed or 0, starts.count)


class _Starts:
    def __init__(self) -> None:
        self.orders = Orders()
        self.findings: list[Finding] = []  # of the earlier starts
        self.count = 0
        self._blind = 0
        self._accused: tuple[Crash, Finding] | None = None  # until a start gets past its place

    def after(self, report: Report, journals: list[Journal]) -> str | None:
        """Why the script is to be started again, if it is."""
        self.count += 1
        crash = next((journal.crash for journal in journals if journal.crash), None)
        if self._accused is not None:
            (earlier, accused), self._accused = self._accused, None
            if crash and (crash.handed, _where(crash)) == (earlier.handed, _where(earlier)):
                return None  # it follows the step, and not the sample
            self.findings.append(accused)
        ended = not journals or any(journal.ended for journal in journals)
        interrupted = report.exit_status in (130, 143) or (report.exit_status or 0) < 0
        if ended or interrupted or not report.exit_status or self.count >= _MOST_STARTS:
            return None
        self.orders.suspects = {k: v for journal in journals for k, v in journal.untried.items()}
        if (reason := self._reason(report, journals, crash)) is not None:
            for finding in report.findings:
                if finding.samples and finding.severity == "error":
                    add_samples(self.orders.excluded, finding)
            self.findings += [finding for finding in report.findings if finding.samples]
        return reason

    def _reason(self, report: Report, journals: list[Journal], crash: Crash | None) -> str | None:
        fatal = [finding for finding in report.findings if finding.action == "stopped"]
        if sum(add_samples(self.orders.excluded, finding) for finding in fatal):
            streamed = all(s.dataset_size is None for finding in fatal for s in finding.samples)
            unreadable = all(finding.kind == "loader-error" for finding in fatal)
            return None if streamed and unreadable else say("scan.again.named")
        if crash is not None and not fatal:
            finding = Finding.from_json(crash.finding)
            if crash.alone:
                finding.samples[0].confirmed = True
                finding.samples[0].evidence = say("scan.evidence.alone")
                self._accused = crash, finding
                add_samples(self.orders.excluded, finding)
                return say("scan.again.named")
            checked = (loader["forward"] for journal in journals for loader in journal.loaders)
            self._blind += not any(checked)
            if self._blind < _MOST_BLIND_STARTS and add_samples(self.orders.suspects, finding):
                return say("scan.again.suspects")
        elif not fatal and any(journal.shortened and journal.unreached for journal in journals):
            self.orders.every_batch = True
            return say("scan.again.whole")
        return None


def _where(crash: Crash) -> tuple[object, object]:
    return crash.finding["file"], crash.finding["line"]
