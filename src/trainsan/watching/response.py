"""What follows a trip: the diagnosis, the agreement between ranks, and the policy."""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from trainsan.blame import sites
from trainsan.blame.inventory import Inventory
from trainsan.blame.protocol import Tensor
from trainsan.blame.sites import Site
from trainsan.blame.tape import Entry, ancestry
from trainsan.findings.model import Finding
from trainsan.watching import flight
from trainsan.watching.case import Case
from trainsan.watching.failsafe import failsafe
from trainsan.watching.growth import divergence
from trainsan.watching.hits import Flagged, diagnose_hit
from trainsan.watching.nonfinite import Inquiry
from trainsan.watching.options import BUDGET_WINDOW
from trainsan.watching.roots import Root
from trainsan.wording import say

if TYPE_CHECKING:
    from trainsan.watching.watcher import Watcher

_INCURABLE = ("divergence", "nonfinite-state", "nonfinite-update")
_PEER_SECONDS = 30.0  # how long a rank waits for another, beyond the time budget


@dataclass
class Trip:
    """One check: what went into it, and what came out."""

    moment: Literal["update", "cleared", "idle"]
    weights: list[Tensor] = field(default_factory=list)
    optimizer: Any = None
    inspected: Root | None = None
    gradients: list[Tensor] = field(default_factory=list)
    roots: list[Root] = field(default_factory=list)
    evaluated: list[Root] = field(default_factory=list)
    writers: list[Entry] = field(default_factory=list)
    flags: list[Flagged] = field(default_factory=list)
    norm: float = 0.0  # of the gradients
    written: float = 0.0  # not finite if the update before this one wrote NaN
    statistic: float = 0.0
    tripped: bool = False  # the loss or a gradient is not finite

    def statistics(self) -> list[Tensor]:
        inventories = {inventory for entry in self.writers for inventory, _ in entry.models}
        found = (slot.home().get(slot.key) for i in inventories for slot in i.statistics)
        return [tensor for tensor in found if tensor is not None]


