"""An exception that nothing caught, in any thread: is it a finding?"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainsan.blame import sites
from trainsan.findings import failures as words
from trainsan.findings.errors import TrainingFault
from trainsan.findings.model import Finding, Sample
from trainsan.watching import datasets, flight, postmortem
from trainsan.watching.failsafe import failsafe
from trainsan.watching.failures import causes
from trainsan.watching.fetching import label_of
from trainsan.watching.session import Session
from trainsan.watching.watcher import Watcher
from trainsan.wording import say

# Both frameworks raise this wherever the training process happens to be.
_WORKER_DIED = re.compile(
    r"DataLoader.*(exited unexpectedly|exit unexpectedly|killed by signal)", re.S
)


class Endings:
    def __init__(self, session: Session, watchers: Sequence[Watcher]) -> None:
        self.session = session
        self.watchers = watchers

    @failsafe("failures")
    def uncaught(self, error: BaseException, *, ends_run: bool = True) -> None:
        if not self.watchers or not isinstance(error, Exception):
            return
        if any(isinstance(cause, TrainingFault) for cause in causes(error)):
            return
        if any(watcher.failures.uncaught(error, ends_run) for watcher in self.watchers):
            return
        for cause in causes(error):
            if finding := self._dead_worker(cause) or self._in_dataset(cause) or self._known(cause):
                finding.action = "stopped" if ends_run else None
                self.session.record(finding)
                return

    def _dead_worker(self, error: BaseException) -> Finding | None:
        if not _WORKER_DIED.search(str(error)):
            return None
        pids = {int(number) for number in re.findall(r"\d+", str(error))}
        records = flight.read_records(Path(self.session.options.workspace))
        record = next((r for r in records if r.cells[flight.PID] in pids), None)
        return postmortem.dead_worker(record, words.gist(str(error)))

    def _in_dataset(self, error: BaseException) -> Finding | None:
        """A dataset that the script reads by itself, perhaps in a thread of its own."""
        for level in reversed(sites.unwound(error.__traceback__)):
            code, variables = level.tb_frame.f_code, level.tb_frame.f_locals
            if code.co_name != "__getitem__" or code.co_argcount != 2:
                continue
            dataset, index = (variables.get(name) for name in code.co_varnames[:2])
            is_own = sites.owner(code.co_filename) == sites.USER and hasattr(dataset, "__len__")
            if datasets.unwrap(dataset)[0] is dataset and (is_own or _is_dataset(dataset)):
                return self._unreadable(error, dataset, datasets.plain_index(index))
        return None

    def _unreadable(self, error: BaseException, dataset: Any, index: Any) -> Finding:
        no_data = self.session.options.no_data
        finding = words.loader_error("sample", type(error).__name__, "" if no_data else str(error))
        sites.locate(finding, sites.of_error(error))
        if type(index) in (int, str):
            label = label_of(dataset, stream=False)
            sample = Sample(
                index, None, True, say("policy.evidence.raised"), label["name"], label["size"]
            )
            if not no_data:
                sample.file, sample.record = datasets.raw_record(dataset, index)
                sample.file = sample.file or datasets.file_of_error(error)
            finding.samples.append(sample)
        return finding

    def _known(self, error: BaseException) -> Finding | None:
        """Raised where no hook was looking, such as in an optimizer or while loading."""
        for watcher in self.watchers:
            kind = watcher.backend.classify(error)
            if kind in ("out-of-memory", "environment", "crash"):
                finding = words.from_error(
                    kind, type(error).__name__, watcher.failures.quote(error)
                )
                sites.locate(finding, sites.of_error(error))
                return finding
        return None


def _is_dataset(item: Any) -> bool:
    return any(kind.__name__ == "Dataset" for kind in type(item).__mro__)