class Response:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.session = watcher.session
        self.backend = watcher.backend
        self.given_up = False  # under `warn` the weights are ruined, and every step would trip
        self._skips: deque[int] = deque()
        self._sample_skips: deque[int] = deque()
        self._harmless: dict[Any, int] = {}

    @contextmanager
    def diagnosing(self) -> Iterator[Case]:
        from trainsan.watching.watcher import REPLAY

        started, running = time.monotonic(), self.watcher.entry
        try:
            with self.watcher.within(REPLAY, flight.DIAGNOSIS), self.backend.sandbox(protect=False):
                yield Case(self.watcher, sites.stack(sys._getframe()))
        finally:
            self.watcher.entry = running
            self.session.diagnosis_seconds += time.monotonic() - started

    def handle(self, trip: Trip) -> bool:
        """A probe can overflow, so everything is checked exactly first."""
        backend, steps = self.backend, self.watcher.steps
        with self.diagnosing() as case:
            if not math.isfinite(trip.written):
                weights = [w for i in self.watcher.inventories.values() for w in i.weights()]
                optimizer = steps.updates.unread_optimizer()
                self.bad_update(optimizer, [*weights, *trip.weights], self.session.step - 1)
            pairs = zip(trip.weights, trip.gradients, strict=True)
            harmed = [] if math.isfinite(trip.norm) else [w for w, g in pairs if _bad(backend, g)]
            bad_roots = [root for root in trip.roots if not all(map(math.isfinite, root.values))]
            trip.tripped = bool(harmed or bad_roots)
            if trip.optimizer is not None and backend.scaler_skips(trip.optimizer):
                trip.moment = "cleared"
            shared = trip.moment == "update" and backend.peers.connected()
            shared = shared and (bool(harmed) or backend.peers.saw(trip.norm))
            gathered = backend.peers.gathered(self.watcher.modules()) if shared else nullcontext()
            with gathered:
                self._warn_of_evaluation(case, trip)
                finding = self._diagnose(case, trip, harmed, bad_roots)
            if finding is None and not shared:
                return True
            return self._act(case, trip, finding, shared=shared, harmed=bool(harmed))

    # Faults that need no trip

    @failsafe("checks")
    def check_first_sight(self, entry: Entry, inventory: Inventory) -> None:
        """A running statistic that was loaded non-finite does harm without ever making a NaN."""
        found = [slot.home()[slot.key] for slot in inventory.statistics]
        changed = any(inventory is i for e in self.watcher.steps.writers for i, _ in e.models)
        if found and not changed and not self.given_up:
            (probe,) = self.backend.read([self.backend.probe(found, norm=False)])
            if not math.isfinite(probe) and (bad := [t for t in found if _bad(self.backend, t)]):
                self.bad_state(bad, entry.site)

    def bad_state(self, tensors: Sequence[Tensor], site: Site) -> None:
        with self.diagnosing() as case:
            self._act(case, Trip("idle"), Inquiry(case).state(tensors, site), harmed=True)

    def bad_update(self, optimizer: Any, weights: Sequence[Tensor], step: int) -> None:
        updates = self.watcher.steps.updates
        with self.diagnosing() as case:
            distinct = {id(w): w for w in weights if not updates.is_mask(w)}.values()
            if bad := [weight for weight in distinct if _bad(self.backend, weight)]:
                finding = Inquiry(case).update(optimizer, bad, updates.site)
                finding.step, case.weights_are_sound = step, False
                self._act(case, Trip("idle"), finding, harmed=True)

    def never_trains(self, root: Root, passed: int, attempts: int) -> None:
        with self.diagnosing() as case:
            # A loss scaler that is still finding its scale passes over sound steps.
            if (finding := Inquiry(case).of_root(root, None)) is not None:
                finding.notes.append(say("policy.nearly_all", passed=passed, attempts=attempts))
                self._act(case, Trip("idle"), finding, curable=False)

    def loader_warning(self, finding: Finding) -> None:
        """A sample that was passed over counts against the budget like a step."""
        session = self.session
        if finding.action == "skipped":
            session.counts["skipped_samples"] += len(finding.samples)
            if self.over_budget(session.flight.cells[flight.BATCHES], self._sample_skips):
                finding.notes[-1:] = [self._budget_note()]
                session.stop(finding)
        session.record(finding)

    # Diagnosis

    def _diagnose(
        self, case: Case, trip: Trip, harmed: list[Tensor], bad_roots: list[Root]
    ) -> Finding | None:
        """The finding that the policy must act on, if there is one. Warnings are recorded."""
        applying = trip.moment == "update"
        hits = [hit for item in trip.flags if (hit := item.confirm(self.backend))]
        for hit in sorted(hits, key=lambda hit: not hit.violation.fatal):
            infinite = hit.violation.reason == "ctc-frames" and not hit.violation.facts["zeroes"]
            if hit.violation.fatal or (infinite and harmed and applying):
                return self._known([hit.entry]) or diagnose_hit(case, hit)
            # An infinite loss in training that harms nothing is one that the script handles.
            if not (infinite and hit.training):
                self._warn(case, self._known([hit.entry]) or diagnose_hit(case, hit))
        inquiry = Inquiry(case)
        if applying and (harmed or any(root.is_update for root in bad_roots)):
            entries = [root.entry for root in bad_roots or trip.roots]
            return self._known(entries) or inquiry.of_gradients(trip, harmed, bad_roots)
        if not math.isfinite(trip.statistic) and any(
            _bad(self.backend, t) for t in trip.statistics()
        ):
            return self._known(trip.writers) or inquiry.of_statistics(trip.writers)
        if applying and bad_roots and not hits:
            # A diverging loss overflows some steps before its gradients do.
            if divergence(case, trip.optimizer, trip.weights):
                return inquiry.of_gradients(trip, [], bad_roots)
            self._warn_of_root(case, bad_roots[0], "policy.sound_gradients", trip.weights)
        return None

    def _warn_of_evaluation(self, case: Case, trip: Trip) -> None:
        bad = [root for root in trip.evaluated if not all(map(math.isfinite, root.values))]
        if bad and not trip.flags and math.isfinite(trip.statistic):
            self._warn_of_root(case, bad[0], "policy.evaluation", None)

    def _warn_of_root(self, case: Case, root: Root, why: str, weights: list[Tensor] | None) -> None:
        finding = self._known([root.entry])
        where = sites.place(root.site)
        if finding is None:
            if self._harmless.get(where, 0) >= 3:
                return
            finding = Inquiry(case).of_harmless(root, weights)
            if finding is None:  # the script has cleaned the gradients itself
                self._harmless[where] = self._harmless.get(where, 0) + 1
                return
            finding.notes.append(say(why))
        self._warn(case, finding)

    def _known(self, entries: Sequence[Entry | None]) -> Finding | None:
        """A repeat needs no replay: its batch holds a sample that has been blamed before."""
        earlier = [f for f in self.session.findings if f.action and f.severity == "warning"]
        if not earlier:
            return None
        taped = ancestry([entry for entry in entries if entry is not None])
        batches = {leaf.batch for e in taped for leaf in e.leaves} | {e.batch for e in taped[-1:]}
        present = {Case.identity(b, index) for b in batches if b for index in b.indices}
        for finding in earlier:
            if any((s.dataset, s.dataset_size, s.index) in present for s in finding.samples):
                return Case.repeat_of(finding)
        return None if self.session.may_diagnose_again() else Case.repeat_of(earlier[-1])

    # Policy

    def _warn(self, case: Case, finding: Finding, action: Any = "continued") -> None:
        finding.severity, finding.action = "warning", action
        if self.session.twin(finding) is None:
            case.write_bundle(finding)
        self.session.record(finding)

    def over_budget(self, step: int, skips: deque[int]) -> bool:
        """Count one more skip."""
        skips.append(step)
        while skips[0] <= step - BUDGET_WINDOW:
            skips.popleft()
        return len(skips) > self.session.options.skip_budget

    def _budget_note(self) -> str:
        budget = self.session.options.skip_budget
        return say("policy.over_budget", budget=budget, window=BUDGET_WINDOW)

    def _act(
        self,
        case: Case,
        trip: Trip,
        finding: Finding | None,
        *,
        shared: bool = False,
        harmed: bool = False,
        curable: bool = True,
    ) -> bool:
        """Returns whether the step is applied after all."""
        session, options, peers = self.session, self.session.options, self.backend.peers
        policy, reason = options.on_fault, None
        if policy == "skip":
            if not curable or (finding is not None and finding.kind in _INCURABLE):
                policy, reason = "stop", say("policy.incurable")
            elif trip.moment != "idle" and self.over_budget(session.step, self._skips):
                policy, reason = "stop", self._budget_note()
        elif policy == "warn" and any(item.would_abort for item in trip.flags):
            policy, reason = "stop", say("policy.would_abort")
        if shared:
            faulty = finding is not None
            mine = {"fault": faulty, "found": faulty and case.located, "stop": policy == "stop"}
            if finding is not None and mine["found"]:
                session.pending = [finding]  # in case a launcher ends this rank as it waits
                session.save()
            everyone = peers.exchange(mine, options.time_budget + _PEER_SECONDS)
            session.pending = []
            if not any(message["fault"] for message in everyone):
                return True  # only the probe overflowed
            if not mine["found"] and any(message["found"] for message in everyone):
                finding = None
            if any(message["stop"] for message in everyone):
                policy = "stop"
        elif policy == "skip" and trip.moment == "update" and peers.connected():
            policy = "restore"  # the other ranks apply this step, and the weights must stay equal

        if policy != "warn":
            self.restore_buffers(trip.writers)
        if policy == "stop":
            self._stop(case, trip, finding, reason, shared=shared)
        if policy == "warn":
            self.given_up = harmed or not math.isfinite(trip.statistic)
        elif policy == "skip" and trip.moment != "idle":
            session.counts["skipped_steps"] += 1
        if finding is not None:
            dropped = policy == "skip" and trip.moment != "idle"
            finding.notes.append(say("policy.skipped" if dropped else "policy.continued"))
            self._warn(case, finding, "skipped" if dropped else "continued")
        return policy != "skip"

    def _stop(
        self, case: Case, trip: Trip, finding: Finding | None, reason: str | None, *, shared: bool
    ) -> None:
        checkpoint = None
        sound = case.weights_are_sound and not (finding and finding.kind == "nonfinite-state")
        if finding is not None:
            finding.notes += [reason] if reason else []
            if sound and finding.kind != "divergence":
                applying = trip.moment == "update"
                finding.notes.append(say("policy.intact" if applying else "policy.weights_intact"))
            finding.severity, finding.action = "error", "stopped"
            finding.step = self.session.step if finding.step is None else finding.step
            self.session.pending = [finding]  # saving may take long, and a launcher may not wait
            self.session.save()
            case.write_bundle(finding)
        if sound and (finding is not None or self.backend.peers.is_sharded()):
            checkpoint = case.save_weights(self.session.step)
        if finding is not None:
            finding.checkpoint = checkpoint
        self.session.pending = []
        try:
            self.session.stop(finding)
        finally:
            if shared:
                self.backend.peers.exchange({}, self.session.options.time_budget + _PEER_SECONDS)

    @failsafe("restore")
    def restore_buffers(self, writers: Sequence[Entry]) -> None:
        for entry in reversed(writers):
            for _, snapshot in entry.models:
                snapshot.restore(self.backend)


def _bad(backend: Any, tensor: Tensor) -> bool:
    return not backend.is_finite(tensor)
